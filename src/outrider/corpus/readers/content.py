"""What every reader yields, whatever the file's format."""

from dataclasses import dataclass


class UnreadableError(Exception):
    """A file or row can't be indexed. The message is the reason, for the list of what was skipped."""


@dataclass(frozen=True)
class Block:
    """A heading, or running text in which a blank line starts a paragraph."""

    text: str
    heading_level: int | None = None
    page: int | None = None


@dataclass(frozen=True)
class Content:
    blocks: list[Block]
    title: str = ""

    def __post_init__(self) -> None:
        if not any(block.text.strip() for block in self.blocks):
            raise UnreadableError("it has no text")
