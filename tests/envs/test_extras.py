"""An environment's own libraries are extras: no other pays for them, and a missing one is named."""

import subprocess
import sys

import pytest

from outrider import OutriderError
from outrider.envs.ads import Ads
from outrider.envs.math import Math
from outrider.envs.mcp import Mcp
from outrider.envs.repair import Repair
from outrider.envs.stem import Stem
from outrider.rollouts.loading import OpenEnvironment

LIBRARIES = ["duckdb", "latex2sympy2_extended", "math_verify", "mcp", "pint", "pytest"]


def test_every_environment_loads_without_the_extras():
    code = f"""import sys
sys.modules.update(dict.fromkeys({LIBRARIES}))
from importlib.metadata import entry_points
print(*(entry.load().__name__ for entry in entry_points(group="outrider.environments")))"""
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"Ads", "Math", "Mcp", "Proactive", "Repair", "Search", "Stem", "Sudoku"} <= set(loaded)


@pytest.mark.parametrize(
    ("cls", "library"), [(Ads, "duckdb"), (Math, "pint"), (Mcp, "mcp"), (Repair, "pytest"), (Stem, "pint")]
)
def test_a_missing_extra_is_named_on_opening(cls, library, monkeypatch):
    monkeypatch.setitem(sys.modules, library, None)
    with pytest.raises(OutriderError, match=rf"pip install '\.\[{cls.__name__.lower()}\]'"):
        OpenEnvironment(cls)
