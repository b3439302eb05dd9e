"""Plain text, and JSON Lines in the BEIR layout. Headings and clauses are found later, as in every format."""

import re

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from outrider.core.errors import explain
from outrider.corpus.readers.content import Block, Content, UnreadableError, decode
from outrider.corpus.readers.paragraphs import plain_blocks

_TITLE_WITHIN = 1000
_TITLE_LINE = re.compile(r"[^\W\d_][^\d.:;]{3,99}")
_UNDERLINED = re.compile(r"(?m)^(.{1,150})\n[ \t]*+(-{4,}+|={4,}+)[ \t\r]*$")


def read_text(data: bytes) -> Content:
    text = _UNDERLINED.sub(_without_underline, decode(data))
    return Content(plain_blocks(text), guess_title(text))


def _without_underline(found: re.Match[str]) -> str:
    """A rule as long as the line above marks a heading, and is no part of its name."""
    return f"{found[1]}\n" if abs(len(found[1].strip()) - len(found[2])) <= 2 else found[0]


def guess_title(text: str) -> str:
    """Take the first line that is a few words, with no figures and no sentence."""
    lines = [" ".join(line.split()) for line in text[:_TITLE_WITHIN].splitlines()[:-1]]
    titles = [line for line in lines if _TITLE_LINE.fullmatch(line) and line[0].isupper()]
    # Capitals mark the title among a cover page's other lines.
    return next((line for line in titles if line.isupper()), titles[0] if titles else "")


class JsonDocument(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True, str_strip_whitespace=True)

    id: str = Field(validation_alias=AliasChoices("_id", "id"), min_length=1)
    title: str | None = None
    text: str

    def content(self) -> Content:
        heading = [Block(self.title, heading_level=1)] if self.title else []
        return Content([*heading, *plain_blocks(self.text)], self.title or "")


def read_row(line: bytes) -> JsonDocument | None:
    """Return None for a blank line."""
    text = decode(line).strip()
    try:
        return JsonDocument.model_validate_json(text) if text else None
    except ValidationError as error:
        # The parser sees one line, so its line number would contradict the row's.
        raise UnreadableError(explain(error).replace("line 1 column", "column")) from None
