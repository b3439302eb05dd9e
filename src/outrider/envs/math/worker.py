"""A process that compares answers: a JSON pair on each line in, and true, false or null out.

The limit is on processor time, so neither a queue nor a busy machine can fail a right answer. The kernel
enforces it, since one huge power never returns to Python. A fresh fork then takes over, with no new imports.
"""

import json
import logging
import os
import resource
import signal
import sys
from pathlib import Path
from typing import TextIO

from outrider.envs.math.symbolic import equivalent

MAX_EXTRA_BYTES = 2**30


def main(seconds: float) -> None:
    replies, sys.stdout = sys.stdout, sys.stderr
    logging.disable()
    # The parser's and SymPy's first uses are slow, and no answer should pay for them.
    equivalent(r"\frac{\sqrt{2}}{2} + (x+1)^2", r"x^2 + 2x + 1 + \sin(\pi/4)")
    while child := os.fork():
        status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        if status not in (-signal.SIGPROF, -signal.SIGSEGV):
            sys.exit(status)
        print("null", file=replies, flush=True)
    _serve(seconds, replies)


def _serve(seconds: float, replies: TextIO) -> None:
    mapped = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    if resource.getrlimit(resource.RLIMIT_AS)[1] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_AS, (mapped + MAX_EXTRA_BYTES, resource.RLIM_INFINITY))
    for line in sys.stdin:
        signal.setitimer(signal.ITIMER_PROF, seconds)
        verdict = equivalent(*json.loads(line))
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(verdict), file=replies, flush=True)


if __name__ == "__main__":
    main(float(sys.argv[1]))
