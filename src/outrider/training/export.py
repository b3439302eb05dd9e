"""Writing a trained run as a standard model folder with a model card, which loads without outrider."""

import json
import logging
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from pydantic import BaseModel

from outrider.core.display import describe_rate
from outrider.core.environment import Environment
from outrider.core.errors import OutriderError
from outrider.core.tools import Tool
from outrider.models.chat.dialect import QUESTION, TOOL
from outrider.models.chat.export import export_template, response_template
from outrider.models.chat.fixed import FixedTemplate
from outrider.models.chat.template import ChatFormat
from outrider.models.gguf import check_gguf, write_gguf
from outrider.models.loading import ADAPTER_CONFIG, ADAPTER_WEIGHTS, ModelInfo, ModelSource
from outrider.models.model import LanguageModel
from outrider.rollouts.application import ExportExtras, application_of
from outrider.rollouts.identity import EXPORT
from outrider.rollouts.limits import Limits
from outrider.runs.store import Run, has_work
from outrider.storage import write_atomically
from outrider.training.hub import check_push, push_files
from outrider.training.model_card import Form, model_card, tool_loop

logger = logging.getLogger(__name__)

_WEIGHTS: dict[Form, list[str]] = {
    "adapter": [ADAPTER_CONFIG, ADAPTER_WEIGHTS],
    "merged": ["config.json", "generation_config.json", "model*.safetensors", "model.safetensors.index.json"],
    "gguf": ["model.gguf", "Modelfile"],
}
_REPLACED = [*(name for names in _WEIGHTS.values() for name in names), "agent.json", "pipeline/*"]
"""On the hub, weights of an earlier export in another form would be loaded in place of the new ones."""
_MERGED = {"adapter": False, "merged": True, "gguf": "gguf"}
_MODELFILE = '''FROM ./model.gguf
TEMPLATE """{template}"""
PARAMETER num_ctx {window}
PARAMETER temperature 0
PARAMETER repeat_penalty 1
'''


class Export(BaseModel):
    folder: Path
    merged: bool
    base_model: str
    files: list[str]
    url: str | None = None
    """The repository that it was pushed to."""


def export(
    run: str | Path,
    out: str | Path,
    *,
    merged: bool = False,
    gguf: bool = False,
    push: str | None = None,
    public: bool = False,
    with_labels: bool = False,
) -> Export:
    """Write the kept adapter, or a whole model for Transformers or as GGUF, with its tools and model card.

    The environment's application may add to it, as a run of `learn` adds its tuned pipeline. `push` names a
    repository on the Hugging Face hub, which is private unless `public`.
    """
    stored, folder = Run(run), Path(out)
    if stored.manifest["kind"] == "eval":
        raise OutriderError(
            f"{run} is an evaluation, with no model: for its episodes, give FILE.jsonl as --out"
        )
    if push is None and (public or with_labels):
        raise OutriderError("--public and --with-labels are for a push: add --push OWNER/NAME")
    EXPORT.check_writable(folder)
    extras = application_of(stored).export_extras(stored)
    if push is not None:
        check_push(push)
        if extras.folders and not with_labels:
            raise OutriderError(
                f"the export's {', '.join(extras.folders)} keeps features of your labelled questions and of "
                "their passages: add --with-labels to upload those too"
            )
    base, written = "", list[str]()
    if has_work(stored.folder) or not extras.folders:
        merged = merged or gguf or bool(stored.manifest["config"].get("full"))
        form: Form = "gguf" if gguf else "merged" if merged else "adapter"
        base, written = _export_model(stored, folder, form, extras, is_shared=push is not None)
    elif gguf:
        raise OutriderError(f"{run} trained no language model, so it has nothing to write as GGUF")
    else:
        with _claimed(folder, extras, {"model": None, "merged": False}):
            merged = False
    result = Export(folder=folder, merged=merged, base_model=base, files=_files(folder))
    if push is not None:
        # The user may have put files of their own in the folder.
        for name, source in extras.folders.items():
            written += (f"{name}/{path.relative_to(source).as_posix()}" for path in source.rglob("*"))
        written.append(EXPORT.manifest_path(folder).name)
        result.url = push_files(folder, written, _REPLACED, push, public)
    return result


