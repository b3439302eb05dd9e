"""What a question can ask of a document: the facts that sentences state, and the topics of passages."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import log

from outrider.corpus import Index, Passage
from outrider.corpus.values import find_amounts, find_dates, find_durations
from outrider.search.questions.reading import (
    OPENING_CHARS,
    SMALL_WORDS,
    Askable,
    DocumentText,
    Lexicon,
    excerpt,
    heading_of,
)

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

_MOST_PASSAGES = 3
"""A topic that is spread over more passages of a document does not say which to cite."""
_LEAST_CHARS = 80
_RECURRING = 3
_PROFILE_TERMS = 12
_ALIKE_TERMS = 6
_END = r"(?=[,.;]| (?:of|to|in|on|at|by|for|from|with|without|under|that|which|as|if|shall|is|are|was) )"
_ACTION = re.compile(
    r" (?P<mood>may|shall|must|will|right to|agrees to) (?P<not>not )?(?:[a-z]+ly )?"
    r"(?P<verbs>[a-z]{3,}(?: (?:or|and) [a-z]{3,})?) "
    rf"(?:(?P<article>this|the|an?|any|all|its|such) )?"
    rf"(?P<object>(?:[A-Za-z]{{3,}} ){{0,2}}?[A-Za-z]{{3,}}){_END}"
)
_THING = re.compile(rf" (?:the|an?|any|all|its|for|of) ((?:[a-z]{{3,}} ){{1,2}}?[a-z]{{3,}}){_END}")

Found = Iterator[tuple[str, str, Passage, str]]
"""A form of question, the phrase to ask about, and the passage and quote that deal with it."""


def own_date(text: DocumentText, noun: str) -> Iterator[Askable]:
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
                yield Askable(text.document, "own date", slots, (quote,), "date", "date", str(min(readings)))
            if verbs:
                return
        room -= len(passage.text)


def fact_points(text: DocumentText, noun: str, lexicon: Lexicon) -> list[Askable]:
    """Keep a fact only if the document gives no other value that the same words would fit."""
    found: dict[tuple[str, ...], list[tuple[object, Askable]]] = defaultdict(list)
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
                point = Askable(
                    text.document, f"{type} {frame}", slots, (quote,), topic, _KINDS[type], answer
                )
                found[point.form, *slots.values()].append((value, point))
    return [
        Askable(**{**vars(same[0][1]), "evidence": tuple(dict.fromkeys(p.evidence[0] for _, p in same))})
        for same in found.values()
        if len({value for value, _ in same}) == 1
    ]


def with_varied_answers(points: Sequence[Askable]) -> list[Askable]:
    """Drop set phrases such as "acts of God", which look like facts but are the same everywhere."""
    answers: dict[str, Counter[str]] = defaultdict(Counter)
    for point in points:
        answers[point.topic][point.answer] += 1
    return [p for p in points if answers[p.topic][p.answer] < max(3, 0.8 * answers[p.topic].total())]


def heading_points(index: Index, texts: Sequence[DocumentText]) -> list[Askable]:
    """Ask about a section by its heading, or by what other documents call the same matter."""
    points = _points(texts, _headings)
    kin = _alike_headings(index, points)
    reworded = []
    used = {(point.document.id, point.topic) for point in points}
    for number, point in enumerate(points):
        names = kin.get(point.topic, [point.topic])
        other = names[number % len(names)]
        phrase = other if number % 3 == 0 and (point.document.id, other) not in used else point.topic
        reworded.append(Askable(point.document, point.form, {"topic": phrase}, point.evidence, names[0]))
    return reworded


def without_topics_of(facts: Sequence[Askable], points: Sequence[Askable]) -> list[Askable]:
    """Drop a topic that is mostly there to state one fact, so that the fact is what is asked for."""
    stated: dict[str, list[str]] = defaultdict(list)
    for fact in facts:
        stated[fact.document.id].append(fact.evidence[0][:60])
    totals = Counter(point.topic for point in points)
    stating = Counter(
        p.topic
        for p in points
        if any(start in quote for start in stated[p.document.id] for quote in p.evidence)
    )
    return [point for point in points if stating[point.topic] < max(_RECURRING, totals[point.topic] / 3)]


def action_points(texts: Sequence[DocumentText], lexicon: Lexicon) -> list[Askable]:
    """Ask what someone may, must or must not do."""

    def actions(text: DocumentText) -> Found:
        for passage, sentence in text.sentences:
            for match in _ACTION.finditer(sentence):
                verbs, words = match["verbs"].split()[::2], match["object"].lower().split()
                # In "shall provide Licensee with", the object is still to come.
                is_whole = match["article"] or match["object"].islower()
                if is_whole and lexicon.verbs.issuperset(verbs) and lexicon.is_noun_phrase(words):
                    denied = match["not"] or re.search(
                        r"(?i)\b(?:neither|no|nor|nothing)\b", sentence[: match.start()]
                    )
                    form = "ban" if denied else "right" if match["mood"] in ("may", "right to") else "duty"
                    article = {"this": "the", "such": "the"}.get(match["article"], match["article"])
                    phrase = " ".join(filter(None, [match["verbs"], article, *words]))
                    yield form, phrase, passage, excerpt(sentence, *match.span())

    return _points(texts, actions)


def phrase_points(texts: Sequence[DocumentText], lexicon: Lexicon) -> list[Askable]:
    """Ask about a thing that few passages of the document mention."""

    def is_telling(words: list[str], text: DocumentText) -> bool:
        """Unlike "first place", it has a word that few documents use, and that this one comes back to."""
        rarest = min(words, key=lexicon.lower_case.__getitem__)
        return lexicon.lower_case[rarest] <= max(_RECURRING, len(texts) / 3) and text.whole.count(rarest) > 1

    def things(text: DocumentText) -> Found:
        for passage, sentence in text.sentences:
            for match in _THING.finditer(sentence):
                words = match[1].split()
                is_thing = lexicon.is_noun_phrase(words) and words[0] not in lexicon.verbs - lexicon.nouns
                if is_thing and is_telling(words, text) and text.whole.count(match[1]) <= _MOST_PASSAGES:
                    yield "topic", match[1], passage, excerpt(sentence, *match.span())

    return _points(texts, things)


def _values(sentence: str, text: DocumentText, lexicon: Lexicon) -> Iterator[tuple[str, object, int, int]]:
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


def _headings(text: DocumentText) -> Found:
    opening = text.whole[:300].lower()
    for passage in text.passages:
        heading = heading_of(passage)
        # A heading at the very top is the title.
        if (
            heading
            and len(passage.text) >= _LEAST_CHARS
            and not (heading in opening and passage.text[:40].lower() in opening)
        ):
            yield "topic", heading, passage, excerpt(passage.text)


def _points(texts: Sequence[DocumentText], find: Callable[[DocumentText], Found]) -> list[Askable]:
    """Keep the phrases that recur across documents, since one document's may be a misreading."""
    points = []
    for text in texts:
        quotes: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for form, phrase, passage, quote in find(text):
            quotes[form, phrase].setdefault(passage.id, quote)
        points += [
            Askable(text.document, form, {"topic": phrase}, tuple(dict.fromkeys(found.values())), phrase)
            for (form, phrase), found in quotes.items()
            if len(found) <= _MOST_PASSAGES
        ]
    counts = Counter(point.topic for point in points)
    recurring = [point for point in points if counts[point.topic] >= _RECURRING]
    return recurring if len(recurring) >= len(texts) else points


def _alike_headings(index: Index, points: Sequence[Askable]) -> dict[str, list[str]]:
    """Group headings whose sections use the same telling words. The commonest of each group is first."""
    counts = Counter(point.topic for point in points)
    terms: dict[str, Counter[str]] = {
        topic: Counter() for topic, n in counts.most_common(400) if n > _RECURRING
    }
    small = set(index.terms(" ".join(SMALL_WORDS)))
    for point in points:
        if point.topic in terms:
            terms[point.topic].update(sorted(set(index.terms(" ".join(point.evidence))) - small))
    groups: list[tuple[set[str], list[str]]] = []
    kin = {}
    for topic, used in terms.items():
        weights = {
            t: n * log(index.passage_count / (1 + index.passage_frequency(t)))
            for t, n in used.most_common(60)
        }
        profile = set(sorted(weights, key=lambda term: -weights[term])[:_PROFILE_TERMS])
        group = next((g for g in groups if len(g[0] & profile) >= _ALIKE_TERMS), None)
        if group is None:
            groups.append(group := (profile, []))
        group[1].append(topic)
        kin[topic] = group[1]
    return kin
