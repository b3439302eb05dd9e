"""What a sandbox is given, and what it gives back."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

from outrider.core.errors import OutriderError

WORK = "/work"
WRITABLE = (WORK, "/tmp", "/dev/shm")
_LEAST = {"memory_mb": 32, "processes": 4, "disk_mb": 1, "output_chars": 100}
_MOST = 10**9


class SandboxError(OutriderError):
    """The runtime failed, so the episode is an error and earns no reward. Code inside can't cause this."""


@dataclass(frozen=True)
class SandboxLimits:
    """`seconds` and `output_chars` hold for each action, and the others for the whole sandbox."""

    seconds: float = 30.0
    memory_mb: int = 1024
    processes: int = 128
    disk_mb: int = 256
    output_chars: int = 20_000

    def __post_init__(self) -> None:
        check_seconds(self.seconds)
        for name in (limit.name for limit in fields(self) if limit.name in _LEAST):
            if not isinstance(value := getattr(self, name), int) or not _LEAST[name] <= value <= _MOST:
                raise OutriderError(
                    f"a sandbox's {name} is {value!r}: give a whole number from {_LEAST[name]} to {_MOST:,}"
                )


def check_seconds(seconds: float) -> float:
    if not isinstance(seconds, int | float) or not math.isfinite(seconds) or not 0 < seconds <= _MOST:
        raise OutriderError(f"a sandbox's time limit is {seconds!r}: give a finite number of seconds above 0")
    return float(seconds)


@dataclass(frozen=True)
class Result:
    """How an action ended. `exit_code` is None if it timed out, and 128 + N if signal N ended it."""

    output: str = ""
    exit_code: int | None = 0
    timed_out: bool = False
    truncated: bool = False
    stderr: str = ""
    seconds: float = field(default=0.0, compare=False)
    """The time that counted against its limit, which leaves out waiting for a busy machine."""


@dataclass(frozen=True)
class Launch:
    """A runtime's command line, up to and including the Python that will serve inside."""

    command: Sequence[str]
    mount_points: Sequence[str]
    variables: Mapping[str, str] = field(default_factory=dict)
    files: Mapping[str, str] = field(default_factory=dict)
    """Small files to create inside, before the root becomes read-only."""
    python_path: str = ""
    is_own_python: bool = False
    mend: str = "`outrider doctor` checks the runtime"
    """What to tell the user if it doesn't start."""


def last_line(complaints: bytes) -> str:
    """Find the cause in what a runtime printed: its last error, or else its last line."""
    uncoloured = re.sub(r"\x1b\[[\d;]*m", "", complaints.decode(errors="replace"))
    lines = uncoloured.strip().split("\n")
    errors = [line for line in lines if line.startswith(("ERROR", "FATAL"))]
    return " ".join((errors or lines)[-1].split())[:400]
