"""An answer and its quotes as Markdown, in which no document can hide a link, or make an image or a tag."""

import re

from outrider.core.answer import Answer, Citation

# Only what could be markup is escaped, since some clients show the text as it is.
_INLINE = re.compile(r"[\\`*\[<|~]|(?<![^\W_])_|_(?![^\W_])|&(?=#?\w+;)")
_LISTED = re.compile(r"(\[[\w:]+\] )(.*\S)")
_OPENS_A_BLOCK = re.compile(r"^(?:\d+(?=[.)](?:\s|$))|(?=[#>+=:-]))")


def as_markdown(answer: Answer) -> str:
    """Ids stay in square brackets, where a follow-up finds them."""
    if answer.is_list:
        return "\n\n".join(map(_listed, filter(str.strip, answer.answer.splitlines())))
    return "\n\n".join([_no_formula("  \n".join(_lines(answer.answer))), *map(_source, answer.citations)])


def _listed(line: str) -> str:
    """A document's line opens with its passage's id, and ends with the words that were found there."""
    id, rest = found.groups() if (found := _LISTED.match(line)) else ("", line)
    return id + _no_formula(_lines(rest)[0])


def _source(citation: Citation) -> str:
    place = ", ".join(filter(None, [citation.section, f"page {citation.page}" if citation.page else ""]))
    name = f"[{citation.id}] **{_inline(citation.document)}**" + f", {_inline(place)}" * bool(place)
    return _no_formula(f"{name}\n> " + "  \n> ".join(_lines(citation.quote)))


def _lines(text: str) -> list[str]:
    return [_OPENS_A_BLOCK.sub(r"\g<0>\\", _inline(line)) for line in text.splitlines() if line.strip()]


def _inline(text: str) -> str:
    return _INLINE.sub(r"\\\g<0>", " ".join(text.split()))


def _no_formula(block: str) -> str:
    """Chat clients show what lies between two dollar signs as a formula, even across lines."""
    return block.replace("$", r"\$") if block.count("$") > 1 else block
