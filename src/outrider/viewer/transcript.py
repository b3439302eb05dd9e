"""An episode made ready to read: its turns, what training made of it, and why it failed."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from pydantic import ValidationError

from outrider.core.episode import Episode, Event, Reward, Span, Stop
from outrider.core.messages import Message, ToolCall
from outrider.training.advantages import episode_advantages, span_advantages
from outrider.training.config import Rl
from outrider.viewer.episode_index import IndexEntry, prompt_of
from outrider.viewer.panel import Annotation, Panel
from outrider.viewer.runs import ShownRun

_STOPS = {
    Stop.TURN_LIMIT: "It used all its turns.",
    Stop.REPLY_LIMIT: "Its reply was cut off at the limit on a reply's length.",
    Stop.CONTEXT_LIMIT: "The conversation outgrew the model's context.",
    Stop.TIME_LIMIT: "The episode ran out of time.",
    Stop.TOOL_TIMEOUT: "A tool did not answer in time.",
    Stop.ENVIRONMENT_ERROR: "The environment broke down.",
    Stop.POLICY_ERROR: "The model, or its server, gave no usable reply.",
    Stop.SCORE_ERROR: "The grader broke down.",
}
# By the name of a reward's part or measure. Any environment that uses one of these names gets its words.
_IF_SHORT_OF_ONE = {
    "readable_answer": "Its answer could not be read.",
    "parsed": "Its answer is not in the form that was asked for.",
    "right": "Its final answer is not the right one.",
    "cause": "It did not name the right cause.",
    "jaccard": "It did not name exactly the segment that changed.",
    "wrote_solution": "It wrote no solution.",
    "passed": "The tests do not all pass.",
    "patched": "It changed no code.",
    "resolved": "The tests do not show the fault as mended.",
    "completion": "It did not win the game.",
    "triple_recall": "It missed some of the facts that were wanted.",
    "triple_precision": "Some of the facts that it gave are not supported.",
}
_IF_PRESENT = {
    "tampered": "Its change tampers with the tests.",
    "too_costly_to_grade": "Its answer was too costly to work out.",
    "side_effects": "It changed something that it should have left alone.",
    "skipped_checks": "It acted without a check that the rules require.",
    "false_claims": "It told the user something untrue.",
    "unreported": "It did not tell the user of a change that it made.",
}


@dataclass(frozen=True)
class ShownRollout:
    """`trained` holds the indexes of the spans that carried loss. If none did, `untrained` says why."""

    entry: IndexEntry
    episode: Episode
    advantage: float | None
    trained: frozenset[int]
    untrained: str


@dataclass
class ShownCall:
    call: ToolCall
    result: str | None = None
    event: Event | None = None


@dataclass
class ShownTurn:
    """`number` is None for a message that the agent did not write in this episode."""

    message: Message
    number: int | None = None
    calls: list[ShownCall] = field(default_factory=list)
    seconds: float | None = None
    span: Span | None = None
    starts_branch: bool = False
    candidates: list[Any] = field(default_factory=list)
    """The oracle's reward for each reply that was tried at this state. The last was played."""
    changes: list[dict[str, Any]] = field(default_factory=list)


@dataclass(frozen=True)
class ShownTranscript:
    """`before` and `after` are the changes of state that belong to no turn."""

    turns: list[ShownTurn]
    before: list[dict[str, Any]]
    after: list[dict[str, Any]]


@dataclass(frozen=True)
class ShownEpisode:
    """All that a page shows of one episode."""

    rollout: ShownRollout
    transcript: ShownTranscript
    why: list[str]
    panel: Panel
    annotation: Annotation

    @property
    def prompt(self) -> str:
        return prompt_of(self.rollout.episode, self.panel)


def show_episode(panel: Panel, run: ShownRun, rollout: ShownRollout, in_report: bool = False) -> ShownEpisode:
    episode, annotation = rollout.episode, panel.annotate(run, rollout, in_report)
    return ShownEpisode(
        rollout, transcript(episode), why_it_failed(episode, annotation.why), panel, annotation
    )


def rollouts(run: ShownRun, entries: list[IndexEntry]) -> list[ShownRollout]:
    """Advantages are not stored. They are worked out again as the trainer does, with the run's settings."""
    found = [(entry, episode) for entry in entries if (episode := run.episodes.episode(entry))]
    rl = _settings(run)
    is_rl = bool(found) and entries[0].phase == "rl"
    advantages = episode_advantages([episode for _, episode in found], rl) if is_rl else [None] * len(found)
    kl_trains = bool(rl.kl) and (any(advantages) or not rl.drop_equal_groups)
    return [
        _rollout(entry, episode, advantage, kl_trains)
        for (entry, episode), advantage in zip(found, advantages, strict=True)
    ]


def transcript(episode: Episode) -> ShownTranscript:
    turns = turns_of(episode.messages)
    replies = [turn for turn in turns if turn.message.role == "assistant"]
    # A task's prompt may have replies of its own.
    replies = replies[max(0, len(replies) - episode.turns) :]
    for number, turn in enumerate(replies, start=1):
        turn.number = number
    _attach_spans(replies, episode.spans)
    _attach_errors(replies, episode.calls)
    return ShownTranscript(turns, *_attach_events(replies, episode.trace))


