"""Play `taskset_kinds` with verifiers' own runner and `null` harness, and print the rewards."""

import asyncio
import json
import sys

from verifiers.v1.cli.eval.runner import run_eval
from verifiers.v1.configs.cli.eval import EvalConfig
from verifiers.v1.runtimes.subprocess import SubprocessRuntime


async def already_installed(self, script, env=None, activate=True):
    """The harness would download its requirements, which this Python has."""
    return [sys.executable, "-c", script]


SubprocessRuntime.prepare_uv_script = already_installed
agent = {"harness": {"id": "null"}, "runtime": {"type": "subprocess"}}
config = EvalConfig(
    env={"taskset": {"id": "taskset-kinds"}, "agent": agent},
    client={"type": "eval", "base_url": sys.argv[1], "api_key_var": "NO_KEY"},
    model="scripted",
    push=False,
    rich=None,
)
traces = [episode.traces[0] for episode in asyncio.run(run_eval(config))]
print(json.dumps([[trace.reward, trace.metrics] for trace in traces]))
