"""Reading a reply by rule: its telling words, its yes or no, and whether it restates a reference."""

import re
import unicodedata

from outrider.corpus.language import LETTER
from outrider.corpus.questions import Question
from outrider.corpus.questions.abstention import abstains
from outrider.corpus.questions.evidence import fold
from outrider.corpus.questions.rows import ASKS_WHETHER, INSTRUCTION
from outrider.corpus.values import FINDERS, parse_yes_no

NOT = "¬"
NEGATION = r"(?:\b(?:not|no|never|cannot|neither|nor|none|nobody|nothing)\b|n't\b)"

_RAISED = re.compile("[⁰¹²³⁴-⁹⁻]+")
# Signs and decimal points are part of a word: "-5" is not "5", nor "C++" "C#".
_WORD = re.compile(r"(?:(?<!\w)-(?=\d)|(?<!\w)\.(?=\w))?\w+(?:(?<=\d)\.\d+)*[+#]*|[%$€£¥<>≤≥¬]")
_NEGATION = re.compile(NEGATION)
_IRREGULAR = re.compile(r"\b(?:can(?:no|')t|won't|shan't)\b")
_MODAL = re.compile(
    r"\b(?:(must|shall|(?:has|have|needs?|required|obliged) to)|may|can|(?:allowed|permitted) to)\b"
)
MUST, MAY = "must", "may"
_FILLER = re.compile(
    "the|an?|is|are|was|were|be|been|its?|they|them|their|s?he|his|her|your?|this|that|of|does|do|did|will|s"
    "|because|please|run|call|use|execute"
)

_SUBJECT = r"(?:it|they|he|she|we|you|there|that)"
# "No" before a noun is no verdict: "No consent is needed" may well mean yes.
_VERDICT = re.compile(
    rf"\W{{0,9}}(?:yes\b|(?:true|no|false)(?= ?(?:[^\w\s-]|- |-$|$)(?! ?\d)"
    rf"| (?:{_SUBJECT}|the|but|unless|except|because|only|not)\b))\W{{0,9}}"
)
_LEAD_IN = re.compile(r"^(?:the answer is|short answer)\W{1,3}")
_FORBIDDEN = re.compile(
    r"(?:never|nope|not (?:allowed|permitted|covered|at all)|no \w+ (?:is |are )?"
    r"(?:allowed|permitted))\W{0,3}"
)
_ECHO = re.compile(rf"{_SUBJECT} (?:is|are|was|were|do|does|did|has|have|can|may|must|will)(?: ?not|n?'t)?")
_PERMISSION = re.compile(
    r"(?P<what>[\w -]{1,60}?)(?: is|'s| are)(?P<not>n't| not)? "
    r"(?:allowed|permitted|(?P<banned>prohibited|forbidden))"
)
_NO_BAN = re.compile(
    r"there(?: is| are|'s) no (?:restriction|ban|prohibition)s?(?: on (?P<what>[\w -]{1,60}))?"
)
_NOTHING_SAID = re.compile(
    r"\b(?:say|specified|stated|mentioned|unknown|unclear|available|found|that|this|it)\W*$"
)
_ASKS_WHAT_IS_SAID = re.compile(
    r"\b(?:mention|say|state|specif|address|discuss|cover|contain|include|there)", re.IGNORECASE
)
_LONGEST_CLAUSE = 500
_RETRACTS = re.compile(r"^or\b|\bor not\W*$|^not(?: really)?\W*$|\b(?:just kidding|the opposite)\b")

_QUOTED_CHARS = 600
"""How much of its passage an answer may quote beyond the reference. More would be pasting, not answering."""
_SENTENCE_END = re.compile(r"(?<=[.!?;]) ")
_OTHER_WAY = re.compile(rf",? or (?={INSTRUCTION})")
_DECISIVE = frozenset([NOT, "or", "but", "if", "only", "except", "unles", "without", "befor", "after"])
"""Roots that an answer may not leave out, even where the question has them."""
_NEVER_ADDED = frozenset([NOT, "or", "and", "but", "except"])
_OPTIONAL = frozenset([MUST, MAY, "and"])


