"""Real Ray, started once. test_cluster.py runs these in a network namespace, and they run nowhere else."""

import json
import os
import shutil
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest
from support.chat_server import chat_server, completion
from support.colours import SETTINGS, Colours
from support.command import outrider as command
from support.namespace import can_sandbox, is_isolated
from support.playing import call
from support.serving import serving, until

from outrider import Endpoint, ScriptedPolicy, read_episodes, train
from outrider.inference.judge import EndpointJudge
from outrider.inference.scripted import Demonstrator
from outrider.rollouts.cluster import Cluster, open_workers
from outrider.rollouts.cluster.startup import connect_to_ray
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts

pytestmark = pytest.mark.skipif(not is_isolated(), reason="Ray starts only in a network namespace")

WORLD = """
import os
from pathlib import Path

from outrider import Environment, Reward, Task, tool
from world_facts import Secret

class World(Environment):
    count: int = 6
    fatal: str = ""
    marks: str = ""

    def tasks(self, split):
        return [Task(id=str(n), prompt=f"Task {n}", hidden={"n": Secret(n).n}) for n in range(self.count)]

    @tool
    def locate(self) -> str:
        if self.task.id == self.fatal:
            os._exit(1)
        return f"{os.getppid()} {__file__}"

    def teardown(self):
        if self.marks:
            Path(self.marks, self.task.id).touch()

    async def score(self, episode):
        holds = await self.judge.holds("It is seven.", answer=episode.answer) if self.judge else True
        return Reward(value=self.task.hidden["n"], success=holds)
"""


@pytest.fixture(scope="module")
def ray():
    with connect_to_ray(Cluster(address="local", workers=1)) as ray:
        yield ray


@pytest.fixture
def world(tmp_path):
    (folder := tmp_path / "code").mkdir()
    (folder / "world.py").write_text(WORLD)
    (folder / "world_facts.py").write_text("import collections\nSecret = collections.namedtuple('S', 'n')")
    sys.modules.pop("world_facts", None)
    yield f"{folder}/world.py:World"
    with suppress(ValueError):
        sys.path.remove(str(folder))


def locate_then_seven(body):
    return completion("7") if body["messages"][-1]["role"] == "tool" else completion(calls=[("locate", "{}")])


def test_a_training_on_workers_has_the_episodes_of_a_local_one(ray, colour_model, tmp_path):
    class Sure(Colours):
        needs_logprobs = True

        async def score(self, episode):
            [sureness] = await self.logprobs(episode.messages[:1], "red;")
            return super().score(episode).model_copy(update={"metrics": {"sureness": sureness}})

    config = SETTINGS | {"budget": {"steps": 2}, "dev": {"tasks": 4}}
    train(Sure, colour_model, out=tmp_path / "here", config=config)
    train(Sure, colour_model, out=tmp_path / "there", config=config | {"ray": {"address": "local"}})
    here, there = (list(read_episodes(tmp_path / run, "rl")) for run in ("here", "there"))
    assert len({span.version for episode in there for span in episode.spans if span.sampled}) == 2
    for ours, theirs in zip(here, there, strict=True):
        assert (ours.messages, ours.reward.value) == (theirs.messages, theirs.reward.value)
        assert theirs.reward.metrics == pytest.approx(ours.reward.metrics, abs=1e-3)
        for span, other in zip(ours.spans, theirs.spans, strict=True):
            assert (span.ids, span.version) == (other.ids, other.version)
            assert other.logprobs == (span.logprobs and pytest.approx(span.logprobs, abs=1e-3))


