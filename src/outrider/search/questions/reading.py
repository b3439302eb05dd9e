"""Documents as the rule writer reads them: sentences, headings, nouns and verbs, and what each is called."""

import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from random import Random
from string import capwords
from textwrap import shorten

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

OPENING_CHARS = 2500
_WORD = r"\b[A-Z][\w&'’.-]*"
_LEGAL_FORM = (
    r"(?i:inc|incorporated|corp|corporation|company|co|llc|l\.l\.c|llp|lp|l\.p|ltd|limited|plc|gmbh|ag|s\.a"
    r"|n\.v|b\.v)\b\.?"
)
_NAME = rf"{_WORD}(?: (?:& |of )?{_WORD}){{0,5}}"
_PARTY = re.compile(
    rf"(?:\b(?i:between|among):?|[,;)] (?:and|AND):?) (?:\(\w\) )?(?:the )?"
    rf"({_NAME}(?:,? {_LEGAL_FORM}){{0,2}})"
    rf"|({_NAME},? {_LEGAL_FORM})(?=,? \(|, an? )"
)
_WITH_TWO = (
    "the {title} between {a} and {b}",
    "the {title} between {a} and {b}",
    "the {title} of {a} and {b}",
    "the {title} by {a} and {b}",
    "{a}'s {title} with {b}",
    "the {a} and {b} {title}",
    "the {noun} between {a} and {b}",
)
_WITH_ONE = (
    "the {title} of {a}",
    "the {title} with {a}",
    "the {title} for {a}",
    "{a}'s {title}",
    "the {a} {title}",
)


@dataclass(frozen=True)
class DocumentText:
    document: Document
    passages: list[Passage]
    sentences: list[tuple[Passage, str]]
    whole: str


@dataclass(frozen=True)
class Askable:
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
    def of(cls, texts: Iterable[DocumentText]) -> "Lexicon":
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


class Subject:
    """The ways to name one document. `noun` is what it calls itself, as in "this Lease"."""

    def __init__(self, text: DocumentText, lexicon: Lexicon, *, shares_title: bool = False) -> None:
        opening = text.whole[:OPENING_CHARS]
        self.noun = _own_noun(text, opening)
        self._title = _title(self.noun, opening, text.document.title) if self.noun else ""
        self._parties = _parties(opening, self.noun, lexicon) if self._title else []
        self.has_parties = bool(self._parties)
        for party in self._parties:
            # A letterhead runs into the title.
            self._title = re.sub(rf"(?i)^.*\b{re.escape(party.split()[-1].strip('.'))},? ", "", self._title)
        # "The Lease" is no name, however well a search for it happens to go.
        self._needs_parties = shares_title or (
            self._title and re.search(r"(?i)\b(?:between|among)\b", opening)
        )
        self._own_title = " ".join(re.sub(r'["“”_]', " ", text.document.title).split()).rstrip(".")

    def phrase(self, random: Random) -> str:
        """Return one way, which may fit other documents too."""
        if not self._parties:
            if self._needs_parties:
                return ""
            words = shorten(self._own_title, 90, placeholder="", break_on_hyphens=False).split()
            while words and words[-1].lower() in SMALL_WORDS:
                words.pop()
            title = " ".join(words)
            # A file's name that is mostly codes is not what anyone calls it.
            if not title or len(re.findall(r"\d", title)) > 6:
                return ""
            is_name = all(word[0].isupper() or len(word) < 4 for word in words)
            return title if is_name and 1 < len(words) < 8 else f'"{title}"'
        parties = random.sample(self._parties, len(self._parties))
        if random.random() < 0.25:
            parties = [re.sub(rf"(?:,? {_LEGAL_FORM})+$", "", party) for party in parties]
        forms = _WITH_TWO if len(parties) > 1 and random.random() < 0.75 else _WITH_ONE
        return random.choice(forms).format(title=self._title, noun=self.noun, a=parties[0], b=parties[-1])


def read_text(index: Index, document: Document) -> DocumentText:
    passages = index.passages(document.id)
    sentences = [(p, sentence) for p in passages for sentence in sentences_of(p.text)]
    return DocumentText(document, passages, sentences, " ".join(passage.text for passage in passages))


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


def _own_noun(text: DocumentText, opening: str) -> str:
    """Take the commonest word after "this" that also names the document: "this Court" does not."""
    used = re.findall(
        r"\b[Tt]his (?:[A-Z]\w+ ){0,4}?([A-Z][a-z]{2,}\b(?! [A-Z])|[a-z]{3,}(?= is ))", text.whole
    )
    for noun, _ in Counter(noun.lower() for noun in used).most_common(3):
        names = f"{text.document.title} {text.document.name}".lower()
        if noun in names or re.search(rf'["“]{noun.title()}\b|\b{noun.upper()}\b', opening):
            return str(noun)
    return ""


def _title(noun: str, opening: str, file_title: str) -> str:
    """Find the capitalised words that end in the noun, preferring those that the file's name repeats."""
    pattern = rf"(?:\b[A-Z][A-Za-z-]+,? (?:and |& )?){{0,5}}?(?:{noun.title()}|{noun.upper()})\b"
    titles = []
    for found in re.findall(pattern, opening):
        words = re.split(rf"\b(?:this|the|exhibit|copy|version|form of|{noun}) ", found.lower())[-1].split()
        titles += [" ".join(words[at:]) for at in range(len(words)) if words[at] not in {*SMALL_WORDS, "&"}]
    counts, named = Counter(titles), file_title.lower()
    best = max(
        titles, key=lambda t: (" " in t and t in named, " " in t and counts[t] > 1, len(t)), default=""
    )
    return capwords(best).replace(" And ", " and ")


def _parties(opening: str, noun: str, lexicon: Lexicon) -> list[str]:
    parties: dict[str, str] = {}
    for match in _PARTY.finditer(opening):
        name = re.split(rf"(?i)\b(?:{noun}|between|among|and|whereas) ", match[1] or match[2])[-1]
        name = re.split(r"(?i) (?:dated|as of|whereas|this|with)\b", name)[0]
        words = re.findall(r"\w+", name.lower())
        # "A Delaware corporation" describes a party, and does not name one.
        if re.search(r"(?i)\ban? $", opening[max(0, match.start() - 4) : match.start()]) or re.search(
            r" co[a-z]{5,}", name
        ):
            continue
        has_form = re.search(rf" {_LEGAL_FORM}$", name)
        is_name = has_form or (len(words) > 1 and not all(lexicon.lower_case[word] for word in words))
        if is_name and words[0] not in SMALL_WORDS and noun not in words:
            parties.setdefault(words[0], name if has_form else name.rstrip("."))
    return list(parties.values())[:2]
