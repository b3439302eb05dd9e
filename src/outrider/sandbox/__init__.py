"""Isolated processes and files, with no daemon and no root: bubblewrap by default, Apptainer for an image."""

from outrider.sandbox.box import Sandbox, require_sandbox
from outrider.sandbox.types import Result, SandboxError, SandboxLimits

__all__ = ["Result", "Sandbox", "SandboxError", "SandboxLimits", "require_sandbox"]
