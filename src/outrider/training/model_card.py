"""An exported model's README: what it is, how it did on held-out tasks, and how to prompt it."""

import json
from pathlib import Path

from outrider.runs.store import Run
from outrider.search.learn.report import REPORT, read_report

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
{tools}"""
_SEARCH_TOOLS = """
`outrider mcp INDEX` serves the tools. A final answer looks like `Answer: New York [d12:9:2]`, where the id
names the cited passage, or is `I don't know`.
"""
_ASSISTED = """
The agent expects the question to be followed by the results of the tuned pipeline in `pipeline/`, and its
tools to be ranked by it. That folder has the ranker and the reader as Transformers models, and the thresholds
in `pipeline.json`. `outrider ask INDEX QUESTION -o pipeline=pipeline` answers with it alone.
"""


def model_card(run: Run, base: str, merged: bool) -> str:
    environment, is_local = run.manifest["identity"]["environment"], Path(base).is_absolute()
    is_assisted = run.manifest["identity"]["options"].get("assist")
    what = "A LoRA adapter merged in fp32 into" if merged else "A LoRA adapter for"
    return _CARD.format(
        library="transformers" if merged else "peft",
        base_field="" if is_local else f"base_model: {json.dumps(base)}\n",
        environment=environment,
        what="A full fine-tune of" if run.manifest["config"].get("full") else what,
        base=Path(base).name if is_local else base,
        result=_report(run) if (run.folder / REPORT).is_file() else _dev_check(run),
        tools=_ASSISTED if is_assisted else _SEARCH_TOOLS if environment == "search" else "",
    )


def _report(run: Run) -> str:
    report = read_report(run.folder).model_dump()
    kept = next((row for row in report["rows"] if row["evaluation"] == report["kept_evaluation"]), None)
    lines = [f"| System | Success on `{report['split']}` | Questions | Errors |", "| --- | --- | --- | --- |"]
    for row in report["rows"]:
        name = row["name"] + (" (kept)" if row is kept else "")
        rate = _rate(row["success_rate"], row["interval"])
        lines.append(f"| {name} | {rate} | {row['questions']} | {row['errors']} |")
    return "\n\n".join(["\n".join(lines), *(report["ladder"] or [report["verdict"]]), *report["notes"]])


def _dev_check(run: Run) -> str:
    checks = [check for check in run.metrics("dev") if check["kept"]]
    if not checks:
        return "None was measured. `outrider eval` measures one."
    kept = checks[-1]
    return (
        f"Success on {kept['tasks']} dev tasks was {_rate(kept['success_rate'], kept['interval'])}. "
        "They also chose the checkpoint, so the result may flatter it. `outrider eval` measures it on test."
    )


def _rate(rate: float | None, interval: list[float] | None) -> str:
    if rate is None or interval is None:
        return "-"
    return f"{rate:.1%} (95% interval {100 * interval[0]:.1f} to {100 * interval[1]:.1f})"
