import re
from collections import Counter
from itertools import cycle

import pytest
from support.models import chat_format, with_random_adapter
from support.playing import Dictated, Echo, play, sampled_contexts

from outrider import Environment, OutriderError, Reward, ScriptedPolicy, Task, evaluate, tool
from outrider.inference.engine import Engine
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts


class Walk(Environment):
    """Walk from 0 to 2. The oracle can't see as far as a jump."""

    instructions = "Reach 2."
    place = 0

    def tasks(self, split):
        return [Task(id="walk", prompt="Start.")]

    def describe_state(self):
        return f"At {self.place}."

    def user_reply(self, message):
        actions = re.findall(r"<action>(-?\d)</action>", message)
        self.place += int(actions[-1]) if actions else 0
        self.note_change(place=self.place)
        if not actions or self.place == 2:
            self.end_episode()
        return self.describe_state()

    def save_state(self):
        return self.place

    def restore_state(self, state):
        self.place = state

    def score_move(self, episode, before):
        if "<action>" not in episode.last_reply.content:
            return -2
        return None if abs(self.place - before) > 1 else 2 * (self.place > before)

    def score(self, episode):
        return Reward(value=float(self.place == 2), success=self.place == 2)

    def demonstrate(self):
        while True:
            yield step(1)


class Till(Echo):
    """Moves are calls and messages, and the history stays in view."""

    paid = heard = 0

    @tool
    def pay(self, amount: int) -> str:
        self.paid += amount
        return f"Paid {self.paid}."

    def user_reply(self, message):
        self.heard += 1
        return f"Heard {self.heard}." if "?" in message else None

    async def save_state(self):
        return self.paid, self.heard

    async def restore_state(self, state):
        self.paid, self.heard = state

    async def score_move(self, episode, before):
        if episode.answer is not None:
            return 3 if self.paid == 5 else -1
        return (self.paid == 5) * 2 if self.paid != before[0] else float(self.heard == 1)


def step(size):
    return f"<action>{size}</action>"


def in_turn(*replies):
    replies = cycle(replies)
    return ScriptedPolicy(lambda messages: next(replies))


def test_every_candidate_is_scored_from_the_same_state_and_kept_as_a_sibling():
    format = chat_format()
    policy = Dictated(format, *["junk", step(1), step(-1), step(5)] * 2)
    [episode] = play(Walk, policy, candidates=4)
    assert (episode.stop, episode.turns, episode.reward.success) == ("finished", 2, True)
    assert [message.content for message in episode.messages[2:]] == [step(1), "At 1.", step(1), "At 2."]
    sampled = sampled_contexts(episode)
    assert [span.reward for _, span in sampled] == [-2, 0, None, 2] * 2
    assert [span.parent for _, span in sampled] == [0] * 4 + [5] * 4
    assert [context for context, _ in sampled] == policy.prompts
    assert re.findall(r"Reach 2|Start|At \d|action", format.decode(policy.prompts[-1])) == ["Reach 2", "At 1"]
    assert episode.reward.metrics == {"unscored_moves": 0.25, "move_reward": 0}
    changes = [change for event in episode.trace for change in event.changes]
    assert changes == [
        {"rewards": [-2, 0, None, 2]},
        {"place": 1},
        {"rewards": [-2, 0, None, 2]},
        {"place": 2},
    ]


def test_calls_and_messages_of_rejected_candidates_leave_no_mark():
    policy = Dictated(chat_format(), *["call pay(9)", "Sure?", "Bye."], *["call pay(5)", "Sure?", "Bye."] * 2)
    [episode] = play(Till, policy, candidates=3)
    said = [message.content for message in episode.messages]
    assert said == ["Go.", "Sure?", "Heard 1.", "", "Paid 5.", "Bye."]
    assert ([each.arguments for each in episode.calls], episode.answer) == ([{"amount": 5}], "Bye.")
    assert [context for context, _ in sampled_contexts(episode)] == policy.prompts
    assert [span.parent for span in episode.spans if not span.sampled] == [None, 3, 7]


def test_ties_are_broken_uniformly_and_repeatably():
    def first_replies():
        policy = in_turn(*(f"{name} {step(1)}" for name in "abc"), step(-1))
        with OpenEnvironment(Walk) as opened:
            runner = Runner(opened, policy, Limits(candidates=4, max_turns=1), concurrency=1)
            return [
                each.last_reply.content[0] for each in runner.play(plan_rollouts(opened.tasks("dev"), 45, 0))
            ]

    chosen = first_replies()
    assert chosen == first_replies()
    assert sorted(Counter(chosen)) == ["a", "b", "c"]
    assert min(Counter(chosen).values()) >= 8


def test_an_oracle_out_of_budget_gives_no_reward_and_says_so():
    [episode] = play(Walk, Dictated(chat_format(), step(2)), candidates=2)
    assert [span.reward for span in episode.spans] == [None] * 3
    assert (episode.reward.success, episode.reward.metrics) == (True, {"unscored_moves": 1})


@pytest.mark.parametrize("verdict", [float("nan"), "good"])
def test_a_reward_that_is_no_number_is_a_failure(verdict):
    class Broken(Walk):
        def score_move(self, episode, before):
            return verdict

    [episode] = play(Broken, in_turn(step(1)), candidates=2)
    assert (episode.stop, episode.reward) == ("environment_error", None)
    assert "return a finite number" in episode.error


def test_one_candidate_and_demonstrations_never_ask_the_oracle():
    class Unasked(Walk):
        def score_move(self, episode, before):
            raise AssertionError

    [alone] = play(Unasked, ScriptedPolicy([step(-1), step(3)]))
    [shown] = play(Unasked, Demonstrator(chat_format()), candidates=4)
    assert alone.reward == shown.reward == Reward(value=1, success=True)
    assert [span.sampled for span in shown.spans] == [False, True] * 2
    measured = evaluate(Unasked, ScriptedPolicy([step(-1), step(3)]), limits={"candidates": 4})
    assert (measured.errors, measured.success_rate) == (0, 1)


def test_candidates_without_an_oracle_are_refused():
    with pytest.raises(OutriderError, match="need an oracle, and Echo has no score_move, save_state"):
        play(Echo, ScriptedPolicy(["7"]), candidates=2)


def test_only_a_setting_in_use_joins_a_run_s_identity():
    assert Limits(candidates=4).identity() == Limits().identity() | {"candidates": 4}
    assert Limits(candidates=4).unaided().identity() == Limits().identity()


def test_the_engine_samples_distinct_candidates_repeatably_and_gets_its_places_back(tiny):
    engine = Engine(with_random_adapter(tiny("llama")), patience=60)
    first, second = (play(Till, engine, samples=2, candidates=3, max_reply_tokens=4) for _ in range(2))
    assert [episode.spans for episode in first] == [episode.spans for episode in second]
    assert len({tuple(span.ids) for episode in first for span in episode.spans[1:4]}) == 6
    assert engine._in_flight == 0
