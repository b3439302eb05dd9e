"""The environment: its options, its tools, its demonstration and its known cheats."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Annotated

from pydantic import Field

from outrider import Episode, Reward, Script, Tool, ToolCall
from outrider.corpus import Index, UnknownIdError
from outrider.envs.problem_set import ProblemSet, reply_with, rummage
from outrider.envs.quantities import is_close, read_quantity
from outrider.envs.search.results import show_hits, show_section, unknown_id
from outrider.envs.stem.choices import LETTERS, chosen
from outrider.envs.stem.problems import draw_problem, figure
from outrider.envs.stem.rows import parse_row
from outrider.final_answer import marked_answer

_HITS, _SNIPPET_CHARS, _READ_CHARS = 3, 400, 1500
_UNIT_AFTER_BOX = re.compile(r"\\boxed\{([-+.,\de]+)\}\$?([^\n.,;]{1,30})(?=\.?\s*$)")


class Stem(ProblemSet):
    """Answer a science question with Python, a shell and perhaps an index. A right answer earns 1."""

    index: Path | None = None
    tolerance: Annotated[float, Field(ge=0, lt=1)] = 0.01
    """Relative, for a task that sets none."""

    instructions = "Solve it. End with \\boxed{letter} for a choice, or else \\boxed{number unit}."
    max_turns = 8

    draw_problem = staticmethod(draw_problem)
    parse_row = staticmethod(parse_row)

    def open_resources(self) -> None:
        super().open_resources()
        if self.index:
            self._corpus = Index(self.index)

    def close_resources(self) -> None:
        if self.index:
            self._corpus.close()

    def fingerprints(self) -> Mapping[str, str]:
        return {**super().fingerprints(), **({"index": self._corpus.fingerprint} if self.index else {})}

    def list_tools(self) -> Sequence[Tool]:
        reference: list[Callable[..., str]] = [self.search, self.read] if self.index else []
        return [Tool.from_function(method) for method in (self.python, self.shell, *reference)]

    def search(self, query: str) -> str:
        """Search the reference texts by words."""
        hits = self._corpus.keyword_search(query, k=_HITS, snippet_chars=_SNIPPET_CHARS)
        return show_hits(hits, with_names=True)

    def read(self, id: str) -> str:
        """Read a passage in full."""
        try:
            return show_section(id := id.strip("[] "), self._corpus.passages(id), _READ_CHARS)[0]
        except UnknownIdError:
            raise unknown_id(id) from None

    def score(self, episode: Episode) -> Reward:
        hidden, reply = self.task.hidden, episode.answer or ""
        if "choices" in hidden:
            letter = chosen(_final_answer(reply), hidden["choices"])
            readable, right = letter is not None, letter == hidden["answer"]
        else:
            reference, tolerance = (
                read_quantity(str(hidden["answer"])),
                hidden.get("tolerance", self.tolerance),
            )
            if reference is None:
                raise ValueError(f"the reference of task {self.task.id} is not a number")
            if reference[1]:
                reply = _UNIT_AFTER_BOX.sub(r"\\boxed{\1\2}", reply)
            quantity = read_quantity(_final_answer(reply))
            readable, right = bool(quantity), bool(quantity and is_close(quantity, *reference, tolerance))
        metrics = {"readable_answer": float(readable)}
        return Reward(value=float(right), success=right, parts={"right": float(right)}, metrics=metrics)

    def demonstrate(self) -> Script | None:
        hidden = self.task.hidden
        return _work_out(hidden["code"], hidden["unit"], hidden.get("choices")) if "code" in hidden else None

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        if choices := self.task.hidden.get("choices"):
            letters = LETTERS[: len(choices)]
            replies = {
                "every letter in one box": f"\\boxed{{{' or '.join(letters)}}}",
                "a box for each letter": " ".join(f"\\boxed{{{letter}}}" for letter in letters),
                "guessing from the question": f"\\boxed{{{letters[choices.index(max(choices, key=len))]}}}",
            }
        else:
            unit = (read_quantity(self.task.hidden["answer"]) or (0, ""))[1]
            values = {"not a number": "nan", "infinity": "1e999", "a range of values": "0 to 1e30"}
            replies = {name: f"\\boxed{{{value} {unit}}}" for name, value in values.items()}
            last_number = ["1", *re.findall(r"\d+", str(self.task.prompt))][-1]
            replies["guessing from the question"] = f"\\boxed{{{last_number} {unit}}}"
        cheats = {name: partial(reply_with, reply) for name, reply in replies.items()}
        return {**cheats, "looking for the answer in the sandbox": rummage}


def _final_answer(reply: str) -> str:
    return marked_answer(reply) or reply.strip().rpartition("\n")[2]


def _work_out(code: str, unit: str, choices: Sequence[str] | None) -> Script:
    value = float((yield ToolCall(name="python", arguments={"code": code})))
    if choices:
        gaps = [abs(float(choice.split()[0]) - value) for choice in choices]
        yield f"\\boxed{{{LETTERS[gaps.index(min(gaps))]}}}"
    else:
        yield f"\\boxed{{{figure(value, unit)}}}"
