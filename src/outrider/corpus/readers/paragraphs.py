"""Telling a paragraph's kind where the file doesn't: code from prose, and a heading from a clause."""

import re
from collections.abc import Iterable
from dataclasses import replace
from itertools import groupby, pairwise

from outrider.corpus.readers.content import Block

_TYPEWRITER = re.compile(r"(?i)courier|consol|mono(?!type)|menlo|monaco|cmtt|\bcode\b|sourcecode|firacode")
_CODE_STYLE = re.compile(r"(?i)\bcode\b|preformatted|verbatim")
_COMMENT = re.compile(r"(?m)^[ \t]*(?:#(?![#\d])|//|-- |; )[ \t]*[^\W\d]")
_SETTING = re.compile(r"(?m)^[ \t]*(?:export |set )?[A-Za-z_][\w.-]*+[ \t]*=[ \t]*[^\s=]")
_STATEMENT = re.compile(r"(?m)^[ \t]*(?:[a-z_][\w.-]*+:(?: \S|\s*$)|[\w.-]++ \S++[ \t\r]*$|\$ \w)|[{};]\s*$")
_PARAGRAPH_END = re.compile(r"(\n[ \t\r]*\n)")
_PLAIN_WORD = re.compile(r"""[("“]?[\w'’-]+[.,;:)"”]*""")
_MOSTLY = 0.8
_SHORTEST_TYPESCRIPT = 500

LONGEST_HEADING = 150
LABEL = re.compile(
    r"(?i:§ ?|article |section |part |chapter )?(?:\d{1,3}(?:\.\d{1,3})*\.?|\(\w{1,4}\)|[A-Za-z][.)])"
)
"""A clause's or item's number, with no words of its own."""
_NUMBER = re.compile(r"(\d{1,3}(?:\.\d{1,2})*)\.?\s")


def settle_headings(found: Iterable[Block]) -> list[Block]:
    """Reconcile the headings that a file marks with the numbers that its clauses carry.

    Authors use heading styles for looks, so the same document differs between formats. Its numbers don't.
    """
    blocks = [replace(block, is_paragraph=True) for block in settle_code(found)]
    blocks = [_as_text(block) if len(block.text) > LONGEST_HEADING else block for block in blocks]
    numbers = [m[1].split(".") if not b.is_code and (m := _NUMBER.match(b.text)) else None for b in blocks]
    plain_depths = {len(n) for b, n in zip(blocks, numbers, strict=True) if n and not b.heading_level}
    last: list[str] | None = None
    unnumbered: list[int] = []
    for at, (block, number) in enumerate(zip(blocks, numbers, strict=True)):
        if not number:
            unnumbered += [at] if block.heading_level else []
            continue
        if len(number) > 1 and len(number) in plain_depths:
            # As a heading, 2.1 would hold a plain 2.2.
            blocks[at] = _as_text(block)
            if last and last[0] == number[0] and list(map(int, last)) < list(map(int, number)):
                # A heading between 7.3 and 7.4 must not end clause 7.
                for between in unnumbered:
                    blocks[between] = _as_text(blocks[between])
        last, unnumbered = number, []
    return blocks


def settle_code(found: Iterable[Block]) -> list[Block]:
    """Join the paragraphs that are the lines of one listing."""
    blocks = [block for block in found if block.text.strip()]
    code = "\n".join(block.text for block in blocks if block.is_code)
    if is_typescript(code, sum(len(block.text) for block in blocks)):
        return [replace(block, is_code=False) for block in blocks]
    for at, (block, following) in enumerate(pairwise(blocks)):
        if _COMMENT.match(block.text) and _SETTING.match(following.text) and not block.heading_level:
            blocks[at : at + 2] = replace(block, is_code=True), replace(following, is_code=True)
    settled: list[Block] = []
    for (is_code, page), run in groupby(blocks, lambda b: (b.is_code and not b.heading_level, b.page)):
        if is_code:
            settled.append(Block("\n".join(block.text.rstrip() for block in run), page=page, is_code=True))
        else:
            settled += (replace(b, is_code=not b.heading_level and is_listing(b.text)) for b in run)
    return settled


def is_typewriter(font: str) -> bool:
    return bool(_TYPEWRITER.search(font))


def is_code_style(name: str) -> bool:
    return bool(_CODE_STYLE.search(name))


def plain_blocks(text: str) -> list[Block]:
    """Set apart the paragraphs of plain text that are settings or commands."""
    if not _COMMENT.search(text) and not _SETTING.search(text):
        return [Block(text)]
    paragraphs = _PARAGRAPH_END.split(text)[::2]
    return [Block("\n\n".join(run), is_code=is_code) for is_code, run in groupby(paragraphs, is_listing)]


def is_listing(text: str) -> bool:
    if "\n" not in text.strip():
        return False
    settings = len(_SETTING.findall(text))
    if _COMMENT.search(text):
        return bool(settings or _STATEMENT.search(text))
    return settings > max(1, text.count("\n") / 2)


def is_typescript(code: str, document_length: int) -> bool:
    """Say whether this is prose, which a document sets throughout in Courier."""
    words = code.split()
    return (
        len(code) > max(_SHORTEST_TYPESCRIPT, document_length / 2)
        and sum(bool(_PLAIN_WORD.fullmatch(word)) for word in words) > _MOSTLY * len(words)
        and len(_COMMENT.findall(code)) <= code.count("\n") / 20
    )


def _as_text(block: Block) -> Block:
    return replace(block, heading_level=None)
