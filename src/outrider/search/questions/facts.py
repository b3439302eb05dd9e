"""Dates, durations, amounts and names that a sentence states, with the words that say what each one is."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from outrider.corpus.values import find_amounts, find_dates, find_durations
from outrider.search.questions.reading import SMALL_WORDS, Lexicon, Point, Text, excerpt, heading_of
from outrider.search.questions.subjects import OPENING_CHARS

_KINDS = {"date": "date", "duration": "duration", "amount": "number", "share": "number", "name": "text"}
_DATING = re.compile(
    r"(?i)\b(?:dated?|made|signed|executed|issued|published|decided|filed|adopted|entered into|effective)\b"
)
_PARTICIPLE = r"(?:[a-z]{3,}ed|held|made|paid|given|kept|sent|brought)"
_PASSIVE = re.compile(
    r"\b(?P<article>This|The|All|Any|Such) (?P<thing>[A-Za-z]+(?: [A-Za-z]+){0,2}?)"
    r"(?P<aside>(?:,| and) [^.;]{0,120}?)?"
    rf" (?P<be>(?:shall|will|must) be|is|are|was|were) (?:[a-z]+ly )?(?P<verb>{_PARTICIPLE})\b"
    rf"(?:(?: by| under| in)?,? (?:and )?(?P<second>{_PARTICIPLE})\b)?(?P<rest>[^.;]{{0,90}})$"
)
_OF = re.compile(r"\b(?:an?|the) ((?:[A-Za-z]+ ){1,3})(?:of|shall be|will be|is|was) (?:at least |up to )?$")
_AFTER = re.compile(
    r"['’]? ((?:[A-Za-z]+ ){0,2}?[A-Za-z]+)(?=[,.;]| (?:of|to|in|on|at|by|for|from|unless|if) )"
)
_OWNER = re.compile(r"\b([a-z]{3,}) of (?:the )?(?:(?:[Ss]tate|Commonwealth|Province) of )?$")
_PLACED = re.compile(
    r"\b(?:in|at|of) (?:the )?(?:(?:[Ss]tate|Commonwealth|Province) of )?"
    r"([A-Z][a-z]+(?: [A-Z][a-z]+){0,2})\b(?![-'’]| [A-Z]| of )"
)
_MOST_MENTIONS = 12
"""A name that a document uses more often is a party or a defined term."""

Frame = tuple[str, dict[str, str]]


def own_date(text: Text, noun: str) -> Iterator[Point]:
    """Find the date that a document gives itself in its opening."""
    room = OPENING_CHARS
    for passage in text.passages:
        for readings, start, end in find_dates(passage.text[: max(0, room)]):
            before = passage.text[max(0, start - 200) : start]
            verbs = [verb.lower() for verb in _DATING.findall(before[-70:])]
            is_own = noun in before.lower() if noun else len(before) < 40
            if len(readings) == 1 and verbs and is_own:
                slots = {"verb": verbs[-1].replace("dated", "date").replace("date", "dated")}
                quote = excerpt(passage.text, start, end)
                yield Point(text.document, "own date", slots, (quote,), "date", "date", str(min(readings)))
            if verbs:
                return
        room -= len(passage.text)


def fact_points(text: Text, noun: str, lexicon: Lexicon) -> list[Point]:
    """Keep a fact only if the document gives no other value that the same words would fit."""
    found: dict[tuple[str, ...], list[tuple[object, Point]]] = defaultdict(list)
    for passage, sentence in text.sentences:
        for type, value, start, end in _values(sentence, text, lexicon):
            answer = str(value) if type == "date" else sentence[start:end]
            before, heading = sentence[max(0, start - 300) : start], heading_of(passage)
            for frame, slots in _frames(type, before, sentence[end:], heading, noun, lexicon):
                about = slots.get("topic") if frame == "thing under heading" else None
                topic = (
                    about or slots.get("owned") or slots.get("thing") or slots.get("topic") or slots["verb"]
                )
                quote = excerpt(sentence, start, end)
                point = Point(text.document, f"{type} {frame}", slots, (quote,), topic, _KINDS[type], answer)
                found[point.form, *slots.values()].append((value, point))
    return [
        Point(**{**vars(same[0][1]), "evidence": tuple(dict.fromkeys(p.evidence[0] for _, p in same))})
        for same in found.values()
        if len({value for value, _ in same}) == 1
    ]


def with_varied_answers(points: Sequence[Point]) -> list[Point]:
    """Drop set phrases such as "acts of God", which look like facts but are the same everywhere."""
    answers: dict[str, Counter[str]] = defaultdict(Counter)
    for point in points:
        answers[point.topic][point.answer] += 1
    return [p for p in points if answers[p.topic][p.answer] < max(3, 0.8 * answers[p.topic].total())]


def _values(sentence: str, text: Text, lexicon: Lexicon) -> Iterator[tuple[str, object, int, int]]:
    """The finders are slow, so each runs only on a sentence that may hold its value."""
    if re.search(r"\b(?:19|20)\d\d\b", sentence):
        yield from (("date", min(d.value), d.start, d.end) for d in find_dates(sentence) if len(d.value) == 1)
    if re.search(r"[ -](?:day|week|month|year)", sentence):
        for length, start, end in find_durations(sentence):
            if not re.match(r"(?i)an? ", sentence[start:]) and sentence[start - 1 : start] != "(":
                yield "duration", length, start, end
    if re.search(r"[$€£%]", sentence):
        for amount, start, end in find_amounts(sentence):
            if amount.unit and amount.number > 0:
                yield "share" if amount.unit == "%" else "amount", amount, start, end
    for match in _PLACED.finditer(sentence):
        name = match[1]
        is_proper = lexicon.lower_case[name.split()[-1].lower()] < 2 and not find_dates(f"{name} 1, 2000")
        if (
            is_proper
            and text.whole.count(name) <= _MOST_MENTIONS
            and not re.search(f'["“]{name}', text.whole)
        ):
            yield "name", name, *match.span(1)


def _frames(type: str, before: str, after: str, heading: str, noun: str, lexicon: Lexicon) -> Iterator[Frame]:
    owner = _OWNER.search(before[-60:]) if type == "name" else None
    owned = {"owned": owner[1]} if owner and owner[1] in lexicon.nouns else {}
    if passive := _PASSIVE.search(before):
        thing, rest = passive["thing"].lower(), passive["rest"]
        verb = passive["second"] if passive["second"] and len(before) % 2 else passive["verb"]
        link = _link(type, rest, bool(owned))
        if link and passive["article"] == "This" and thing == noun:
            yield f"{link} itself", {"verb": verb, **owned, "by": "by" if f"{verb} by" in before else "under"}
        elif link and not owned and not passive["aside"] and lexicon.is_noun_phrase(thing.split()):
            be = passive["be"] if " " not in passive["be"] else "are" if re.search("[^s]s$", thing) else "is"
            yield link, {"thing": thing, "be": be, "verb": verb}
    if type == "name":
        if owned and heading:
            yield "heading", {"topic": heading, **owned}
        return
    named = _OF.search(before[-70:]) or (_AFTER.match(after) if type == "duration" else None)
    words = named[1].lower().split() if named else []
    if lexicon.is_noun_phrase(words) and len(words) > 1:
        yield "thing", {"thing": " ".join(words)}
    elif (
        heading
        and lexicon.is_noun_phrase(words)
        and words[0] not in heading
        and SMALL_WORDS.isdisjoint(words)
    ):
        yield "thing under heading", {"thing": words[0], "topic": heading}
    elif heading and type != "date":
        yield "heading", {"topic": heading}


def _link(type: str, rest: str, owned: bool) -> str:
    """Say how the words between a verb and a value tie them, or nothing if they may not."""
    if owned:
        return "whose"
    links = {
        ("name", "in"): "where",
        ("name", "at"): "where",
        ("date", "on"): "when",
        ("duration", "within"): "within",
        ("duration", "for"): "for",
    }
    words = rest.split()
    is_direct = len(words) == 1 or (type == "duration" and words[:1] == ["for"] and len(words) < 7)
    return links.get((type, words[0]), "") if is_direct else ""
