"""What an agent tells a user who asks it something."""

from collections.abc import Iterator
from textwrap import fill

from pydantic import BaseModel, Field

from outrider.core.display import Block, Shown, Table
from outrider.core.errors import OutriderError
from outrider.core.messages import ToolCall

_WIDTH = 100


class QuestionError(OutriderError):
    """The question can't be asked as it is. Nothing is wrong with the agent."""


class Citation(BaseModel):
    """A passage as the index has it. The model only names it."""

    id: str
    document: str
    section: str
    page: int | None = None
    quote: str

    @property
    def place(self) -> str:
        """The id in square brackets, and then the file, the section and the page."""
        page = "" if self.page is None else f"page {self.page}"
        return f"[{self.id}] {', '.join(filter(None, [self.document, self.section, page]))}"


class Answer(BaseModel, Shown):
    """From documents, `answer` is a few words, or the sentences of the first citation that answer."""

    question: str
    answer: str
    citations: list[Citation]
    abstained: bool
    understood: str = ""
    """The question as it was answered. A follow-up has what it left out filled in."""
    within: str | None = None
    """The id that the search was held to, whether it was given or carried over from an earlier answer."""
    calls: list[ToolCall] = []
    """The agent's tool calls. One that was refused has the reason as its `error`."""
    is_list: bool = False
    """Whether it lists documents. `answer` is then a count and a line for each, and each has a citation."""
    has_documents: bool = Field(default=True, exclude=True, repr=False)
    prompt_tokens: int = Field(default=0, exclude=True)
    completion_tokens: int = Field(default=0, exclude=True)

    @property
    def text(self) -> str:
        """The answer and its citations as one message, which a later question's `history` can hold."""
        quotes = [] if self.is_list else [f"{each.place}\n> {each.quote}" for each in self.citations]
        return "\n\n".join([self.answer, *quotes])

    def blocks(self) -> Iterator[Block]:
        if self.understood not in ("", self.question):
            yield fill(f"({self.understood})", _WIDTH)
        if self.is_list or not self.has_documents:
            yield self.answer
            if rows := [(as_code(call), f"failed: {call.error}" * bool(call.error)) for call in self.calls]:
                yield Table(("Call", "Error"), rows, lambda call, error: f"  {call} {error}".rstrip())
            return
        yield fill(self.answer, _WIDTH)
        if self.citations:
            yield Table(("Passage", "Quote"), [(each.place, each.quote) for each in self.citations], _quoted)
        elif not self.abstained:
            yield "(It cites no passage of the index, so nothing supports this answer.)"


class DocumentAnswer(Answer):
    """One document's answer to a question that was asked of every document."""

    document: str


class DocumentAnswers(list[DocumentAnswer], Shown):
    """Every document's answer to one question, in the index's order."""

    def blocks(self) -> Iterator[Block]:
        rows = [
            (each.document, " ".join(each.answer.split()), " ".join(f"[{c.id}]" for c in each.citations))
            for each in self
        ]
        yield Table(("Document", "Answer", "Cites"), rows, lambda *cells: "{}: {} {}".format(*cells).rstrip())


def as_code(call: ToolCall) -> str:
    return f"{call.name}({', '.join(f'{name}={value!r}' for name, value in call.arguments.items())})"


def _quoted(place: str, quote: str) -> str:
    return f"  {place}\n{fill(quote, _WIDTH, initial_indent='  > ', subsequent_indent='  > ')}"
