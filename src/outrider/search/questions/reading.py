"""Documents as the local writer reads them: sentences, headings, and the corpus's own nouns and verbs."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from outrider.corpus import Document, Index, Passage
from outrider.envs.search.wording import FUNCTION_WORDS

SMALL_WORDS = FUNCTION_WORDS | frozenset(
    """above against also among another being below either ever every following foregoing further having her
    hereby herein hereof hereto hereunder his however including less more most neither nor one only other
    otherwise out own per pursuant said same several some such then thereafter thereof thereto through two
    unless until up upon very via whatsoever while without your""".split()  # noqa: SIM905
)
_SENTENCE_END = re.compile(r"(?<=[a-z)\"”]{2}[.;])(?<!Inc\.)(?<!Ltd\.)(?<!Corp\.) (?=[A-Z(\d])")
_NUMBERING = re.compile(
    r"^(?:(?:article|section|clause|part|chapter) [\divxlc]+\b|[ivx]+\.|\(?\w[.)]|[\W\d])+"
)
_HEADING = re.compile(r"[a-z][a-z-]{2,}(?: [a-z][a-z-]+){0,4}")
_NO_TOPIC = re.compile(
    r"\b(?:exhibit|schedule|annex|appendix|article|section|general|miscellaneous|witnesseth|recitals?|whereas"
    r"|definitions?|defined|background|introduction|contents|inc|llc|ltd)\b"
)
_NOUN = re.compile(r" (?:the|an?|any|its) ([a-z]{3,})(?: (?:of|shall|is|was|will|are|were)\b|\.)")
_VERB = re.compile(r" (?:shall|may|must|will|can|should) (?:not )?([a-z]{3,}) (?:the|an?|any|all|its|this)\b")
_QUOTE_CHARS = 300


@dataclass(frozen=True)
class Text:
    document: Document
    passages: list[Passage]
    sentences: list[tuple[Passage, str]]
    whole: str


@dataclass(frozen=True)
class Point:
    """Something that a document says and a question can ask. `slots` fill the wordings of its `form`."""

    document: Document
    form: str
    slots: dict[str, str]
    evidence: tuple[str, ...]
    topic: str
    kind: str = "passage"
    answer: str = ""


@dataclass
class Lexicon:
    """Parts of speech, guessed from the words around each use, since no tagger is at hand."""

    nouns: set[str] = field(default_factory=set)
    verbs: set[str] = field(default_factory=set)
    lower_case: Counter[str] = field(default_factory=Counter)

    @classmethod
    def of(cls, texts: Iterable[Text]) -> "Lexicon":
        nouns: Counter[str] = Counter()
        lexicon = cls()
        for text in texts:
            nouns.update(set(_NOUN.findall(text.whole)))
            lexicon.verbs.update(_VERB.findall(text.whole))
            lexicon.lower_case.update(set(re.findall(r" ([a-z]+) ", text.whole)))
        # In a large corpus every word is a noun by accident somewhere.
        lexicon.nouns = {w for w, n in nouns.items() if n > lexicon.lower_case[w] / 25} - SMALL_WORDS
        lexicon.verbs = {verb for verb in lexicon.verbs - SMALL_WORDS if not verb.endswith("ly")}
        return lexicon

    def is_noun_phrase(self, words: Sequence[str]) -> bool:
        return bool(words) and words[-1] in self.nouns and SMALL_WORDS.isdisjoint(words)


def read_text(index: Index, document: Document) -> Text:
    passages = index.passages(document.id)
    sentences = [(p, sentence) for p in passages for sentence in sentences_of(p.text)]
    return Text(document, passages, sentences, " ".join(passage.text for passage in passages))


def sentences_of(text: str) -> list[str]:
    return _SENTENCE_END.split(text)


def heading_of(passage: Passage) -> str:
    """Return the heading just above a passage as a topic in lower case, or nothing if it names none."""
    heading = _NUMBERING.sub("", passage.section.rpartition(" > ")[2].lower()).strip(" .:")
    heading = re.sub(r" ?[;/&] ?", " and ", heading)
    words = heading.split()
    is_topic = _HEADING.fullmatch(heading) and not _NO_TOPIC.search(heading)
    return heading if is_topic and SMALL_WORDS.isdisjoint([words[0], words[-1]]) else ""


def excerpt(text: str, start: int = 0, end: int = 0) -> str:
    """Quote whole words of a text, around a span of it."""
    if len(text) <= _QUOTE_CHARS:
        return text
    left = text.rfind(" ", 0, max(0, start - _QUOTE_CHARS // 2)) + 1
    right = text.find(" ", max(end, left + _QUOTE_CHARS))
    return text[left:] if right < 0 else text[left:right]
