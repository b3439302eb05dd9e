"""Divide a question into the names that say which document, and the words that say what is sought."""

import re

_FUNCTION_WORDS = frozenset(
    """a about according after all am an and any are as at be been before between both but by can could did do
    does during each find for from give had has have how i if in into is it its list many may me much must name
    no not of on or our over shall should show so tell than that the their them there these they this those to
    under us was we were what when where whether which who whom whose why will with within would you
    """.split()  # noqa: SIM905
)
_WORD = re.compile(r"\w+(?:[.'’/&-]\w+)*")
_LONGEST_QUERY = 16
_LONGEST_LINK = 2
"""Names stay one phrase across this many function words, as in "Bank of the West"."""


def name_phrases(question: str) -> list[str]:
    """Return the runs of capitalised words and numbers, word for word: copying is what a model does best."""
    phrases: list[list[str]] = []
    link: list[str] | None = None
    for word, is_name in _words(question):
        if is_name and link is not None:
            phrases[-1] += [*link, word]
        elif is_name:
            phrases.append([word])
        links_on = link is not None and len(link) < _LONGEST_LINK and word in _FUNCTION_WORDS
        link = [] if is_name else [*(link or []), word] if links_on else None
    return [" ".join(phrase) for phrase in phrases]


def ordinary_words(question: str) -> list[str]:
    """Return the content words that are not names, in order, each once."""
    words = (word.lower() for word, is_name in _words(question) if not is_name)
    return list(dict.fromkeys(word for word in words if word not in _FUNCTION_WORDS))


def as_query(*phrases: str) -> str:
    """Join phrases, cut so that the call fits in a short reply."""
    return " ".join(" ".join(phrases).split()[:_LONGEST_QUERY])


def _words(question: str) -> list[tuple[str, bool]]:
    words = []
    for match in _WORD.finditer(question):
        word = match[0]
        # Capitals say nothing about "I", or about "What" at the start of a sentence.
        opens = question[max(0, match.start() - 3) : match.start()].strip()[-1:] in ("", "?", ".", ":")
        is_plain = word == "I" or (
            opens and word.istitle() and re.split("['’]", word.lower())[0] in _FUNCTION_WORDS
        )
        words.append((word, not is_plain and (word != word.lower() or any(map(str.isdigit, word)))))
    return words
