"""What passages are about, by their headings and by the phrases that recur across documents."""

import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import log

from outrider.corpus import Index, Passage
from outrider.search.questions.reading import SMALL_WORDS, Lexicon, Point, Text, excerpt, heading_of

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


def heading_points(index: Index, texts: Sequence[Text]) -> list[Point]:
    """Ask about a section by its heading, or by what other documents call the same matter."""
    points = _points(texts, _headings)
    kin = _alike_headings(index, points)
    reworded = []
    used = {(point.document.id, point.topic) for point in points}
    for number, point in enumerate(points):
        names = kin.get(point.topic, [point.topic])
        other = names[number % len(names)]
        phrase = other if number % 3 == 0 and (point.document.id, other) not in used else point.topic
        reworded.append(Point(point.document, point.form, {"topic": phrase}, point.evidence, names[0]))
    return reworded


def without_topics_of(facts: Sequence[Point], points: Sequence[Point]) -> list[Point]:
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


def action_points(texts: Sequence[Text], lexicon: Lexicon) -> list[Point]:
    """Ask what someone may, must or must not do."""

    def actions(text: Text) -> Found:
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


def phrase_points(texts: Sequence[Text], lexicon: Lexicon) -> list[Point]:
    """Ask about a thing that few passages of the document mention."""

    def is_telling(words: list[str], text: Text) -> bool:
        """Unlike "first place", it has a word that few documents use, and that this one comes back to."""
        rarest = min(words, key=lexicon.lower_case.__getitem__)
        return lexicon.lower_case[rarest] <= max(_RECURRING, len(texts) / 3) and text.whole.count(rarest) > 1

    def things(text: Text) -> Found:
        for passage, sentence in text.sentences:
            for match in _THING.finditer(sentence):
                words = match[1].split()
                is_thing = lexicon.is_noun_phrase(words) and words[0] not in lexicon.verbs - lexicon.nouns
                if is_thing and is_telling(words, text) and text.whole.count(match[1]) <= _MOST_PASSAGES:
                    yield "topic", match[1], passage, excerpt(sentence, *match.span())

    return _points(texts, things)


def _headings(text: Text) -> Found:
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


def _points(texts: Sequence[Text], find: Callable[[Text], Found]) -> list[Point]:
    """Keep the phrases that recur across documents, since one document's may be a misreading."""
    points = []
    for text in texts:
        quotes: dict[tuple[str, str], dict[str, str]] = defaultdict(dict)
        for form, phrase, passage, quote in find(text):
            quotes[form, phrase].setdefault(passage.id, quote)
        points += [
            Point(text.document, form, {"topic": phrase}, tuple(dict.fromkeys(found.values())), phrase)
            for (form, phrase), found in quotes.items()
            if len(found) <= _MOST_PASSAGES
        ]
    counts = Counter(point.topic for point in points)
    recurring = [point for point in points if counts[point.topic] >= _RECURRING]
    return recurring if len(recurring) >= len(texts) else points


def _alike_headings(index: Index, points: Sequence[Point]) -> dict[str, list[str]]:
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
