"""Writing a trained run as a standard model folder, which loads without outrider."""

import json
import logging
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from pydantic import BaseModel

from outrider.core.errors import OutriderError
from outrider.policies.model import LanguageModel
from outrider.policies.origin import Origin
from outrider.rollouts.store import Run
from outrider.storage import FolderFormat, write_atomically
from outrider.workflows.asking import open_trained_search
from outrider.workflows.export_template import export_template
from outrider.workflows.model_card import model_card

logger = logging.getLogger(__name__)
EXPORT = FolderFormat("export", 1)


class Export(BaseModel):
    folder: Path
    merged: bool
    base_model: str
    files: list[str]


def export(run: str | Path, out: str | Path, *, merged: bool = False) -> Export:
    """Write the kept adapter, or a model with it merged in, with its tokenizer, tools and model card."""
    stored, folder = Run(run), Path(out)
    if stored.manifest["kind"] == "eval":
        raise OutriderError(
            f"{run} is an evaluation, with no model: for its episodes, give FILE.jsonl as --out"
        )
    EXPORT.check_writable(folder)
    precision = stored.manifest["config"]["precision"]
    # An adapter that was trained over 4 bits is merged into the whole weights.
    model = LanguageModel(stored.folder, "bf16" if precision == "4bit" else precision, "cpu")
    tokenizer, base, end_ids = model.format.tokenizer, model.base, sorted(model.format.end_ids)
    if stored.manifest["config"].get("full"):
        merged, base = True, stored.manifest["model"]
    template, agent = export_template(model.format), _interface(stored) | {"end_token_ids": end_ids}
    contents = {"model": model.fingerprint(), "merged": merged}
    with EXPORT.lock(folder):
        if EXPORT.holds(folder) and not contents.items() <= EXPORT.read(folder).items():
            raise OutriderError(f"{folder} holds another export: choose a new or empty folder")
        EXPORT.write(folder, contents)
        if merged:
            del model  # Two copies of the weights may not fit.
            _save_merged(Origin(stored.folder), end_ids, folder)
        else:
            model.save_adapter(folder)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
        write_atomically(folder / "agent.json", json.dumps(agent, indent=2) + "\n")
        write_atomically(folder / "README.md", model_card(stored, base, merged))
    files = sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")
    return Export(folder=folder, merged=merged, base_model=base, files=files)


def _interface(run: Run) -> dict[str, Any]:
    interface: dict[str, Any] | None = run.manifest.get("interface")
    if interface is None and run.manifest["identity"]["environment"] == "search":
        with open_trained_search(run) as search:
            interface = search.interface()
    interface = interface or {"instructions": "", "tools": None}
    if interface["tools"] is None:
        logger.warning("The run does not record one list of tools, so agent.json has none.")
    return interface


def _save_merged(origin: Origin, end_ids: list[int], folder: Path) -> None:
    """Merge into fresh fp32 weights, and keep fp32: bf16 would round a small update away."""
    merged = origin.load(torch.float32)
    if origin.adapter:
        merged = PeftModel.from_pretrained(merged, origin.adapter).merge_and_unload()
    merged.generation_config.eos_token_id = end_ids
    merged.save_pretrained(folder)
