"""One episode, made ready to read: its turns, why it failed, and for a search, what it cites."""

from dataclasses import dataclass, replace

from outrider.core.episode import Episode
from outrider.core.task import Task
from outrider.corpus.questions import Question
from outrider.envs.search import parse_answer
from outrider.envs.search.question_set import labels_of
from outrider.envs.search.results import parse_lines
from outrider.runs.store import task_digest
from outrider.viewer.failure import why_it_failed
from outrider.viewer.groups import Rollout
from outrider.viewer.listing import Entry
from outrider.viewer.runs import ShownRun
from outrider.viewer.sources import Grounds, Sources
from outrider.viewer.transcript import Transcript, transcript

_RELABELLED = "this question, or its answer, is no longer as it was graded"


@dataclass(frozen=True)
class Reading:
    rollout: Rollout
    transcript: Transcript
    citations: list[str]
    grounds: Grounds | None
    why: list[str]

    def links(self, path: str | None) -> dict[str, object] | None:
        """Return what a template needs to link each id to the document page at `path`."""
        if (grounds := self.grounds) is None:
            return None
        task = grounds.question and grounds.question.id
        cited = [id for id in self.citations if id not in grounds.stale]
        unopened = {*grounds.stale, *grounds.unknown}
        return {"path": path, "task": task, "cited": cited, "evidence": grounds.evidence, "stale": unopened}


def reading(run: ShownRun, rollout: Rollout, sources: Sources | None) -> Reading:
    episode, citations, grounds = rollout.episode, [], None
    if sources:
        citations = parse_answer(episode.answer).citations
        stale = (
            sources.outdated(dict.fromkeys(citations, "") | _shown(episode)) if sources.has_changed else ()
        )
        question = sources.questions.get(episode.task_id)
        if question and _is_relabelled(run, rollout.entry, question):
            grounds = replace(sources.grounds(None, citations, stale), problem=_RELABELLED)
        else:
            grounds = sources.grounds(question, citations, stale)
    return Reading(rollout, transcript(episode), citations, grounds, why_it_failed(episode, grounds))


def _shown(episode: Episode) -> dict[str, str]:
    """Gather the most that the agent saw of each passage."""
    results = (message.content for message in episode.messages if message.role in ("user", "tool"))
    lines = (line for result in results for line in parse_lines(result).items())
    return dict(sorted(lines, key=lambda line: len(line[1])))


def _is_relabelled(run: ShownRun, entry: Entry, question: Question) -> bool:
    """Training puts a question in other words, so only a held-out task can be told by its digest."""
    if entry.phase not in ("eval", "dev"):
        return False
    stored = run.records.select("SELECT digest FROM tasks WHERE id = ?", entry.task_id).rows
    # Accepting a question in a review changes only this mark.
    alike = (replace(question, generated=mark) for mark in (False, True))
    now = {(task_digest(Task(id=each.id, prompt=each.question, hidden=labels_of(each))),) for each in alike}
    return bool(stored) and now.isdisjoint(stored)
