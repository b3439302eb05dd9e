"""One agent's prompts as plain templates for llama.cpp and Ollama, with its instructions and tools built in.

Neither runs all of Jinja, and each would list tools in its own way. With the tools fixed and the calls left
as text, a prompt is only the messages' texts, and between them a fixed joint for each pair of roles.
"""

import json
from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any

from outrider.core.errors import OutriderError
from outrider.core.messages import Message
from outrider.core.tools import Tool
from outrider.models.chat.template import ChatFormat

_START, _END = "start", "end"
_ROLES = "system", "user", "assistant", "tool"
_JINJA = (
    "{%% for message in messages %%}{%% set next = message.role %%}"
    "{%% set last = 'start' if loop.first else messages[loop.index0 - 1].role %%}%s{{ message.content }}"
    "{%% endfor %%}{%% set last = messages[-1].role %%}{%% set next = 'end' %%}"
    "{%% if add_generation_prompt %%}%s{%% endif %%}"
)
_GO = """{{- $last := "start" }}{{ range .Messages }}{{ $next := .Role }}
%s{{- .Content }}{{ $last = .Role }}{{ end }}{{ $next := "end" }}
%s{{- "" }}"""
_SAMPLES = (
    ["user"],
    ["system", "user", "assistant", "user"],
    ["user", "assistant", "tool", "tool", "assistant", "tool"],
    ["user", "assistant", "user", "assistant", "tool", "assistant", "user"],
)


class FixedTemplate:
    """A client's own system message takes the place of the instructions."""

    def __init__(self, format: ChatFormat, instructions: str, tools: Sequence[Tool]) -> None:
        self._joints: dict[tuple[str, str], str] = {}
        for roles in _SAMPLES:
            messages: list[Any] = [{"role": role, "content": f"XTEXT{at}"} for at, role in enumerate(roles)]
            system = [Message(role="system", content=instructions)] * (
                bool(instructions) and roles[0] == "user"
            )
            rest = format.render([*system, *(Message(**each) for each in messages)], tools)
            # In llama.cpp and Ollama a control token's spelling is that token, wherever it stands.
            rest = format.decode(format.encode(rest))
            for at, pair in enumerate(pairwise([_START, *roles, _END])):
                joint, found, rest = rest.partition(f"XTEXT{at}")
                if self._joints.setdefault(pair, joint) != joint or bool(found) == (pair[1] == _END):
                    raise OutriderError(
                        "the model's chat template is too intricate for a GGUF export: use --merged"
                    )
        # Training never has these orders, but a client may send them. They must not run two texts together.
        for pair in product(_ROLES, _ROLES):
            self._joints.setdefault(
                pair, self._joints["user", "assistant"] if pair[1] == "assistant" else "\n\n"
            )

    def jinja(self) -> str:
        return _JINJA % ((self._cases("{%% if last == %s and next == %s %%}{{ %s }}{%% endif %%}"),) * 2)

    def go(self) -> str:
        return _GO % ((self._cases("{{- if and (eq $last %s) (eq $next %s) }}{{ %s }}{{ end }}\n"),) * 2)

    def _cases(self, case: str) -> str:
        return "".join(
            case % tuple(json.dumps(text, ensure_ascii=False) for text in (*roles, joint))
            for roles, joint in self._joints.items()
        )
