"""What an agent tells a user who asks it something."""

from pydantic import BaseModel, Field

from outrider.core.errors import OutriderError
from outrider.core.messages import ToolCall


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


class Answer(BaseModel):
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
    prompt_tokens: int = Field(default=0, exclude=True)
    completion_tokens: int = Field(default=0, exclude=True)

    @property
    def text(self) -> str:
        """The answer and its citations as one message, which a later question's `history` can hold."""
        quotes = [] if self.is_list else [f"{each.place}\n> {each.quote}" for each in self.citations]
        return "\n\n".join([self.answer, *quotes])


class DocumentAnswer(Answer):
    """One document's answer to a question that was asked of every document."""

    document: str