def _export_model(
    run: Run, folder: Path, form: Form, extras: ExportExtras, is_shared: bool
) -> tuple[str, list[str]]:
    """Return the base model's name, and patterns for the files that were written."""
    config, source = run.manifest["config"], ModelInfo(str(run.folder))
    format, end_ids = source.format, sorted(source.format.end_ids)
    # The model as it was given may be a relative path, which would pass for a name on the hub.
    base = run.manifest.get("base", run.manifest["model"]) if config.get("full") else source.base
    if is_shared and form == "adapter" and Path(base).is_absolute():
        raise OutriderError(f"the adapter's base is the folder {base}, which the hub lacks: add --merged")
    agent = run.manifest["interface"] | {"end_token_ids": end_ids}
    agent["response_template"] = response_template(format)
    if agent["tools"] is None:
        lacking = "agent.json and the GGUF's chat template have" if form == "gguf" else "agent.json has"
        logger.warning("The run does not record one list of tools, so %s none.", lacking)
    template, limits = export_template(format), Limits(**config["limits"])
    if form == "gguf":
        check_gguf(source.config, format)
        tools = [Tool(**schema["function"], function=str) for schema in agent["tools"] or ()]
        fixed = FixedTemplate(format, agent["instructions"], tools)
    # An adapter that was trained over 4 bits is merged into the whole weights.
    model = LanguageModel(run.folder, "bf16" if config["precision"] == "4bit" else config["precision"], "cpu")
    with _claimed(folder, extras, {"model": model.fingerprint(), "merged": _MERGED[form]}):
        if form == "adapter":
            model.save_adapter(folder)
        del model  # Two copies of the weights may not fit.
        if form == "merged":
            _merged(source, end_ids).save_pretrained(folder)
        if form == "gguf":
            write_gguf(_merged(source, end_ids), format, fixed.jinja(), folder / "model.gguf")
            window = min(limits.max_context_tokens, source.config.max_position_embeddings)
            write_atomically(folder / "Modelfile", _MODELFILE.format(template=fixed.go(), window=window))
        result, example = extras.result or _dev_check(run), _example(agent, form, format, limits)
        card = model_card(run, base, form, result=result, example=example, usage=extras.usage)
        format.tokenizer.chat_template = template
        saved = [Path(file).name for file in format.tokenizer.save_pretrained(folder)]
        write_atomically(folder / "agent.json", json.dumps(agent, indent=2) + "\n")
        write_atomically(folder / "README.md", card)
    return base, [*_WEIGHTS[form], *saved, "agent.json", "README.md"]


def _example(agent: dict[str, Any], form: Form, format: ChatFormat, limits: Limits) -> str:
    opened = format.prefill(format.render([QUESTION], [TOOL]))
    return tool_loop(
        agent,
        form,
        is_compact=format.schemas([TOOL]) is None,
        thinking=opened if format._reader.is_thinking(opened) else "",
        turns=limits.max_turns or Environment.max_turns,
        tokens=limits.max_reply_tokens or Environment.max_reply_tokens + format.reply_allowance,
    )


@contextmanager
def _claimed(folder: Path, extras: ExportExtras, model: dict[str, Any]) -> Iterator[None]:
    """Begin an export, or the same one again, with the application's folders."""
    contents = {**model, **extras.fingerprints}
    with EXPORT.lock(folder):
        if EXPORT.holds(folder) and not contents.items() <= EXPORT.read(folder).items():
            raise OutriderError(f"{folder} holds another export: choose a new or empty folder")
        EXPORT.write(folder, contents | {"options": dict(extras.options)})
        for name, source in extras.folders.items():
            shutil.copytree(source, folder / name, dirs_exist_ok=True)
        yield


def _files(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if path.suffix != ".lock")


def _merged(origin: ModelSource, end_ids: list[int]) -> Any:
    """Merge into fresh fp32 weights, and keep fp32: bf16 would round a small update away."""
    merged = origin.load(torch.float32)
    if origin.adapter:
        merged = PeftModel.from_pretrained(merged, origin.adapter).merge_and_unload()
    merged.generation_config.eos_token_id = end_ids
    return merged


def _dev_check(run: Run) -> str:
    checks = [check for check in run.metrics("dev") if check["kept"]]
    if not checks:
        return "None was measured. `outrider eval` measures one."
    kept = checks[-1]
    rate = describe_rate(kept["success_rate"], kept["interval"])
    return (
        f"Success on {kept['tasks']} dev tasks was {rate}. "
        "They also chose the checkpoint, so the result may flatter it. `outrider eval` measures it on test."
    )
