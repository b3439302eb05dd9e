"""Skips for programs that may not be installed."""

import shutil

import pytest

needs_sandbox = pytest.mark.skipif(not shutil.which("bwrap"), reason="bubblewrap is not installed")
needs_llama_cpp = pytest.mark.skipif(not shutil.which("llama-server"), reason="llama.cpp is not installed")