def turns_of(messages: Sequence[Message]) -> list[ShownTurn]:
    """Put each tool's result under the call that it answers."""
    turns: list[ShownTurn] = []
    for message in messages:
        open_calls = (call for call in turns[-1].calls if call.result is None) if turns else iter(())
        answered = next((call for call in open_calls if call.call.id == message.tool_call_id), None)
        if message.role == "tool" and answered:
            answered.result = message.content
        else:
            turns.append(ShownTurn(message, calls=[ShownCall(call) for call in message.tool_calls]))
    return turns


def why_it_failed(episode: Episode, from_panel: Sequence[str] | None = None) -> list[str]:
    """Return no sentence for a success, and at least one for anything else. Nothing is graded again."""
    reward = episode.reward
    if reward and reward.success:
        return []
    said = [_STOPS[episode.stop]] if episode.stop in _STOPS else []
    if reward is None:
        return [*said, "That is an error, so the episode has no score and is not held against the model."]
    if refused := [call.error for call in episode.calls if call.error]:
        count = "A call" if len(refused) == 1 else f"{len(refused)} calls"
        said.append(f"{count} went wrong: {refused[0][:200].rstrip('.')}.")
    found = list(_of_measures(reward) if from_panel is None else from_panel)
    return [*said, *(found or _of_parts(reward))]


def quoted(text: str) -> str:
    return f"“{text if len(text) <= 120 else text[:119] + '…'}”"


def _settings(run: ShownRun) -> Rl:
    stored = run.manifest.config.get("rl")
    known = stored.items() if isinstance(stored, dict) else ()
    try:
        return Rl.model_validate({name: value for name, value in known if name in Rl.model_fields})
    except ValidationError:
        return Rl()


def _rollout(entry: IndexEntry, episode: Episode, advantage: float | None, kl_trains: bool) -> ShownRollout:
    trained = frozenset(at for at, span in enumerate(episode.spans) if span.sampled)
    untrained = ""
    if entry.phase not in ("rl", "warm_start", "guide"):
        untrained = "evaluations are not trained on"
    elif episode.reward is None:
        untrained = "an error is left out of the loss"
    elif any(span.reward is not None for span in episode.spans):
        # Each move is set against the others at its state, so the episode has no advantage of its own.
        advantage, trained = None, frozenset(span_advantages([episode])[0])
        untrained = "" if trained else "the candidates at each state earned the same"
    elif entry.phase == "rl" and not (advantage or kl_trains):
        untrained = "its advantage is 0"
    return ShownRollout(entry, episode, advantage, frozenset() if untrained else trained, untrained)


def _attach_spans(replies: list[ShownTurn], spans: Sequence[Span]) -> None:
    # Of the candidates at one state, the last was played.
    sampled = list({span.parent: at for at, span in enumerate(spans) if span.sampled}.values())
    # With a summary or a sub-agent, the model spoke more often than the messages show.
    if len(sampled) == len(replies):
        for turn, at, before in zip(replies, sampled, [None, *sampled], strict=False):
            turn.span = spans[at]
            ancestor = spans[at].parent
            while ancestor is not None and not spans[ancestor].sampled:
                ancestor = spans[ancestor].parent
            turn.starts_branch = ancestor != before


def _attach_errors(replies: list[ShownTurn], made: Sequence[ToolCall]) -> None:
    """The episode's own list says why a call could not be run."""
    for call, run in zip((call for turn in replies for call in turn.calls), made, strict=False):
        if (call.call.id, call.call.name) == (run.id, run.name):
            call.call = run


def _attach_events(
    replies: list[ShownTurn], trace: Sequence[Event]
) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    before: list[dict[str, Any]] = []
    after: list[dict[str, Any]] = []
    upcoming, turn = iter(replies), None
    for event in trace:
        # A summary is a named call to the model, and has no turn.
        if event.kind == "model" and not event.name and (turn := next(upcoming, None)):
            turn.seconds = event.seconds
        waiting = (call for call in turn.calls if call.event is None) if turn else ()
        if event.kind == "tool" and (call := next(iter(waiting), None)):
            call.event = event
        elif turn and (event.kind, event.name) == ("score", "moves"):
            listed = (change.get("rewards") for change in event.changes)
            turn.candidates = next((rewards for rewards in listed if isinstance(rewards, list)), [])
        elif event.kind == "setup":
            before += event.changes
        else:
            (turn.changes if turn and event.kind != "score" else after).extend(event.changes)
    return before, after


def _of_measures(reward: Reward) -> Iterator[str]:
    figures = reward.metrics | reward.parts
    yield from (words for name, words in _IF_SHORT_OF_ONE.items() if 0 <= figures.get(name, 1) < 1)
    yield from (words for name, words in _IF_PRESENT.items() if figures.get(name, 0) > 0)


def _of_parts(reward: Reward) -> Iterator[str]:
    yield "The environment did not count this as a success."
    parts = {quoted(name.replace("_", " ")): value for name, value in reward.parts.items()}
    if lost := [name for name, value in parts.items() if value < 0]:
        yield f"It lost reward for {', '.join(lost)}."
    if unearned := [name for name, value in parts.items() if value == 0]:
        yield f"It earned nothing for {', '.join(unearned)}."
