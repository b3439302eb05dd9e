"""The real OpenEnv, beside its own client and harness."""

import json
import subprocess

import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support.guests import PROGRAMS, play, venv, watched_sockets
from support.playing import call

from outrider import OutriderError, Task
from outrider.envs.guest import task_key
from outrider.envs.openenv import OpenEnv
from outrider.rollouts.loading import OpenEnvironment

RIGHT, LEFT = {"direction": "right"}, {"direction": "left"}
WALKS = [[RIGHT, RIGHT], [LEFT, RIGHT | {"steps": 4}], [LEFT]]
PURCHASES = [{"type": "call_tool", "tool_name": "buy", "arguments": {"count": count}} for count in (1, 3)]


@pytest.fixture(scope="module")
def walk(tmp_path_factory):
    options = {"venv": venv("openenv"), "path": PROGRAMS / "openenv_kinds.py", "processes": 3}
    with watched_sockets(tmp_path_factory.mktemp("walk")) as sockets:
        opened = OpenEnvironment(OpenEnv, options)
    with opened:
        opened.sockets = sockets
        yield opened


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    with watched_sockets(tmp_path_factory.mktemp("shop")) as sockets, pytest.MonkeyPatch.context() as patch:
        patch.chdir(PROGRAMS)
        opened = OpenEnvironment(OpenEnv, {"venv": venv("openenv"), "app": "openenv_kinds:shop", "count": 20})
    with opened:
        opened.sockets = sockets
        yield opened


@pytest.fixture(scope="module")
def theirs():
    """The rewards of OpenEnv's harness, and the URL of its server, which has room for one session."""
    plays = [["app", {"split": "test", "index": index}, moves] for index, moves in enumerate(WALKS)]
    plays.append(["shop", {"seed": 0}, PURCHASES])
    command = [venv("openenv") / "bin/python", PROGRAMS / "openenv_kinds.py", json.dumps(plays)]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            yield json.loads(process.stdout.readline())
        finally:
            process.kill()


def acts(*moves):
    return [*(call("act", **move) for move in moves), "Done."]


def first(opened, script):
    return play(opened, opened.tasks("test")[:1], script)[0]


def test_rewards_are_those_of_its_own_harness(walk, shop, theirs):
    pairs = zip(walk.tasks("test"), WALKS, strict=True)
    episodes = [play(walk, [task], acts(*moves))[0] for task, moves in pairs]
    episodes.append(first(shop, [call("buy", count=1), call("buy", count=3), "Done."]))
    assert [episode.reward.value for episode in episodes] == theirs["rewards"] == [1, 1, -0.25, 0.8]
    assert [episode.stop for episode in episodes] == ["finished", "finished", "answered", "answered"]
    assert episodes[0].messages[0].content == '{"position": 0, "goal": 2}'
    assert [message.content for message in episodes[3].messages[2::2]] == ["You have 6.", "You have 8."]
    assert "Shop" in episodes[3].messages[0].content
    # urllib3 binds this on import, to see whether there is IPv6.
    assert walk.sockets() | shop.sockets() <= {("socket.bind", "::1")}


def test_rewards_can_be_summed_and_fields_chosen(walk, monkeypatch):
    monkeypatch.setattr(walk, "given", walk.given | {"reward": "sum", "show": ["goal"]})
    episode = first(walk, acts(RIGHT, RIGHT))
    assert (episode.reward.value, episode.messages[0].content) == (0.75, '{"goal": 2}')


def test_episodes_take_turns_at_servers_with_room_for_one(walk, theirs):
    with OpenEnvironment(OpenEnv, {"server": theirs["url"]}) as remote:
        for opened in walk, remote:
            episodes = play(opened, opened.tasks("test")[:1], acts(RIGHT, RIGHT), samples=8)
            assert [episode.reward.value for episode in episodes] == [1] * 8
    assert 2 <= len(psutil.Process(walk.prototype._servers._guest._process.pid).children()) <= 3


def test_the_models_mistakes_are_text(walk, shop):
    episode = first(walk, acts({"direction": "up"}, {}, RIGHT | {"speed": 1}, RIGHT | {"steps": 2}))
    assert episode.reward.success
    errors = [message.content.split(": ")[:2] for message in episode.messages[2:8:2]]
    assert errors == [["Error", "direction"], ["Error", "direction"], ["Error", "speed"]]
    episode = first(shop, [call("buy", count=-1), call("buy", count="many"), call("buy"), "Done."])
    assert episode.reward.value == 0
    assert all(message.content.startswith("Error: ") for message in episode.messages[2::2])


@pytest.mark.parametrize(("steps", "cause"), [(13, "simulator is down"), (14, "position"), (15, "hung up")])
def test_a_failure_is_an_error_and_spoils_no_other_episode(walk, steps, cause):
    episode = first(walk, acts(RIGHT | {"steps": steps}))
    assert episode.reward is None
    assert cause in episode.error
    assert first(walk, acts(RIGHT, RIGHT)).reward.success


def test_a_crash_is_text_only_when_asked(walk, shop, monkeypatch):
    cases = (walk, acts(RIGHT | {"steps": 13}), "is down"), (shop, [call("buy", count=0), "Done."], "by zero")
    for opened, script, cause in cases:
        assert cause in first(opened, script).error
        monkeypatch.setitem(opened.given, "step_crash", "text")
        assert cause in first(opened, script).messages[2].content


def test_tasks_are_the_environments_own_or_else_seeds(walk, shop):
    assert [len(walk.tasks(split)) for split in ("train", "dev", "test")] == [9, 1, 3]
    seeds = [task.hidden["reset"]["seed"] for split in ("train", "dev", "test") for task in shop.tasks(split)]
    assert sorted(seeds) == [*range(20)]


@given(
    st.dictionaries(
        st.sampled_from(["train", "dev", "test"]), st.lists(st.integers(0, 30), min_size=1), min_size=1
    )
)
def test_no_task_that_is_trained_on_is_held_out(numbers):
    environment = OpenEnv()
    tasks = {
        split: [Task(id=f"{split}-{at}", prompt=str(number)) for at, number in enumerate(each)]
        for split, each in numbers.items()
    }
    environment._divide(tasks)
    train, dev, test = ({*map(task_key, environment.tasks(split))} for split in ("train", "dev", "test"))
    assert not train & (dev | test)
    assert train | dev | test == {task_key(task) for each in tasks.values() for task in each}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({}, "needs one of -o path"),
        ({"path": PROGRAMS}, "a folder that holds openenv.yaml"),
        ({"path": PROGRAMS / "openenv_kinds.py"}, "pip install openenv`, and add -o venv="),
        ({"server": "nowhere"}, "/schema gave no answer"),
    ],
)
def test_a_wrong_start_names_its_cause(options, cause):
    with pytest.raises(OutriderError, match=cause):
        OpenEnvironment(OpenEnv, options)