def test_indexes_sandboxes_and_a_users_file_run_on_workers_that_bind_loopback(ray, world, tmp_path):
    limits, names = Limits(), ["search", *(["code"] if can_sandbox() else [])]
    with ExitStack() as stack:
        judge = stack.enter_context(chat_server(lambda body: completion("yes")))
        grader = EndpointJudge(Endpoint("j", judge.url))
        own = stack.enter_context(OpenEnvironment(world, {"marks": str(tmp_path)}, grader))
        installed = [stack.enter_context(OpenEnvironment(name)) for name in names]
        workers = stack.enter_context(open_workers(Cluster(address="local"), [own, *installed], limits, 16))
        for opened in installed:
            # The search script gives up on some questions.
            jobs = ([each] for each in plan_rollouts(opened.tasks("train", 8), 1, seed=0))
            job = next(each for each in jobs if Runner(opened, Demonstrator(), limits).play(each)[0].reward)
            [ours], [theirs] = (
                Runner(opened, Demonstrator(), limits, workers=where).play(job) for where in (None, workers)
            )
            assert theirs.reward.success
            assert (ours.calls, ours.answer, ours.reward.value) == (
                theirs.calls,
                theirs.answer,
                theirs.reward.value,
            )

        runner = Runner(own, ScriptedPolicy([call("locate"), "7"]), limits, workers=workers)
        episodes = runner.play(jobs := plan_rollouts(own.tasks("test"), 1, seed=0))
        assert [(each.reward.value, each.reward.success) for each in episodes] == [
            (n, True) for n in range(6)
        ]
        assert own.judge.endpoint.budget.spent == 100 * len(judge.bodies) == 600
        assert int(episodes[0].messages[2].content.split()[0]) != os.getppid()

        for mark in (marks := [tmp_path / str(number) for number in range(6)]):
            mark.unlink()
        with pytest.raises(ZeroDivisionError):
            runner.stream(jobs, lambda episode: 1 / 0)
        assert all(mark.exists() for mark in marks)

        listening = [each.laddr.ip for each in psutil.net_connections() if each.status == "LISTEN"]
        assert len(listening) > 4
        assert all(ip_address(ip.removeprefix("::ffff:")).is_loopback for ip in listening), listening
        assert not [each for each in psutil.Process().children(True) if "dashboard.py" in str(each.cmdline())]


def test_the_command_joins_and_an_episode_that_kills_its_worker_fails_alone(ray, world, tmp_path):
    def forget_the_code(body):
        shutil.rmtree(tmp_path / "code", ignore_errors=True)
        return locate_then_seven(body)

    with chat_server(forget_the_code) as chat:
        result = command(
            *("eval", world, "-o", "fatal=2", "--model", "m", "--base-url", chat.url),
            *("--out", tmp_path / "run", "--ray", ray.get_runtime_context().gcs_address, "--json"),
        )
    summary = json.loads(result.stdout)
    assert (result.returncode, summary["episodes"], summary["errors"]) == (3, 6, 1)
    episodes = list(read_episodes(tmp_path / "run"))
    assert "its Ray worker was lost 3 times" in episodes.pop(2).error
    assert [episode.reward.value for episode in episodes] == [0, 1, 3, 4, 5]
    assert any("outrider-code-" in episode.messages[2].content for episode in episodes)


def test_a_job_delivers_each_episode_once_though_a_node_is_killed_midway(ray, world, tmp_path):
    address, go_on, held = ray.get_runtime_context().gcs_address, threading.Event(), []
    # A node that joins takes the default route's address, and looks for the head there too.
    subprocess.run(["ip", "route", "replace", "default", "dev", "lo", "src", "127.0.0.1"], check=True)
    node = subprocess.Popen(
        [
            *(Path(sys.executable).with_name("ray"), "start", "--address", address, "--block"),
            *("--num-cpus=1", f"--object-store-memory={80 << 20}", "--disable-usage-stats"),
        ],
        env=os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"},
    )
    until(lambda: time.sleep(0.2) or node.poll() is not None or ray.cluster_resources()["CPU"] == 2, 300)
    assert node.poll() is None

    def hold_midway(body):
        last = body["messages"][-1]
        if last["role"] == "tool" and is_armed and int(body["messages"][0]["content"].split()[1]) >= 10:
            held.append(int(last["content"].split()[0]))
            go_on.wait(300)
        return locate_then_seven(body)

    def raylets(episodes):
        return {int(episode.messages[2].content.split()[0]) for episode in episodes}

    is_armed, settings = False, {"ray": {"address": address, "slots": 4}, "run_slots": 8, "setup_slots": 2}
    with (
        chat_server(hold_midway) as chat,
        serving(tmp_path / "state", world, chat=chat, settings=settings, options={"count": 30}) as service,
    ):
        client = service.client
        until(lambda: len(raylets(client.episodes(client.submit("World", limit=8)))) == 2, 300)
        is_armed, job = True, client.submit("World", samples=2)
        until(lambda: len(held) == 8 and client.status(job).finished >= 12)
        doomed = [psutil.Process(node.pid), *psutil.Process(node.pid).children(recursive=True)]
        assert sum(raylet in {process.pid for process in doomed} for raylet in held) == 4
        for process in doomed:
            with suppress(psutil.NoSuchProcess):
                process.kill()
        node.wait()
        go_on.set()
        episodes = list(client.episodes(job))
        assert sorted((int(each.task_id), each.sample, each.reward.value) for each in episodes) == [
            (task, sample, task) for task in range(30) for sample in range(2)
        ]
        assert {len(episode.messages) for episode in episodes} == {4}
        assert len(raylets(episodes)) == 2
        assert client.status(job).finished == 60
        assert [backend["episodes"] for backend in service.http.get("/v1/backends").json()] == [0]
