"""The rungs of `learn`'s ladder, and which of them a run answers with."""

from pathlib import Path
from typing import Any, Literal

from pydantic import Field

from outrider.core.settings import Settings
from outrider.rollouts.application import NoModel
from outrider.runs.store import RUN

Rung = Literal["stock", "tuned", "agent"]
PIPELINE_FOLDER = "pipeline"
PIPELINE_POLICY = NoModel("the pipeline", concurrency=8)
"""One answer keeps every core busy. More would only wait, while their time limits ran."""
ALONE: dict[str, Any] = {"no_agent": True, "proof_of_use": False, "without_tool": None}
"""The options of `search` under which the pipeline answers by itself."""


class Tuning(Settings):
    """The most tokens on which to tune each encoder. With 0 it stays as it is."""

    ranker_tokens: int = Field(default=500_000, ge=0)
    reader_tokens: int = Field(default=120_000, ge=0)


def pipeline_options(run: Path) -> dict[str, Any] | None:
    """Return the options of `search` that play the run's kept pipeline, or None if it keeps its agent."""
    manifest = RUN.read(run) if RUN.holds(run) else {}
    if manifest.get("kept", "agent") == "agent":
        return None
    return ALONE | {"pipeline": run / PIPELINE_FOLDER if manifest["kept"] == "tuned" else None}
