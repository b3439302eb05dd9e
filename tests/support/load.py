"""A machine that is busy with other work."""

import os
import subprocess
from contextlib import ExitStack, contextmanager

RIVALS = 5


@contextmanager
def crowded(pid=0):
    """Keep a process, or this thread, and all that it starts to one core, which others keep busy."""
    cores = os.sched_getaffinity(pid)
    with ExitStack() as stack:
        stack.callback(os.sched_setaffinity, pid, cores)
        os.sched_setaffinity(pid, {min(cores)})
        for _ in range(RIVALS):
            # The kernel may share a core by session. Each loop ends with this process at the latest.
            loop = ["sh", "-c", "while kill -0 $PPID; do :; done"]
            rival = stack.enter_context(subprocess.Popen(loop, start_new_session=True))
            stack.callback(rival.kill)
            os.sched_setaffinity(rival.pid, {min(cores)})
        yield
