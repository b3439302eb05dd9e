"""A question's wording: the names that say which document, the words for what is sought, and variations."""

import re
from collections.abc import Iterator, Sequence
from random import Random
from textwrap import shorten

FUNCTION_WORDS = frozenset(
    """a about according after all am an and any are as at be been before between both but by can could did
    do does during each find for from give had has have how i if in into is it its list many may me much must
    name no not of on or our over shall should show so tell than that the their them there these they this
    those to under us v vs was we were what when where whether which who whom whose why will with within would
    you
    """.split()  # noqa: SIM905
)
_ASKING_WORDS = frozenset(
    """address addresses anyone anything apparently appears asking bear bit carry check cite cites clause
    comes compare concerning concerns contrast cover covering covers deal dealing deals describe describes
    differ discuss discusses documents get go going handle handles identify itself know language length lets
    letting like lines locate long look looking mean mention mentions names need needs okay one out paragraph
    part passage please point possible provision pull question quote read reading refer refers regarding
    remind reviewing said say saying says search section see set sets somebody someone something specify
    state suppose supposed talk text think through told treat up want wants whereabouts wording written
    """.split()  # noqa: SIM905
)
"""Words that frame a request, and say nothing of what is sought."""
_QUOTED = re.compile(r'["“]([^"“”]+)["”]')
_WORD = re.compile(r"\w+(?:[.'’/&-]\w+)*")
_QUERY_CHARS = 130
_LONGEST_LINK = 2
"""Names stay one phrase across this many function words, as in "Bank of the West"."""

_SHORT_NAME = 2


def name_phrases(question: str) -> list[str]:
    """Return the runs of capitalised words and numbers as written, which is easiest to imitate."""
    spans: list[list[int]] = []
    link = _LONGEST_LINK + 1
    for word, is_name in _words(question):
        if not is_name:
            link += 1 if word[0] in FUNCTION_WORDS else _LONGEST_LINK + 1
            continue
        if link > _LONGEST_LINK:
            spans.append([word.start(), 0])
        spans[-1][1], link = word.end(), 0
    return [question[start:end] for start, end in spans]


def ordinary_words(question: str) -> list[str]:
    """Return the content words that are not names, in order, each once."""
    words = (word[0].lower() for word, is_name in _words(question) if not is_name)
    return list(dict.fromkeys(word for word in words if not _is_function_word(word)))


def naming_query(question: str) -> str:
    """Return a search for the document that a freely worded question names, perhaps by a title in quotes."""
    return as_query(*_names(question) or sought_words(question) or [question])


def sought_words(question: str) -> list[str]:
    """Return the words of a freely worded question that say what to find in the document."""
    words = ordinary_words(_QUOTED.sub("Title", _plain_openings(question)))
    return [word for word in words if re.split("['’]", word)[0] not in _ASKING_WORDS]


def without_names(question: str) -> list[str]:
    """Return the stretches of a question between its names."""
    names = _names(question)
    return re.split("|".join(map(re.escape, names)), _plain_openings(question)) if names else [question]


def as_query(*phrases: str) -> str:
    """Join phrases into a query that needs no escapes and fits in a short reply."""
    return shorten(re.sub(r'["\\]', "", " ".join(phrases)), _QUERY_CHARS, placeholder="")


def vary(question: str, names: Sequence[str], dice: Random, share: float = 0.4) -> str:
    """Change some of the case, the order and the length of the names, in that share of the calls."""
    if dice.random() >= share:
        return question
    if names and dice.random() < 0.4:
        name = max(names, key=len)
        question = question.replace(name, _shortened(name), 1)
    if dice.random() < 0.4:
        # "In the lease, who pays?" becomes "who pays in the lease?"
        question = re.sub(
            r"^([^,?]+), ([^,?]+)\?$", lambda m: f"{m[2]} {m[1][0].lower()}{m[1][1:]}?", question
        )
    if dice.random() < 0.5:
        question = question.rstrip("?.")
    return question.lower() if dice.random() < 0.7 else question


def _names(question: str) -> list[str]:
    return _QUOTED.findall(question) + name_phrases(_QUOTED.sub("quoted", _plain_openings(question)))


def _plain_openings(question: str) -> str:
    """Lower the capital of a word such as "Locate" that opens a sentence, lest it pass for a name."""
    opening = r"(?:^|(?<=[.?:] ))[A-Z][a-z]*\b"
    plain = _ASKING_WORDS | FUNCTION_WORDS
    question = re.sub(r"(?<=\.)['’]s\b", "", question)  # The end of "Inc.'s" is no word.
    return re.sub(opening, lambda word: word[0].lower() if word[0].lower() in plain else word[0], question)


def _is_function_word(word: str) -> bool:
    return re.split("['’]", word.lower())[0] in FUNCTION_WORDS


def _words(question: str) -> Iterator[tuple[re.Match[str], bool]]:
    for match in _WORD.finditer(question):
        word = match[0]
        # A capital says nothing in "I", or in "What's" at the start of a sentence.
        opens = question[max(0, match.start() - 3) : match.start()].strip()[-1:] in ("", "?", ".", ":")
        is_plain = word == "I" or (opens and _is_function_word(word))
        yield match, not is_plain and (word != word.lower() or bool(re.search(r"[\d./]", word)))


def _shortened(name: str) -> str:
    """Keep the first words of each part, as people do in "Acme Tools and Birch Bay" for two firms."""
    parts = re.split(r"( [a-z]+ )", name)
    return "".join(
        " ".join(part.split(" ")[:_SHORT_NAME]) if at % 2 == 0 else part for at, part in enumerate(parts)
    )
