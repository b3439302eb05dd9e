"""What the search panel adds to an episode: links to passages, the evidence, and why its answer failed."""

import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from urllib.parse import quote

from markupsafe import Markup

from outrider.core.episode import Episode
from outrider.core.task import Task
from outrider.corpus.questions import Question
from outrider.envs.search import parse_answer
from outrider.envs.search.answers import CITATION
from outrider.envs.search.question_set import labels_of
from outrider.envs.search.results import parse_lines
from outrider.runs.store import task_digest
from outrider.viewer.episode_index import IndexEntry
from outrider.viewer.rendering import address
from outrider.viewer.runs import ShownRun
from outrider.viewer.search.sources import CitationCheck, Sources
from outrider.viewer.transcript import ShownRollout, quoted

_OPENING_RESULTS = re.compile(
    r"\APassages:\n.*?\n\nQuestion: |\n\n(?:\[d\d+[:\d]*\] |No results\.|No document matches ).*", re.S
)
_PASSAGE_ID = re.compile(r"\bd\d{1,9}(?::\d{1,9}){0,20}\b(?!:)", re.IGNORECASE)
_IDS = re.compile(rf"{CITATION.pattern}|^More in: .*", re.IGNORECASE | re.MULTILINE)
_MOST_CITED = 8
_RELABELLED = "this question, or its answer, is no longer as it was graded"


@dataclass(frozen=True)
class Links:
    """How ids are linked. `path` is the page of documents, which a report lacks. `stale` ids get no link."""

    path: str | None
    task: str | None = None
    cited: Sequence[str] = ()
    evidence: Collection[str] = ()
    stale: Collection[str] = ()

    def address(self, id: str) -> str:
        cited = "".join(f"&cited={quote(each)}" for each in self.cited[:_MOST_CITED])
        return f"{address(str(self.path), id=id, task=self.task)}{cited}#{id}"

    def mark_up(self, text: str) -> Markup:
        pieces = at_passage_ids(text)
        return Markup().join(self._link(piece) if at % 2 else piece for at, piece in enumerate(pieces))

    def _link(self, written: str) -> str:
        if (id := written.lower()) in self.stale:
            return written
        classes = "id evidence" if id in self.evidence else "id"
        if self.path is None:
            return Markup('<span class="{}">{}</span>').format(classes, written)
        return Markup('<a class="{}" href="{}">{}</a>').format(classes, self.address(id), written)


def check_episode(
    run: ShownRun, rollout: ShownRollout, sources: Sources, path: str | None
) -> tuple[CitationCheck, Links]:
    """Set an episode's citations against the documents and the question, as far as those are unchanged."""
    episode = rollout.episode
    citations = parse_answer(episode.answer).citations
    stale = sources.outdated(dict.fromkeys(citations, "") | _shown(episode)) if sources.has_changed else ()
    question = sources.questions.get(episode.task_id)
    if question and _is_relabelled(run, rollout.entry, question):
        check = replace(sources.check_citations(None, citations, stale), problem=_RELABELLED)
    else:
        check = sources.check_citations(question, citations, stale)
    task = check.question.id if check.question else None
    cited = [id for id in citations if id not in stale]
    return check, Links(path, task, cited, check.evidence, {*stale, *check.unknown})


def why_the_answer_failed(episode: Episode, check: CitationCheck | None) -> list[str] | None:
    """Return None unless search's grader scored it as a failure."""
    reward = episode.reward
    if reward is None or reward.success or not {"abstained", "attempted_answer"} <= reward.metrics.keys():
        return None
    return list(_faults(episode, reward.metrics, check))


def without_results(asked: str) -> tuple[str, str]:
    """A search's first message may hold its first results too. Return the question, and those."""
    results = _OPENING_RESULTS.search(asked)
    if results is None:
        return asked, ""
    return asked[: results.start()] + asked[results.end() :], results[0].removesuffix("Question: ").strip()


def at_passage_ids(text: str) -> list[str]:
    """Cut a text so that every second piece is an id that it cites or lists."""
    ids = (id for listed in _IDS.finditer(text) for id in _PASSAGE_ID.finditer(text, *listed.span()))
    return [
        text[start:end] for start, end in pairwise([0, *(at for id in ids for at in id.span()), len(text)])
    ]


def _faults(episode: Episode, measured: dict[str, float], check: CitationCheck | None) -> Iterator[str]:
    question, answer = check.question if check else None, parse_answer(episode.answer)
    has_no_answer = question is not None and question.kind == "absent"
    if measured["abstained"]:
        yield "It said that it does not know, but the documents hold the answer."
    elif not measured["attempted_answer"]:
        yield "It gave no answer." + " The right reply was that it does not know." * has_no_answer
    elif has_no_answer:
        yield "It gave an answer, but the documents hold none: the right reply was that it does not know."
    else:
        if measured.get("prose_unconfirmed"):
            yield "It cites the evidence, but no rule can confirm its prose. With --judge, a model reads it."
        elif measured.get("answer_correct") == 0:
            given = f"Its answer, {quoted(answer.text)}," if answer.text else "A citation with no words"
            right = " or ".join(quoted(each.answer) for each in question.references()[:4]) if question else ""
            yield f"{given} does not match the reference{right and ', '}{right}."
        if measured.get("evidence_cited") == 0:
            opening = "Its answer is right, but it" if measured.get("answer_correct") else "It"
            yield f"{opening} {_fault_of_citations(answer.citations, measured, check)}."
    if measured.get("found_document") == 0:
        yield "No search led it to a document that it needed."
    elif measured.get("evidence_shown") == 0:
        yield "It found the right document, but no result showed it all the evidence."
    elif measured.get("evidence_shown") and not measured.get("evidence_cited"):
        yield "The evidence was among its results."


def _fault_of_citations(citations: list[str], measured: dict[str, float], check: CitationCheck | None) -> str:
    if not citations:
        return "cites no passage"
    if measured.get("quote_not_placed"):
        return "gives a quote that is in no one passage"
    if check is None or check.stale:
        return "does not cite the evidence"
    if check.unknown:
        return f"cites {check.unknown[0]}, which is not in the index"
    if section := next((each.id for each in check.cited if not each.is_passage), None):
        return f"cites {section}, which is a section or a document and not one passage"
    if not check.needed:
        return "does not cite the evidence"
    if all(passages.intersection(citations) for passages in check.needed):
        counted = "citation counts" if len(check.needed) == 1 else f"{len(check.needed)} citations count"
        return f"puts another id before the evidence: only the first {counted}"
    if met := sum(bool(passages.intersection(citations)) for passages in check.needed):
        return f"cites the evidence in only {met} of the {len(check.needed)} documents that it needs"
    return "cites a passage that does not hold the evidence"


def _shown(episode: Episode) -> dict[str, str]:
    """Gather the most that the agent saw of each passage."""
    results = (message.content for message in episode.messages if message.role in ("user", "tool"))
    lines = (line for result in results for line in parse_lines(result).items())
    return dict(sorted(lines, key=lambda line: len(line[1])))


def _is_relabelled(run: ShownRun, entry: IndexEntry, question: Question) -> bool:
    """Training puts a question in other words, so only a held-out task can be told by its digest."""
    if entry.phase not in ("eval", "dev"):
        return False
    stored = run.database.select("SELECT digest FROM tasks WHERE id = ?", entry.task_id).rows
    # Accepting a question in a review changes only this mark.
    alike = (replace(question, generated=mark) for mark in (False, True))
    now = {(task_digest(Task(id=each.id, prompt=each.question, hidden=labels_of(each))),) for each in alike}
    return bool(stored) and now.isdisjoint(stored)
