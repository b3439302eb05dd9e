"""A tool that times out: whose fault it is, and what becomes of its processes."""

import re
import sqlite3
import subprocess
import sys
import threading
from pathlib import Path

import psutil
import pytest
from support.playing import Echo, call, play
from support.serving import until

from outrider import Reward, ScriptedPolicy, ToolError, tool

FOREVER = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) SELECT count(*) FROM n"
SLEEP = [sys.executable, "-S", "-c", "import time; time.sleep(120)"]
LEAVES_STRAYS = f"""
import asyncio, subprocess, sys
sys.path[:0] = {sys.path}
from support.playing import Echo, call, play
from outrider import ScriptedPolicy, tool

QUIET = dict(stdout=subprocess.DEVNULL)

class Spawning(Echo):
    @tool
    async def awaited(self):
        print((process := await asyncio.create_subprocess_exec(*{SLEEP}, **QUIET)).pid)
        await process.wait()

    @tool
    async def delegated(self):
        await asyncio.to_thread(self.stubborn)

    @tool
    def stubborn(self):
        while True:
            print((process := subprocess.Popen({SLEEP}, **QUIET)).pid)
            process.wait()

for name in "awaited", "stubborn", "delegated":
    play(Spawning, ScriptedPolicy([call(name)]), tool_timeout=0.3)
print(subprocess.Popen({SLEEP}, **QUIET).pid)
"""


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def documented_database():
    manual = (Path(__file__).parents[2] / "docs/guides/environments.md").read_text()
    [code] = [code for code in re.findall(r"```python\n(.*?)```", manual, re.DOTALL) if "sqlite3" in code]
    names = {"Environment": Echo, "sqlite3": sqlite3, "tool": tool, "ToolError": ToolError}
    exec(code, names)
    return names["Database"]


def test_runaway_sql_is_the_models_mistake_and_the_episode_keeps_its_connection():
    class Penalised(documented_database()):
        def score(self, episode):
            return Reward(value=-episode.bad_calls)

    policy = ScriptedPolicy([call("sql", query=FOREVER), call("sql", query="SELECT 7"), "7"])
    [episode] = play(Penalised, policy, tool_timeout=0.5)
    assert (episode.error, episode.stop, episode.reward.value) == (None, "answered", -1)
    results = [message.content for message in episode.messages if message.role == "tool"]
    assert results == ["Error: the query took too long", "[[7]]"]


def test_timeouts_can_not_be_spent_to_reach_the_episodes_own_and_the_rest_stay_errors():
    release = threading.Event()

    class Slow(Echo):
        @tool
        def wait(self, blamed: bool):
            release.wait(120)

        def tool_timed_out(self, call):
            if call.arguments["blamed"]:
                raise ToolError("too slow")

    def played(blamed):
        policy = ScriptedPolicy(lambda messages: call("wait", blamed=blamed))
        return play(Slow, policy, tool_timeout=0.2, episode_timeout=3)[0]

    endless, blameless = played(True), played(False)
    release.set()
    assert (endless.stop, endless.reward.value) == ("finished", 0)
    assert (blameless.stop, blameless.reward) == ("tool_timeout", None)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lists a thread's processes")
def test_a_timed_out_tools_processes_die_at_once_and_no_others():
    spared, doomed = [], []

    class Spawning(Echo):
        def setup(self):
            spared.append(subprocess.Popen(SLEEP))

        @tool
        def shell(self):
            with subprocess.Popen("sleep 120 & echo $!; wait", shell=True, stdout=subprocess.PIPE) as shell:
                doomed.extend([shell.pid, int(shell.stdout.readline())])
                shell.wait()

    try:
        [episode] = play(Spawning, ScriptedPolicy([call("shell")]), tool_timeout=1)
        assert (episode.stop, len(doomed)) == ("tool_timeout", 2)
        until(lambda: not any(map(is_running, doomed)), 30)
        assert spared[0].poll() is None
    finally:
        spared[0].kill()
        spared[0].wait()


def test_no_timed_out_tools_process_outlives_the_program():
    printed = subprocess.run([sys.executable, "-c", LEAVES_STRAYS], stdout=subprocess.PIPE, check=True).stdout
    *strays, unrelated = map(int, printed.split())
    assert is_running(unrelated)
    psutil.Process(unrelated).kill()
    assert len(strays) >= 3
    until(lambda: not any(map(is_running, strays)), 30)
