"""A time limit counts what the code does, and not how busy the machine is."""

import time

import pytest
from support.load import crowded
from support.marks import needs_sandbox

from outrider.envs.sandboxed import run_pair
from outrider.sandbox import Result, Sandbox, SandboxError, connection

pytestmark = needs_sandbox
WORK = "import time\nend = time.process_time() + 0.2\nwhile time.process_time() < end: pass"


def test_sound_code_finishes_on_a_busy_machine_and_endless_code_still_times_out():
    in_a_thread = f"import threading\nthreading.Thread(target=exec, args=({WORK!r}, {{}})).start()"
    with crowded(), Sandbox() as box:
        assert box.run(["python", "-S", "-c", in_a_thread], timeout=0.7).exit_code == 0
        for endless in "sleep 100", "while :; do :; done":
            assert box.run(["sh", "-c", endless], timeout=0.1).timed_out


def test_code_cannot_buy_time_by_hiding_its_work_or_giving_way(monkeypatch):
    monkeypatch.setattr(connection, "_PATIENCE", 20)
    uncounted = "import os, signal\nsignal.signal(signal.SIGCHLD, signal.SIG_IGN)\n"
    uncounted += "while True:\n    if not os.fork(): sum(range(300000)); os._exit(0)\n    os.sched_yield()"
    with Sandbox() as box:
        for command in ["nice", "-n", "19", "sh", "-c", "while :; do :; done"], ["python", "-c", uncounted]:
            result = box.run(command, timeout=0.2)
            assert result.timed_out and result.seconds >= 0.2


@pytest.mark.parametrize("delayed", [0, 1])
def test_a_timeout_while_the_other_sandbox_was_kept_waiting_is_an_error(delayed):
    def kept_waiting():
        time.sleep(0.05)
        return Result(seconds=0.01)

    ends = [lambda: Result(timed_out=True, seconds=0.1)] * 2
    ends[delayed] = kept_waiting
    with pytest.raises(SandboxError, match="the machine was busy"):
        run_pair(*ends)
    assert run_pair(*[lambda: Result(timed_out=True, seconds=60)] * 2).timed_out