def spelled(text: str) -> str:
    """Fold the text. Unicode's own folding would make 106 of 10⁶."""
    return fold(_RAISED.sub(r"^\g<0>", text))


def plain_words(text: str) -> list[str]:
    """Drop accents, punctuation, and the marks in "1,000" and "L.L.C.". "4MB" is two words."""
    text = re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFD", spelled(text).replace("≠", "<>")))
    text = re.sub(r"(?<=\d),(?=\d{3}\b)|(?<=\b[a-z])\.(?=[a-z]\b)", "", text.replace("&", " and "))
    return _WORD.findall(re.sub(r"(?<=\d)(?=[^\W\d_])|(?<=[^\W\d_])(?=\d)", " ", text))


def root(word: str) -> str:
    return re.sub("(?:ing|ed|es|s|e)$", "", word)


def telling_words(text: str) -> list[str]:
    """Return the roots of the words that carry meaning. Each value, negation and modal verb has one form."""
    text = spelled(text)
    for find in FINDERS.values():
        for value, start, end in reversed(find(text)):
            # In letters alone, so that no later finder reads it.
            name = repr(value).encode().hex().translate(str.maketrans("0123456789", "ghijklmnop"))
            text = f"{text[:start]} {name}x {text[end:]}"
    text = _IRREGULAR.sub(lambda found: {"c": "can", "w": "will", "s": "shall"}[found[0][0]] + " not", text)
    text = _MODAL.sub(lambda found: MUST if found[1] else MAY, _NEGATION.sub(f" {NOT} ", text))
    return [root(word) or word for word in plain_words(text) if not _FILLER.fullmatch(word)]


def says_only_no_answer(text: str) -> bool:
    """In "No, the documents don't say", the "no" is about the documents."""
    verdict, rest = _split_verdict(text)
    return verdict is False and abstains(rest, cites=True) and bool(_NOTHING_SAID.search(rest[-100:]))


def verdict_of(text: str, question: str) -> bool | None:
    """As above, unless it goes on to say the opposite, as "Yes, it may not" does.

    With no yes or no, the whole text must restate the question.
    """
    verdict, rest = _split_verdict(text)
    asked = _words(question)
    if NOT in asked:
        return verdict
    if verdict is None:
        is_statement = ASKS_WHETHER.match(question) and not ASKS_WHETHER.match(text) and "or" not in asked
        return _stance(text.removesuffix("."), asked, whole=True) if is_statement else None
    if says_only_no_answer(text) and not _ASKS_WHAT_IS_SAID.search(question):
        return None
    clause = re.split(r"[,.;:(]", rest, maxsplit=1)[0].strip()
    return verdict if _stance(clause, asked, whole=False) in (verdict, None) else None


def restates(question: Question, text: str, passage: str) -> bool:
    """`text` is folded, and `passage` is what it cites first."""
    if len(text) > len(question.answer) + _QUOTED_CHARS + 2:
        return False
    is_quote = f" {' '.join(plain_words(text))} " in f" {' '.join(plain_words(passage))} "
    if text.endswith("?") and not is_quote:
        return False
    verdict, reference = _split_verdict(spelled(question.answer))
    given, said = _split_verdict(text)
    if given is not None and not is_quote:
        if given != verdict:
            return False
        if not said:
            return True
        text = said
    ways = _OTHER_WAY.split(reference) if re.match(INSTRUCTION, reference) else []
    return any(
        _in_its_words(way, text, question.question) or (is_quote and _holds(text, way))
        for way in dict.fromkeys([reference, *ways])
    )


def _in_order(words: list[str], among: list[str]) -> bool:
    remaining = iter(among)
    return all(word in remaining for word in words)


