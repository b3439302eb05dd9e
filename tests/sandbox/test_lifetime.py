"""Nothing outlives its owner, however the owner ends, and nobody else's sandbox is touched."""

import os
import signal
import subprocess
import sys
import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import pytest

from outrider.sandbox import SandboxError

OWNER = """
import os, sys, time
from outrider.sandbox import Sandbox
image, mark = sys.argv[1:]
idle, busy = Sandbox(image or None), Sandbox(image or None)
idle.shell(f"(exec -a {mark} setsid bash -c 'exec -a {mark} sleep 300' &); touch file")
if os.fork() == 0:  # A worker that stays behind must not keep the sandboxes alive.
    sys.stdin.read()
    os._exit(0)
print(flush=True)
busy.shell(f"(exec -a {mark} sleep 300)", timeout=300)
"""


def processes():
    """Give each living process's parent and its first argument."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            state, parent = (folder / "stat").read_bytes().rpartition(b")")[2].split()[:2]
            if state != b"Z":
                found[int(folder.name)] = int(parent), (folder / "cmdline").read_bytes().partition(b"\0")[0]
    return found


def marked(mark):
    return {pid for pid, (_, name) in processes().items() if name == mark.encode()}


def lineage(pids, above):
    """Add the processes between these and an ancestor: the server and the runtime."""
    table, found = processes(), set()
    for pid in pids:
        while pid != above:
            found.add(pid)
            pid = table[pid][0]
    return found


def wait_until(is_so):
    deadline = time.monotonic() + 60
    while not is_so():
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_killed_owner_leaves_no_process_and_no_folder(image, box, ending, tmp_path):
    mark = uuid.uuid4().hex
    box.shell("x=5; sleep 300 & job=$!")
    with subprocess.Popen(
        [sys.executable, "-c", OWNER, image or "", mark],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        cwd=tmp_path,
        env={**os.environ, "TMPDIR": str(tmp_path), "HOME": str(tmp_path)},
    ) as owner:
        try:
            assert owner.stdout.readline()
            wait_until(lambda: len(marked(mark)) == 2)
            started = lineage(marked(mark), above=owner.pid)
        finally:
            owner.send_signal(ending)
        wait_until(lambda: not started & set(processes()))
    assert len(started) >= 6
    assert list(tmp_path.iterdir()) == []
    assert box.shell("kill -0 $job && echo $x").output == "5\n"


def test_it_outlives_the_thread_that_opened_it_and_any_thread_can_close_it(open_box):
    mark = uuid.uuid4().hex
    with ThreadPoolExecutor(1) as thread:
        box = thread.submit(open_box).result()
    assert box.shell("sleep 0.2; echo alive").output == "alive\n"
    with ThreadPoolExecutor(1) as thread:
        action = thread.submit(box.shell, f"(exec -a {mark} sleep 100)")
        wait_until(lambda: marked(mark))
        box.close()
        assert isinstance(action.exception(), SandboxError)
    assert not marked(mark)
    with pytest.raises(SandboxError, match="closed"):
        box.shell("true")


def test_a_server_that_is_killed_from_outside_is_an_error(box):
    mark = uuid.uuid4().hex
    box.shell(f"(exec -a {mark} sleep 100) &")
    wait_until(lambda: marked(mark))
    table = processes()
    [job] = marked(mark)
    server = table[table[job][0]][0]
    assert server in lineage([job], above=os.getpid())
    os.kill(server, signal.SIGKILL)
    with pytest.raises(SandboxError, match="the sandbox failed"):
        box.shell("sleep 100")
