"""Pushing an export to the Hugging Face hub."""

from pathlib import Path

from huggingface_hub import HfApi, get_token
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from outrider.core.errors import OutriderError, explain
from outrider.rollouts.identity import EXPORT


def check_push(repository: str) -> None:
    try:
        validate_repo_id(repository)
    except ValueError:
        raise OutriderError(f"{repository!r} is not a repository's name: give OWNER/NAME") from None
    if not get_token():
        raise OutriderError("pushing needs a token that may write: run `hf auth login`, or set HF_TOKEN")


def push_files(folder: Path, files: list[str], replaced: list[str], repository: str, public: bool) -> str:
    """Upload only `files`, delete those that are `replaced`, and return the repository's address."""
    hub = HfApi()
    try:
        address = hub.create_repo(repository, private=not public, exist_ok=True)
        # A repository that was already there keeps its visibility.
        there = hub.model_info(address.repo_id)
        if bool(there.private) == public:
            state, mend = ("private", "leave out --public") if public else ("public", "add --public")
            raise OutriderError(f"{repository} exists and is {state}: {mend}, or choose another name")
        held = {file.rfilename for file in there.siblings or ()} - {".gitattributes", "README.md"}
        if held and EXPORT.manifest_path(folder).name not in held:
            raise OutriderError(f"{repository} holds something other than an export: choose another name")
        hub.upload_folder(
            repo_id=address.repo_id,
            folder_path=folder,
            allow_patterns=files,
            delete_patterns=replaced,
            commit_message="Export from outrider",
        )
    except OutriderError:
        raise
    except Exception as error:  # The hub's client, its HTTP library and Xet each raise their own kinds.
        raise OutriderError(
            f"{folder} is written, but the push failed (the same command retries): {explain(error)[:300]}"
        ) from None
    return str(address)
