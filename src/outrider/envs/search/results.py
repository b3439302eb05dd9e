"""What the tools show: the hits worth their tokens, each on a line that no document can forge."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from math import log
from pathlib import PurePath

from outrider import ToolError
from outrider.corpus import Hit, Index, Passage
from outrider.envs.search.answers import CITATION
from outrider.envs.search.wording import ordinary_words

NO_HITS = "No results."
_NAME_CHARS = 30
_RULE = re.compile(r"([-_=*])\1{3,}")
_LISTED_PARTS = 20

_RIVAL_DOCUMENT = 0.9
_RIVAL_PASSAGE = 0.75
_OPENING_CHARS = 1500
_PAIR_WORTH = 0.04
_LENGTH_WORTH = 0.015


@dataclass
class Trail:
    """What one episode's tools have done. `shown` and `read` hold passage ids."""

    shown: set[str] = field(default_factory=set)
    read: set[str] = field(default_factory=set)
    searches: int = 0
    reads: int = 0
    followed_ids: int = 0
    guessed_ids: int = 0
    """Those that exist, in a document that no result had shown."""
    unknown_ids: int = 0


def document_of(id: str) -> str:
    return id.partition(":")[0]


def is_under(id: str, scope: str | None) -> bool:
    """Say whether an id is the scope or a part of it. No scope is the whole index."""
    return scope is None or f"{id}:".startswith(f"{scope}:")


def missing_name(name: str) -> str:
    return f'No document matches "{" ".join(name.split())}".'


def unknown_id(id: str) -> ToolError:
    return ToolError(f"unknown id {id[:40]!r}: use one that a search has shown")


def show_hits(hits: Sequence[Hit], *, with_names: bool) -> str:
    """List hits. A document's name costs many tokens, so only its first hit has it."""
    lines = []
    named = set()
    for hit in hits:
        name = ""
        if with_names and document_of(hit.id) not in named:
            named.add(document_of(hit.id))
            name = f"({PurePath(hit.document).stem[:_NAME_CHARS]}) "
        lines.append(show_line(hit.id, name + _RULE.sub(r"\1\1", hit.snippet)))
    return "\n".join(lines) or NO_HITS


def show_passage(passage: Passage, name: str) -> str:
    """Show a whole passage, with its document's name and its headings."""
    return show_line(passage.id, f"({', '.join(filter(None, [name, passage.section]))}) {passage.text}")


def show_section(id: str, passages: Sequence[Passage], limit: int) -> tuple[str, list[str]]:
    """Show whole passages up to `limit` characters, then name the parts left. Also return the ids shown."""
    lines: list[str] = []
    room = limit
    for passage in passages:
        room -= len(line := show_line(passage.id, passage.text))
        if lines and room < 0:
            break
        lines.append(line)
    shown, rest = passages[: len(lines)], passages[len(lines) :]
    depth = id.count(":") + 2
    if parts := list(dict.fromkeys(":".join(passage.id.split(":")[:depth]) for passage in rest)):
        if len(parts) > _LISTED_PARTS:
            parts[_LISTED_PARTS - 1 : -1] = ["..."]
        lines.append(f"More in: {' '.join(parts)}")
    return "\n".join(lines), [passage.id for passage in shown]


def parse_lines(result: str) -> dict[str, str]:
    """Read a tool's result back, as the text shown for each id, in order."""
    return dict(re.findall(r"^\[(\S+)\] (.*)", result, re.MULTILINE))


def show_line(id: str, text: str) -> str:
    """A mark stands for each line break, or a setting would read as part of the comment above it."""
    return f"[{id}] " + without_citations(" ⏎ ".join(filter(str.strip, text.split("\n"))))


def without_citations(text: str) -> str:
    """Put a document's words on one line, where none can pass for an id."""
    return CITATION.sub(lambda forged: f"({forged[0][1:-1]})", " ".join(text.split()))


def seeks_document(query: str) -> bool:
    """Names alone ask which document, not which passage."""
    return not ordinary_words(query)


def trimmed(index: Index, hits: Sequence[Hit], query: str, within: str | None) -> list[Hit]:
    """Leave out the keyword hits that are far behind the best: they cost tokens, and are seldom wanted."""
    if within:
        return [hit for hit in hits if hit.score >= _RIVAL_PASSAGE * hits[0].score]
    if not seeks_document(query):
        return list(hits)
    best: dict[str, Hit] = {}
    for hit in hits:
        best.setdefault(document_of(hit.id), hit)
    rivals = [hit for hit in best.values() if hit.score >= _RIVAL_DOCUMENT * hits[0].score]
    return sorted(rivals, key=lambda hit: -_fit(index, hit, query)) if len(rivals) > 1 else rivals


def _fit(index: Index, hit: Hit, query: str) -> float:
    """Versions of a document share their words, so the order of words in their openings tells them apart.

    A name that fits both a document and its short annex usually means the document.
    """
    passages = index.passages(document_of(hit.id))
    opening = " ".join(passage.text for passage in passages[:10])[:_OPENING_CHARS]
    pairs = set(pairwise(index.terms(query))) & set(pairwise(index.terms(opening)))
    return hit.score * (1 + _PAIR_WORTH * len(pairs) + _LENGTH_WORTH * log(len(passages)))