def _split_verdict(text: str) -> tuple[bool | None, str]:
    """Return the yes or no that opens folded text, if it gives just one, and the rest."""
    text = _LEAD_IN.sub("", text)
    if _FORBIDDEN.fullmatch(text):
        return False, ""
    opening = _VERDICT.match(text)
    if not opening or (verdict := parse_yes_no(text)) is None or _RETRACTS.search(text[opening.end() :]):
        return None, text
    return verdict, text[opening.end() :]


def _stance(clause: str, asked: list[str], *, whole: bool) -> bool | None:
    """Return the answer that a clause gives in the question's words. Unless `whole`, some of them will do."""
    if len(clause) > _LONGEST_CLAUSE:
        return None
    said = _words(clause)
    claim, topic = ([word for word in words if word not in (NOT, MAY, MUST)] for words in (said, asked))
    if MAY in asked and (found := _PERMISSION.fullmatch(clause) or _NO_BAN.fullmatch(clause)):
        what = _words(re.sub(rf"^{_SUBJECT}$", "", found["what"] or ""))
        # "Subletting is allowed" and "Pets are allowed" leave out who may do it, or keep them.
        act = topic[2:] if topic[1:2] in map(_words, ("keep", "have", "bring")) else topic[1:]
        if what == act if what else not whole:
            return found.re is _NO_BAN or bool(found["not"]) == bool(found["banned"])
    moods, asked_moods = ({MAY, MUST}.intersection(words) for words in (said, asked))
    if whole:
        restates = len(claim) > 1 and claim == topic and moods == asked_moods and said.count(NOT) < 2
    else:
        begins = len(claim) > 1 and claim == topic[: len(claim)]
        restates = (begins or bool(_ECHO.fullmatch(clause))) and moods <= asked_moods
    return NOT not in said if restates else None


def _words(text: str) -> list[str]:
    """Drop a doubled last letter, so that "subletting" is "sublet"."""
    return [re.sub(r"(\w)\1$", r"\1", word) for word in telling_words(text) if word != "freely"]


def _in_its_words(reference: str, text: str, question: str) -> bool:
    """It gives all that the reference adds to the question, in that order, and only words of those two."""
    wanted, given, asked = telling_words(reference), telling_words(text), set(telling_words(question))
    news = [word for word in wanted if word not in asked and word not in _OPTIONAL]
    # The other words of a question that offers a choice are the rival answers.
    if not news or "or" in asked:
        asked = set()
    implied = (set() if re.match(INSTRUCTION, reference) else asked - _DECISIVE) | _OPTIONAL
    needed = [word for word in wanted if word not in implied]
    if not needed or not _in_order(needed, given):
        return False
    spare = asked - _NEVER_ADDED
    if moods := {MUST, MAY}.intersection(wanted):
        spare -= {MUST, MAY} - moods
    for start in range(len(given) - len(wanted) + 1):
        if given[start : start + len(wanted)] == wanted:
            return spare.issuperset(given[:start] + given[start + len(wanted) :])
    return _in_order([word for word in given if word in wanted or word not in spare], wanted)


def _holds(quote: str, reference: str) -> bool:
    """Each sentence of the reference stands in one of the document's own, with few words between its own."""
    if re.search(LETTER, reference):
        return reference.strip("。.") in quote
    sentences = [telling_words(sentence) for sentence in _SENTENCE_END.split(quote)]
    claims = [words for sentence in _SENTENCE_END.split(reference) if (words := telling_words(sentence))]
    return bool(claims) and all(any(_stands_in(claim, words) for words in sentences) for claim in claims)


def _stands_in(claim: list[str], words: list[str]) -> bool:
    for start in (at for at, word in enumerate(words) if word == claim[0]):
        for end in range(start + len(claim), min(len(words), start + 2 * len(claim) + 2) + 1):
            if _in_order(claim, words[start:end]):
                if words[max(0, start - 1) : end].count(NOT) == claim.count(NOT):
                    return True
                break
    return False
