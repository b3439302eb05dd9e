"""The environment, put together from its plain form and its options."""

from collections.abc import Mapping
from typing import Any, ClassVar

from outrider import OutriderError
from outrider.envs.search.ablations import Ablations
from outrider.envs.search.assisted import AssistedSearch
from outrider.envs.search.proof.option import ProofOfUse


class Search(ProofOfUse, Ablations, AssistedSearch):
    """Answer a question from an index of documents, and cite the passage that holds the evidence."""

    added_options: ClassVar[Mapping[str, Any]] = {
        **dict.fromkeys(["pipeline", "ranker", "reader"]),
        "assist": False,
        "no_agent": False,
        "tools_version": 1,
    }

    def __init__(self) -> None:
        super().__init__()
        if self.assist and self.proof_of_use:
            raise OutriderError("proof_of_use rewards the agent's own searches: add -o assist=false")
