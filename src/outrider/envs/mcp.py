"""The `mcp` environment: answer questions with the tools of any MCP server, graded as `search` grades."""

import shlex
import sys
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

from outrider import Episode, OutriderError, Reward, Script, Task, Tool
from outrider.corpus.questions import Question
from outrider.corpus.questions.rows import parse_row
from outrider.envs.mcp_sample import look_up, sample_tasks
from outrider.envs.mcp_tools import McpTools, connect_with_secrets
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
    """With `episode`, each has a session, and for a command a process, of its own."""
    tools: tuple[str, ...] = ()
    """The tools to offer, if not all."""
    variables: tuple[str, ...] = ()
    """Names of environment variables that a command gets. Options are stored, so values are not given."""
    token_variable: str | None = None
    """The name of the environment variable that holds a URL's bearer token."""

    instructions: str = 'Use the tools, then reply with only the answer, or with "I don\'t know".'

    _connection: McpTools | None = None

    async def open_resources(self) -> None:
        if (self.server is None) != (self.questions is None):
            raise OutriderError("mcp needs both -o server=COMMAND_OR_URL and -o questions=FILE, or neither")
        self._read_tasks("questions", self._task)
        # Even if each episode has its own, one session now shows a wrong command before any is played.
        connection = await self._connect()
        names = [tool.name for tool in connection.tools()]
        unknown = [name for name in self.tools if name not in names]
        if unknown or self.session == "episode":
            await connection.close()
        if unknown:
            raise OutriderError(f"the MCP server has no tool {unknown[0]!r}: choose from {', '.join(names)}")
        self._connection = connection

    async def close_resources(self) -> None:
        if self._connection:
            await self._connection.close()

    async def setup(self) -> None:
        if self.session == "episode":
            self._connection = await self._connect()

    async def teardown(self) -> None:
        if self.session == "episode" and self._connection:
            await self._connection.close()

    def tasks(self, split: str) -> Iterable[Task]:
        return self._tasks[split] if self._files else sample_tasks(split)

    def list_tools(self) -> Sequence[Tool]:
        assert self._connection is not None
        return [tool for tool in self._connection.tools() if not self.tools or tool.name in self.tools]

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

    def _task(self, entry: TaskRow) -> Task:
        question = parse_row(entry.row, entry.place, loose_quotes=True)
        if question.kind == "passage" or not (question.answer or question.kind == "absent"):
            raise OutriderError(f"{entry.place}: it has no 'answer': give one, or the kind 'absent'")
        if question.kind == "judged" and not self.judge:
            raise OutriderError(
                f"{entry.place}: its answer is prose: add --judge, or give it the kind 'text'"
            )
        return Task(
            id=entry.id, prompt=question.question, hidden={"question": question}, topic=question.topic
        )

    async def _connect(self) -> McpTools:
        server = _SAMPLE_SERVER if self.server is None else self.server
        return await connect_with_secrets(server, self.variables, self.token_variable)
