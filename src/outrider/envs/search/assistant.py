"""The pipeline as an agent's assistant: it ranks every search, and each hit has the reader's proposal.

`relay` is the demonstration of the pipeline alone, and `teach` that of an agent on top of it.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence

from outrider import Script, ToolCall
from outrider.corpus.answering.identity import bare_title
from outrider.corpus.answering.names import Naming
from outrider.corpus.answering.pipeline import Pipeline, Prediction, RankedPassage, Ranking
from outrider.corpus.language import sentence_spans
from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import Evidence
from outrider.corpus.store import Record
from outrider.envs.search.answers import ABSTENTION, write_answer
from outrider.envs.search.grading import copy_answer
from outrider.envs.search.results import (
    NO_HITS,
    Trail,
    missing_name,
    show_line,
    show_passage,
    without_citations,
)
from outrider.envs.search.wording import as_query

_OPENING_HITS, _MOST_HITS = 2, 3
_IRRELEVANT = -6.0
"""A passage that the ranker puts below this is not shown, unless its document was named."""
_LINK_WORTH = 4.0
_MOST_LEADS = 3
_TITLE_CHARS = 40

_MOST_SEARCHES = 3


class Assistant:
    """Serves one episode. Nothing outside the id `scope`, or in a `hidden` document, is shown."""

    def __init__(
        self,
        pipeline: Pipeline,
        question: str,
        trail: Trail,
        snippet_chars: int,
        scope: str | None = None,
        hidden: Collection[str] = (),
    ) -> None:
        self._pipeline, self._trail, self._snippet_chars = pipeline, trail, snippet_chars
        self._scope, self._hidden = scope, hidden
        self.asked: Ranking = pipeline.search(question, scope, hidden)
        self.reply: Prediction = pipeline.decide(self.asked, pipeline.rules)
        self.hits: dict[str, RankedPassage] = {}
        self.lines: dict[str, str] = {}
        self.leads: dict[Record, str] = {}
        """The documents that the hits call by name."""

    def opening(self, is_brief: bool) -> str:
        """Show the short documents that the question calls by title, or else the pipeline's own choice first.

        Unless it `is_brief`, for an agent, it shows the best passages whole.
        """
        if self.asked.naming.missing:
            return missing_name(self.asked.naming.missing)
        if not is_brief:
            best = {each.id: each.candidate for each in [*self.asked.results[:_MOST_HITS], *self.reply.cited]}
            self._trail.searches += 1
            self._trail.shown.update(best)
            return (
                "\n".join(show_passage(each.passage, each.record.name) for each in best.values()) or NO_HITS
            )
        terms = set(self._pipeline.index.terms(self.asked.naming.query))
        named: dict[str, RankedPassage] = {}
        for each in filter(_is_named_entry, self.asked.results):
            if terms.issuperset(self._pipeline.index.terms(title := bare_title(each.candidate.record))):
                named.setdefault(title, each)
        if named:
            # Beside a stranger's page, a small model answers from that and does not follow the name.
            return self._show(list(named.values())[:_MOST_HITS])
        cited = self._pipeline.decide(self.asked, self._pipeline.rules.eager()).cited
        return self._show(
            list({each.id: each for each in [*cited, *self.asked.results]}.values())[:_OPENING_HITS]
        )

    def sentences(self, text: str) -> str:
        return self._pipeline.sentences(self.asked.naming.query, text)

    def unfollowed(self) -> list[str]:
        """List the queries for documents that the hits mention, and that have not been shown."""
        shown = {hit.candidate.record for hit in self.hits.values()}
        return _queries(name for record, name in self.leads.items() if record not in shown)

    def other_queries(self) -> list[str]:
        titles = (bare_title(hit.candidate.record) for hit in self.hits.values())
        return _queries([*titles, self.asked.naming.query])

    def search(self, query: str, within: str | None, keywords: bool) -> str:
        """Show the best passage that is new. A name alone asks the question of that document."""
        pipeline, within = self._pipeline, within or self._scope
        naming = pipeline.name(query, within, self._hidden)
        if naming.missing:
            return missing_name(naming.missing)
        is_name = naming.documents and set(pipeline.index.terms(query)) <= set(
            pipeline.index.terms(" ".join(naming.names))
        )
        if is_name and not within:
            results = self._about(naming.documents[0], query)
        else:
            results = self._unseen(naming, within, keywords)
        count = 1 if results and results[0].candidate.record.is_entry else _OPENING_HITS
        return self._show(results[:count])

    def _about(self, record: Record, name: str) -> list[RankedPassage]:
        """Rank a document's passages. For a short one that was shown, rank those linked to it."""
        question = self.asked.naming.query
        seen = [hit.candidate for hit in self.hits.values() if hit.candidate.record == record]
        if not seen or not record.is_entry:
            return self._unseen(Naming((record,), question), record.id)
        results = self._unseen(Naming((record,), f"{question} {name}"), None)
        rules, are_linked = self._pipeline.rules, self._pipeline.are_linked
        return sorted(
            results,
            key=lambda r: (
                -r.score(rules) - _LINK_WORTH * (r.candidate.is_named or are_linked(seen[0], r.candidate))
            ),
        )

    def _unseen(self, naming: Naming, within: str | None, keywords: bool = True) -> list[RankedPassage]:
        pool = self._pipeline.gather(naming, within, self._hidden, keywords).without(self.hits)
        return list(self._pipeline.rank(naming, pool).results)

    def _show(self, results: Sequence[RankedPassage]) -> str:
        pipeline = self._pipeline
        results = [each for each in results if each.candidate.is_named or each.fit > _IRRELEVANT]
        forms = [pipeline.form(self.asked, each, pipeline.rules) for each in results]
        lines: list[str] = []
        is_opening = not self.hits
        self.hits |= {each.id: each for each in results}
        for result, form in zip(results, forms, strict=True):
            [result] = pipeline.read(self.asked.naming.query, [result]) if form == "span" else [result]
            proposal = pipeline.words(result) if form in ("span", "sentences") else form.capitalize()
            is_doubted = is_opening and not (lines or self.reply.cited or self._pipeline.rules.documents > 1)
            self.lines[result.id] = self._describe(result, proposal + "?" * is_doubted)
            lines.append(show_line(result.id, self.lines[result.id]))
        self._trail.searches += 1
        self._trail.shown.update(each.id for each in results)
        return "\n".join(lines) or NO_HITS

    def _describe(self, result: RankedPassage, proposal: str) -> str:
        record, text = result.candidate.record, result.candidate.passage.text
        title, snippet = _unmarked(bare_title(record)), _unmarked(self._snippet(result))
        is_known = title in snippet or result.candidate.is_confined
        seen = {bare_title(hit.candidate.record) for hit in self.hits.values()}
        leads = {
            other: name
            for name, other in self._pipeline.names.mentioned(text)
            if bare_title(other) not in seen
        }
        leads = dict(list(leads.items())[:_MOST_LEADS]) if not self._scope else {}
        self.leads |= leads
        label = "" if is_known else f"{title[:_TITLE_CHARS]}: "
        return (
            f"({min(9, max(0, round(result.fit) + 5))}) {label}{snippet}"
            + (f" See: {'; '.join(dict.fromkeys(leads.values()))}." if leads else "")
            + (f" => {proposal}" if proposal else "")
        )

    def _snippet(self, result: RankedPassage) -> str:
        """Show the proposal in its sentence. A short document's first words say what it is about."""
        text, room = result.candidate.passage.text, self._snippet_chars
        title = result.candidate.record.document().title
        body = len(title) + 1 if text.startswith(f"{title} ") and not result.candidate.ordinal else 0
        body *= result.candidate.lines()[body - 1] == "\n"
        if len(text) - body <= room:
            return text[body:]
        wanted = set(self._pipeline.index.terms(self.asked.naming.query))

        def worth(sentence: tuple[int, int]) -> tuple[bool, int]:
            has_proposal = result.span is not None and sentence[0] <= result.span.start < sentence[1]
            return has_proposal, len(wanted.intersection(self._pipeline.index.terms(text[slice(*sentence)])))

        start, end = max(sentence_spans(text), key=worth)
        lead = room * 3 // 5 if result.candidate.record.is_entry else 0
        start = max(start, result.span.end - (room - lead) * 2 // 3) if result.span else start
        if start <= body + lead:
            return _whole_words(text, body, min(max(end, body + lead), body + room))
        rest = _whole_words(text, start, min(end, start + room - lead))
        return f"{_whole_words(text, body, body + lead)} … {rest}" if lead else rest


def relay(assistant: Assistant) -> Script:
    """Say what the pipeline answers. Quotation marks show that sentences are the document's own."""
    if cited := assistant.reply.cited:
        words = assistant.reply.text or f"“{assistant.sentences(cited[0].candidate.passage.text)}”"
        yield write_answer(without_citations(words), [each.id for each in cited])
    else:
        yield write_answer(ABSTENTION, [])


def teach(assistant: Assistant, question: Question, evidence: Sequence[Evidence]) -> Script:
    """Answer from the opening hits, or go after what they lack.

    Labels only choose among things that have been shown. It types no name and no answer that it has not read.
    """
    if question.kind == "absent":
        yield write_answer(ABSTENTION, [])
        return
    tried: list[ToolCall] = []
    while lacking := [each for each in evidence if each.passages.isdisjoint(assistant.hits)]:
        call = next((call for call in _searches(assistant, evidence, lacking) if call not in tried), None)
        if call is None or len(tried) == _MOST_SEARCHES:
            return
        tried.append(call)
        yield call
    holding = [id for id in assistant.hits if not evidence or any(id in each.passages for each in evidence)]
    stating = [
        (answer, id) for id in holding if (answer := copy_answer(question, assistant.lines[id])) is not None
    ]
    if not stating and len(evidence) == 1:
        passage = assistant.hits[holding[0]].candidate.passage
        if (answer := copy_answer(question, passage.text)) is not None:
            yield ToolCall(name="read", arguments={"id": passage.id})
            stating = [(answer, passage.id)]
    if stating:
        firsts = {next(id for id in holding if id in each.passages) for each in evidence}
        # The order in which they were shown is the easiest to imitate.
        yield write_answer(
            stating[0][0], [id for id in holding if id in firsts] if len(evidence) > 1 else [stating[0][1]]
        )


def _unmarked(text: str) -> str:
    """No document may pass for the reader's proposal, or for the list of names."""
    return text.replace("=>", "→").replace("See:", "See")


def _is_named_entry(result: RankedPassage) -> bool:
    return result.candidate.is_named and result.candidate.record.is_entry


def _whole_words(text: str, start: int, end: int) -> str:
    if " " not in text[start:end]:
        return text[start:end]
    start = text.index(" ", start - 1) + 1 if start else 0
    return text[start : text.rindex(" ", 0, end + 1) if end < len(text) else end]


def _searches(
    assistant: Assistant, evidence: Sequence[Evidence], lacking: Sequence[Evidence]
) -> Iterator[ToolCall]:
    """Follow a name; or look again within a long document; or ask for more about a short one."""
    wanted = {each.document.id for each in lacking}
    for record, name in assistant.leads.items():
        if record.id in wanted:
            yield _search(name)
    shown = {hit.candidate.record: id for id, hit in assistant.hits.items()}
    for record in sorted(shown, key=lambda record: record.id not in wanted):
        if not record.is_entry:
            if record.id in wanted:
                yield _search(assistant.asked.naming.query, within=record.id)
        elif record.id in wanted or any(shown[record] in each.passages for each in evidence):
            yield _search(bare_title(record))


def _queries(texts: Iterable[str]) -> list[str]:
    return [*filter(None, dict.fromkeys(map(as_query, texts)))]


def _search(query: str, **scope: str) -> ToolCall:
    return ToolCall(name="keyword_search", arguments={"query": as_query(query), **scope})
