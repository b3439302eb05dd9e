"""The demonstration for an assisted agent: answer from the opening hits, or go after what they lack.

Labels only choose among things that have been shown. It types no name and no answer that it has not read.
"""

from collections.abc import Iterator, Sequence

from outrider import Script, ToolCall
from outrider.corpus.answering.identity import bare_title
from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import Evidence
from outrider.envs.search.answers import ABSTENTION, write_answer
from outrider.envs.search.assistant import Assistant
from outrider.envs.search.grading import copy_answer
from outrider.envs.search.results import without_citations
from outrider.envs.search.wording import as_query

_MOST_SEARCHES = 3


def relay(assistant: Assistant) -> Script:
    """Say what the pipeline answers. Quotation marks show that sentences are the document's own."""
    if cited := assistant.reply.cited:
        words = assistant.reply.text or f"“{assistant.sentences(cited[0].candidate.passage.text)}”"
        yield write_answer(without_citations(words), [each.id for each in cited])
    else:
        yield write_answer(ABSTENTION, [])


def teach(assistant: Assistant, question: Question, evidence: Sequence[Evidence]) -> Script:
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


def _search(query: str, **scope: str) -> ToolCall:
    return ToolCall(name="keyword_search", arguments={"query": as_query(query), **scope})
