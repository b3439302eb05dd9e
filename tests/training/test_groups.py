"""Choosing tasks and refilling, against a source whose success rates are known."""

import random
from collections import Counter
from itertools import pairwise
from statistics import fmean

import pytest

from outrider import Episode, Reward, Task
from outrider.training.advantages import group_advantages, has_signal
from outrider.training.budget import learning_rate
from outrider.training.config import TrainConfig
from outrider.training.groups import GroupCollector
from outrider.training.state import TaskMemory, TrainState
from outrider.training.task_samplers import PromptVectors

RATES = {"Who signed": 1.0, "Which law governs": 1.0, "What notice ends": 0.5, "How large is the cap in": 0.0}


def make_tasks(count):
    return [
        Task(id=str(n), prompt=f"{start} the lease number {n}?", hidden={"rate": RATES[start]})
        for n in range(count)
        for start in [list(RATES)[n % 4]]
    ]


class Coins:
    def __init__(self, error=None):
        self.error = error

    def sample(self, split, tasks, samples, temperature, step, on_episode):
        for task in tasks:
            for sample in reversed(range(samples)):
                won = random.Random(f"{task.id} {step} {sample}").random() < task.hidden["rate"]
                reward = None if self.error else Reward(value=won, success=won)
                on_episode(Episode(task_id=task.id, sample=sample, reward=reward, error=self.error))


def collect(tasks, steps, memory=None, first=1, source=None, **rl):
    collector, harvests = GroupCollector(source or Coins(), tasks, TrainConfig.load({"rl": rl})), []
    for step in range(first, first + steps):
        harvests.append(collector.collect(step, harvests[-1].memory if harvests else memory or TaskMemory()))
    return harvests


def ids(harvest):
    return [group[0].task_id for group in harvest.groups]


def signals(harvest):
    return [has_signal(group, TrainConfig().rl) for group in harvest.groups]


def test_uniform_sampling_covers_every_task_before_it_repeats_one():
    played = [id for harvest in collect(make_tasks(20), 4, tasks_per_step=5) for id in ids(harvest)]
    assert sorted(map(int, played)) == list(range(20))


def test_leeps_goes_on_with_fewer_tasks():
    memory = collect(make_tasks(40), 3, task_sampler="leeps")[-1].memory
    [harvest] = collect(make_tasks(8), 1, memory, first=9, task_sampler="leeps")
    assert sorted(map(int, ids(harvest))) == list(range(8))


def test_leeps_finds_signal_and_new_tasks_that_have_it():
    uniform, leeps = (collect(make_tasks(600), 40, task_sampler=name) for name in ("uniform", "leeps"))
    assert fmean(each for harvest in uniform for each in signals(harvest)) < 0.33
    assert fmean(each for harvest in leeps for each in signals(harvest)) > 0.6
    metrics, visits = leeps[-1].metrics, leeps[-1].memory.visits
    assert metrics["exploit_ratio"] > 0.9 > metrics["explore_ratio"]
    assert metrics["tried"] == len({id for harvest in leeps for id in ids(harvest)}) / 600
    # A quarter of all tasks are of the kind that has signal.
    assert fmean(int(id) % 4 == 2 for id in visits) > 0.4


def test_a_task_with_signal_rests_between_visits():
    steps = {}
    for step, harvest in enumerate(collect(make_tasks(200), 30, task_sampler="leeps", rest=4, refill=1)):
        for id, signal in zip(ids(harvest), signals(harvest), strict=True):
            steps.setdefault(id, []).append((step, signal))
    waits = [
        later - step for each in steps.values() for (step, signal), (later, _) in pairwise(each) if signal
    ]
    assert min(waits) == 5


@pytest.mark.parametrize("sampler", ["uniform", "leeps"])
def test_a_sampler_goes_on_from_its_saved_memory(sampler):
    tasks = make_tasks(50)
    whole = collect(tasks, 12, task_sampler=sampler, refill=2)
    saved = TaskMemory.model_validate_json(whole[5].memory.model_dump_json())
    assert collect(tasks, 6, saved, first=7, task_sampler=sampler, refill=2) == whole[6:]


@pytest.mark.parametrize("sampler", ["uniform", "leeps"])
@pytest.mark.parametrize("count", [1, 3, 9, 200])
def test_refill_ends_with_enough_signal_or_no_rounds_or_no_tasks(sampler, count):
    for harvest in collect(make_tasks(count), 10, task_sampler=sampler, refill=3, tasks_per_step=4):
        assert max(Counter(ids(harvest)).values()) == 1
        assert sum(signals(harvest)) >= 4 or harvest.metrics["rounds"] == 4 or len(harvest.groups) == count
        assert len(harvest.groups) <= 16
        assert all([episode.sample for episode in group] == list(range(4)) for group in harvest.groups)


def test_there_is_no_refill_when_all_have_signal_or_all_fail():
    mixed = make_tasks(80)[2::4]
    assert collect(mixed, 1, refill=3, group_size=32)[0].metrics == {"groups": 16, "rounds": 1}
    assert collect(mixed, 1, refill=3, source=Coins("down"))[0].metrics == {"groups": 16, "rounds": 1}


def test_rewards_within_the_least_spread_count_as_equal():
    assert group_advantages([1.1, 1.0, None], False, min_spread=0.1) == [0, 0, None]
    assert group_advantages([1.2, 1.0], False, min_spread=0.1) == pytest.approx([0.1, -0.1])


def test_prompts_are_near_when_they_share_rare_words():
    prompts = ["The red fox.", "the RED hen", "The blue whale", "The", "The 合同期限", "The 合同金额"]
    vectors = PromptVectors([Task(id=str(n), prompt=prompt) for n, prompt in enumerate(prompts)])
    fox, contract = vectors.cosines(["0", "4"], list("012345"))
    assert fox[[0, 2, 3]] == pytest.approx([1, 0, 0])
    assert min(fox[1], contract[5]) > 0.25


@pytest.mark.parametrize(
    ("budget", "state", "share"),
    [
        ({"steps": 10}, {}, 1 / 3),
        ({"steps": 10}, {"steps": 9, "updates": 9}, 0.1),
        ({"steps": 10, "tokens": 900}, {"steps": 2, "updates": 2, "trained_tokens": 800}, 0.25),
        ({"steps": 4, "minutes": 1}, {"steps": 2, "updates": 2, "seconds": 59}, 0.5),
        ({"minutes": 1}, {"updates": 5, "warm_start_seconds": 20, "seconds": 50}, 0.25),
    ],
)
def test_the_linear_rate_follows_the_nearest_budget(budget, state, share):
    state = TrainState(**{"warm_start_tokens": 500, "trained_tokens": 500} | state)
    linear = TrainConfig.load({"budget": budget, "rl.learning_rate": 1e-4})
    assert learning_rate(linear, state) == pytest.approx(1e-4 * share)
    assert learning_rate(TrainConfig.load(linear, {"rl.schedule": "constant"}), state) == 1e-4
