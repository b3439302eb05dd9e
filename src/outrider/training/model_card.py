"""An export's README.md, whose example runs the agent's whole loop without outrider."""

import json
from pathlib import Path
from typing import Any, Literal

from outrider.runs.store import Run

Form = Literal["adapter", "merged", "gguf"]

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

{example}
{usage}"""

_EXAMPLE = """{before}
It asks you for a prompt, and then for the result of each call, until you put your own tools in `run_tool`.

```python
import {imports}

agent = json.load(open("agent.json", encoding="utf-8"))
{load}


def run_tool(name, arguments):
    return input(f"Result of {{name}} {{arguments}}: ")


def generate(messages):
{generate}


def read(text):
{read}


def answer(prompt):
    messages = [{{"role": "system", "content": agent["instructions"]}}] if agent["instructions"] else []
    messages.append({{"role": "user", "content": prompt}})
    for turn in range({turns}):
        reply = read(text := generate(messages))
        if not reply.get("tool_calls"):
            return reply.get("content", "")
        messages.append({kept})
        for number, call in enumerate(reply["tool_calls"]):
            call["id"] = f"{{turn:05}}{{number:04}}"
            result = str(run_tool(call["function"]["name"], call["function"]["arguments"]))
            for token in tokenizer.get_added_vocab():
                if token.startswith(("<", "[")):  # In a result, its spelling would become the control token.
                    result = result.replace(token, f"{{token[0]}} {{token[1:]}}")
            messages.append({{"role": "tool", "content": result, "tool_call_id": call["id"]}})
    return None  # It ran out of turns.


print(answer(input("Prompt: ")))
```
"""

_TRANSFORMERS = {
    "before": "Run this program in the model's folder. The chat template gives the prompts of training.",
    "load": """tokenizer = transformers.AutoTokenizer.from_pretrained(".")
model = transformers.AutoModelForCausalLM.from_pretrained(".")""",
    "generate": """\
    inputs = tokenizer.apply_chat_template(
        messages, tools=agent["tools"] or None, add_generation_prompt=True, return_tensors="pt"
    )
    ends = agent["end_token_ids"]
    output = model.generate(**inputs, max_new_tokens=TOKENS, do_sample=False, eos_token_id=ends)
    ids = output[0, inputs["input_ids"].shape[1] :].tolist()
    return tokenizer.decode([id for id in ids if id not in ends])""",
    "kept": '{"role": "assistant", "content": "", **reply}',
}
_SERVER = {
    "before": """\
In the model's folder, start `llama-server --model model.gguf --reasoning-format none`, and run this program.
For Ollama, run `ollama create agent` there, and change the port to 11434.
The instructions and the tools are built into the chat template, and calls come back as text.""",
    "load": 'tokenizer = transformers.AutoTokenizer.from_pretrained(".")',
    "generate": """\
    body = json.dumps({"model": "agent", "messages": messages, "temperature": 0, "max_tokens": TOKENS})
    url, headers = "http://127.0.0.1:8080/v1/chat/completions", {"Content-Type": "application/json"}
    with urllib.request.urlopen(urllib.request.Request(url, body.encode(), headers)) as response:
        return json.load(response)["choices"][0]["message"]["content"]""",
    "kept": '{"role": "assistant", "content": text}',
}
_READ = (
    '    return tokenizer.parse_response(text, agent["response_template"], prefix="", tools=agent["tools"])'
)
_READ_COMPACT = r'''    """A call is a line such as `call search("term", limit=3)`."""
    reply = tokenizer.parse_response(text, agent["response_template"], prefix="")
    names = {each["function"]["name"]: each["function"]["parameters"] for each in agent["tools"] or ()}
    pattern, calls = re.compile(r"^ *call ([\w.-]+)(\(.*\)) *$", re.MULTILINE), []
    for name, written in pattern.findall(reply.get("content", "")):
        call = ast.parse(f"tool{written}", mode="eval").body
        given = [*zip(names.get(name, {}).get("properties", ()), call.args)]
        given += [(keyword.arg, keyword.value) for keyword in call.keywords]
        arguments = {key: ast.literal_eval(value) for key, value in given}
        calls.append({"type": "function", "function": {"name": name, "arguments": arguments}})
    return reply | {"content": pattern.sub("", reply.get("content", "")).strip(), "tool_calls": calls}'''
_NO_EXAMPLE = """\
Transformers can't read the calls that this model writes, so use `outrider ask RUN PROMPT` for its whole loop.
`agent.json` has the system prompt, the tools and the tokens that end a reply.
"""


def model_card(run: Run, base: str, form: Form, *, result: str, example: str, usage: str) -> str:
    environment, is_local = run.manifest["identity"]["environment"], Path(base).is_absolute()
    what = "A LoRA adapter for" if form == "adapter" else "A LoRA adapter merged in fp32 into"
    return _CARD.format(
        library={"adapter": "peft", "merged": "transformers", "gguf": "gguf"}[form],
        base_field="" if is_local else f"base_model: {json.dumps(base)}\n",
        environment=environment,
        what="A full fine-tune of" if run.manifest["config"].get("full") else what,
        base=Path(base).name if is_local else base,
        result=result,
        example=example,
        usage=usage,
    )


def tool_loop(
    agent: dict[str, Any], form: Form, *, is_compact: bool, thinking: str, turns: int, tokens: int
) -> str:
    """Write the example. `thinking` is the mark with which the template has opened the reasoning, if any."""
    if agent["response_template"] is None:
        return _NO_EXAMPLE
    parts, is_served = (_SERVER, True) if form == "gguf" else (_TRANSFORMERS, False)
    modules = {"json", *["ast", "re"] * is_compact, *["urllib.request"] * is_served}
    read = _READ_COMPACT if is_compact else _READ
    return _EXAMPLE.format(
        **parts | {"generate": parts["generate"].replace("TOKENS", str(tokens))},
        imports="\nimport ".join(sorted(modules)) + "\n\nimport transformers",
        read=read.replace("(text,", f"({thinking!r} + text," if thinking else "(text,"),
        turns=turns,
    )
