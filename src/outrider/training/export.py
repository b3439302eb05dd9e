"""Writing a trained run as a standard model folder with a model card, which loads without outrider."""

import json
import logging
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from pydantic import BaseModel

from outrider.core.errors import OutriderError
from outrider.models.chat.export import export_template
from outrider.models.loading import ModelSource
from outrider.models.model import LanguageModel
from outrider.rollouts.application import ExportExtras, application_of
from outrider.rollouts.identity import EXPORT
from outrider.runs.store import Run, has_work
from outrider.storage import write_atomically

logger = logging.getLogger(__name__)

_CARD = """---
library_name: {library}
{base_field}pipeline_tag: text-generation
tags: [outrider, agent, tool-use]
---

# An agent for `{environment}`

{what} `{base}`, trained with outrider in the `{environment}` environment. The base model's licence applies.

## Held-out result

{result}

## Use

```python
import json
from transformers import AutoModelForCausalLM, AutoTokenizer

folder = "."
tokenizer, model = AutoTokenizer.from_pretrained(folder), AutoModelForCausalLM.from_pretrained(folder)
agent = json.load(open(f"{{folder}}/agent.json"))
messages = [{{"role": "system", "content": agent["instructions"]}}] if agent["instructions"] else []
messages.append({{"role": "user", "content": "Your question"}})
inputs = tokenizer.apply_chat_template(
    messages, tools=agent["tools"], add_generation_prompt=True, return_tensors="pt"
)
output = model.generate(**inputs, max_new_tokens=256, do_sample=False, eos_token_id=agent["end_token_ids"])
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :]))
```

Run each call that the model writes, add its result as a `tool` message, and generate again until a reply
has no call. The chat template gives the prompts that the model was trained on. Unlike outrider, Transformers
lets a control token's spelling in a tool's result become that token, so remove those from untrusted text.
{usage}"""


class Export(BaseModel):
    folder: Path
    merged: bool
    base_model: str
    files: list[str]


def export(run: str | Path, out: str | Path, *, merged: bool = False) -> Export:
    """Write the kept adapter, or a model with it merged in, with its tokenizer, tools and model card.

    The environment's application may add to it, as a run of `learn` adds its tuned pipeline.
    """
    stored, folder = Run(run), Path(out)
    if stored.manifest["kind"] == "eval":
        raise OutriderError(
            f"{run} is an evaluation, with no model: for its episodes, give FILE.jsonl as --out"
        )
    EXPORT.check_writable(folder)
    extras = application_of(stored).export_extras(stored)
    if extras.folders and not has_work(stored.folder):
        with _claimed(folder, extras, {"model": None, "merged": False}):
            return Export(folder=folder, merged=False, base_model="", files=_files(folder))
    precision = stored.manifest["config"]["precision"]
    # An adapter that was trained over 4 bits is merged into the whole weights.
    model = LanguageModel(stored.folder, "bf16" if precision == "4bit" else precision, "cpu")
    tokenizer, base, end_ids = model.format.tokenizer, model.base, sorted(model.format.end_ids)
    if stored.manifest["config"].get("full"):
        merged, base = True, stored.manifest["model"]
    template, agent = export_template(model.format), stored.manifest["interface"] | {"end_token_ids": end_ids}
    if agent["tools"] is None:
        logger.warning("The run does not record one list of tools, so agent.json has none.")
    with _claimed(folder, extras, {"model": model.fingerprint(), "merged": merged}):
        if merged:
            del model  # Two copies of the weights may not fit.
            _save_merged(ModelSource(stored.folder), end_ids, folder)
        else:
            model.save_adapter(folder)
        tokenizer.chat_template = template
        tokenizer.save_pretrained(folder)
        write_atomically(folder / "agent.json", json.dumps(agent, indent=2) + "\n")
        write_atomically(folder / "README.md", _model_card(stored, base, merged, extras))
    return Export(folder=folder, merged=merged, base_model=base, files=_files(folder))


def describe_rate(rate: float | None, interval: Sequence[float] | None) -> str:
    if rate is None or interval is None:
        return "-"
    return f"{rate:.1%} (95% interval {100 * interval[0]:.1f} to {100 * interval[1]:.1f})"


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


def _save_merged(origin: ModelSource, end_ids: list[int], folder: Path) -> None:
    """Merge into fresh fp32 weights, and keep fp32: bf16 would round a small update away."""
    merged = origin.load(torch.float32)
    if origin.adapter:
        merged = PeftModel.from_pretrained(merged, origin.adapter).merge_and_unload()
    merged.generation_config.eos_token_id = end_ids
    merged.save_pretrained(folder)


def _model_card(run: Run, base: str, merged: bool, extras: ExportExtras) -> str:
    environment, is_local = run.manifest["identity"]["environment"], Path(base).is_absolute()
    what = "A LoRA adapter merged in fp32 into" if merged else "A LoRA adapter for"
    return _CARD.format(
        library="transformers" if merged else "peft",
        base_field="" if is_local else f"base_model: {json.dumps(base)}\n",
        environment=environment,
        what="A full fine-tune of" if run.manifest["config"].get("full") else what,
        base=Path(base).name if is_local else base,
        result=extras.result or _dev_check(run),
        usage=extras.usage,
    )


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
