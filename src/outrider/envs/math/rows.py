"""A row of GSM8K, MATH or a file like them, as a task."""

import re
from collections.abc import Mapping
from typing import Any

from outrider import Task
from outrider.envs.math.notation import MAX_ANSWER_CHARS, tidy
from outrider.envs.problem_set import RowError, field
from outrider.final_answer import marked_answer

_CALCULATION = re.compile(r"<<([^<>=]*)=[^<>]*>>")


def parse_row(id: str, row: Mapping[str, Any]) -> Task:
    prompt, answer = field(row, "problem", "question", "prompt"), field(row, "answer", "final_answer")
    solution = field(row, "solution") or ""
    if not prompt:
        raise RowError("no problem: give its text in 'problem' or 'question'")
    if answer and "####" in answer:
        working, _, answer = answer.rpartition("####")
        solution = f"{working}\\boxed{{{answer.strip()}}}" if working.strip() else solution
    answer = marked_answer(answer or solution) or answer
    if not answer or not tidy(answer):
        raise RowError("no answer: give it in 'answer', or in \\boxed{} in 'solution'")
    if len(answer) > MAX_ANSWER_CHARS:
        raise RowError(f"the answer has over {MAX_ANSWER_CHARS} characters: give the final answer alone")
    hidden = {"answer": answer.strip()}
    if tidy(marked_answer(solution) or "") == tidy(answer):
        hidden["solution"] = _CALCULATION.sub("", solution)
        if steps := _CALCULATION.findall(solution):
            hidden["code"] = f"print({', '.join(steps)})"
    topic = field(row, "topic", "subject", "type")
    return Task(id=id, prompt=prompt, hidden=hidden, topic=topic)
