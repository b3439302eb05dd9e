"""The `mcp` environment: answer questions with the tools of any MCP server, graded as `search` grades."""

import shlex
import sys
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

from outrider import Episode, OutriderError, Reward, Script, Task, Tool
from outrider.corpus.questions import Question
from outrider.corpus.questions.columns import QUESTION_FIELDS, check_reference, name_columns
from outrider.corpus.questions.rows import parse_row
from outrider.envs.mcp_sample import look_up, sample_tasks
from outrider.envs.mcp_tools import McpSessions, McpTools
from outrider.envs.search.answers import parse_answer
from outrider.envs.search.grading import is_right, judge_prose
from outrider.envs.search.reward import declines
from outrider.envs.task_files import ReadsTaskFiles, TaskRow

_SAMPLE_SERVER = shlex.join([sys.executable, "-m", "outrider.envs.mcp_sample"])


class Mcp(ReadsTaskFiles):
    """Answer a question with the tools of an MCP server."""

    server: str | None = None
    """A command line, or an http(s) URL."""
    questions: Path | None = None
    session: Literal["shared", "episode"] = "shared"
    """Episodes share one session only if every tool is marked read-only. With `episode`, they never do."""
    isolate: bool = True
    """If false, episodes share a session whatever its tools do, and tools that write are offered too."""
    tools: tuple[str, ...] = ()
    """The tools to offer. By default, all but those marked as writing. An unmarked one must be named."""
    variables: tuple[str, ...] = ()
    """Names of environment variables that a command gets. Options are stored, so values are not given."""
    token_variable: str | None = None
    """The name of the environment variable that holds a URL's bearer token."""

    instructions: str = 'Use the tools, then reply with only the answer, or with "I don\'t know".'

    added_options: ClassVar[Mapping[str, Any]] = {"isolate": False}
    safeguards = ("isolate",)

    _own_session: McpTools | None = None

    async def open_resources(self) -> None:
        if (self.server is None) != (self.questions is None):
            raise OutriderError("mcp needs both -o server=COMMAND_OR_URL and -o questions=FILE, or neither")
        self._read_tasks("questions", self._task, ["question", "answer"], ["answer"])
        server = _SAMPLE_SERVER if self.server is None else self.server
        self._sessions = McpSessions(server, self.variables, self.token_variable)
        await self._sessions.open(self.tools, isolate=self.isolate, share=self.session == "shared")

    async def close_resources(self) -> None:
        await self._sessions.close()

    async def setup(self) -> None:
        self._own_session = await self._sessions.for_episode()

    async def teardown(self) -> None:
        if self._own_session:
            await self._own_session.close()

    def tasks(self, split: str) -> Iterable[Task]:
        return self._tasks[split] if self._files else sample_tasks(split)

    def list_tools(self) -> Sequence[Tool]:
        return self._sessions.tools(self._own_session)

    async def score(self, episode: Episode) -> Reward:
        question: Question = self.task.hidden["question"]
        answer = parse_answer(episode.answer)
        if question.kind == "absent" or declines(question, answer):
            right = question.kind == "absent" and declines(question, answer)
        elif question.kind == "judged":
            assert self.judge is not None
            right = await judge_prose(self.judge, question, answer.text)
        else:
            right = is_right(question, answer.text)
        return Reward(value=float(right), success=right, parts={"right": float(right)})

    def demonstrate(self) -> Script | None:
        return None if self._files else look_up(self.task.hidden["part"])

    def _kin(self, task: Task) -> str:
        return str(task.prompt)

    def _task(self, entry: TaskRow) -> Task:
        # Where its reference is empty, a row must not fall back on a column of some system's answers.
        names = self._files.names if self._files else []
        check_reference(names, entry.place)
        keys = dict(zip(name_columns(names, QUESTION_FIELDS), names, strict=True))
        row = {keys.get("answer", "answer"): None} | entry.row
        question = parse_row(row, entry.place, loose_quotes=True)
        is_stated = row.get(keys.get("kind", "")) or row[keys.get("answer", "answer")] is not None
        is_absent = question.kind == "absent" and is_stated
        if question.kind == "passage" or not (question.answer or is_absent):
            raise OutriderError(f"{entry.place}: it has no 'answer': give one, or the kind 'absent'")
        if question.kind == "judged" and not self.judge:
            raise OutriderError(
                f"{entry.place}: its answer is prose: add --judge, or give it the kind 'text'"
            )
        return Task(
            id=entry.id, prompt=question.question, hidden={"question": question}, topic=question.topic
        )
