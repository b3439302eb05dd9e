"""An exported model's README: what it is, how it did on held-out tasks, and how to prompt it."""

import json
from collections.abc import Sequence
from pathlib import Path

from outrider.rollouts.application import ExportExtras
from outrider.runs.store import Run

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


def model_card(run: Run, base: str, merged: bool, extras: ExportExtras) -> str:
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


def describe_rate(rate: float | None, interval: Sequence[float] | None) -> str:
    if rate is None or interval is None:
        return "-"
    return f"{rate:.1%} (95% interval {100 * interval[0]:.1f} to {100 * interval[1]:.1f})"
