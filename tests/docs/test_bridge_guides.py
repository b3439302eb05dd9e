"""The guides to verifiers and OpenEnv, run as printed with the real packages and a tiny model."""

import json
import subprocess
from pathlib import Path

import pytest
from support.guests import venv
from support.in_process import invoke
from support.manual import QUICK, commands, example, set_flags

from outrider import audit
from outrider.runs.store import Run


@pytest.fixture
def shell(tiny, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *given: None)
    settings = QUICK | {"dev.tasks": 0, "rl.group_size": 8, "limits.max_reply_tokens": 6}
    more = {
        "train": ["--model", tiny(), "--steps", 1, *set_flags(settings)],
        "eval": ["--model", tiny(), "--max-reply-tokens", 2, "--precision", "fp32"],
        "audit": ["--json"],
    }
    return lambda block: [invoke(*words, *more[words[0]]) for words in commands(block)]


def test_verifiers(shell):
    Path("verifiers-venv").symlink_to(venv("verifiers"))
    # A random model never answers rightly, so a reward that varies is added for it to learn from.
    length = (
        "    @vf.reward\n    async def short(self, trace):\n        return -len(trace.last_reply) / 999\n\n"
    )
    Path("doubles.py").write_text(
        example("verifiers.md").replace("    @vf.reward\n", f"{length}    @vf.reward\n")
    )
    audited, trained = shell(example("verifiers.md", "outrider audit", "sh"))
    assert json.loads(audited)["passed"]
    assert "(1 update" in trained
    assert Run("runs/doubles").metrics("rl")[0]["errors"] == 0


def test_openenv(shell):
    Path("openenv-venv").symlink_to(venv("openenv"))
    block = example("openenv.md", "", "sh")
    [words] = commands(block, "openenv-venv/bin/openenv")
    # With uv on its path, it would ask the package index for a lock file.
    subprocess.run(["openenv-venv/bin/openenv", *words], env={"PATH": ""}, check=True, capture_output=True)
    evaluated, trained = shell(block)
    assert "8 scored" in evaluated
    assert "(1 update" in trained
    report = audit(
        "openenv", options={"venv": "openenv-venv", "path": "echo_env"}, limit=2, limits={"max_turns": 2}
    )
    assert {check.name for check in report.checks if not check.passed} >= {"cheat: echoing the prompt"}
