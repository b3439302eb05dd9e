"""Training on other samplers than the trainer's own weights, in step with them and ahead."""

import asyncio
import shutil
import threading
import time
from collections import Counter

import pytest
from support.colours import SETTINGS, Colours
from support.engine_servers import STAND_INS, VllmServer, merged
from support.models import assert_close, byte_tokenizer, stock_logprobs, with_random_adapter
from support.pools import generate, open_pool, publish, until
from support.serving import serving

from outrider import OutriderError, Reward, read_episodes, train
from outrider.inference.policy import Sampling
from outrider.inference.pool import routing
from outrider.inference.pool.backends import BackendSpec
from outrider.rollouts.event_loop import run_to_end
from outrider.runs.store import Run
from outrider.training import grpo
from outrider.training.config import TrainConfig

SMALL = {"rl": {"tasks_per_step": 2, "group_size": 2}, "dev.tasks": 0, "budget.steps": 3}


class Varied(Colours):
    """Every group has signal."""

    def score(self, episode):
        return Reward(value=self.rollout.sample)


@pytest.fixture
def run(colour_model, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *_: None)
    monkeypatch.setattr("outrider.training.pool_sampler._REPLIES", 2)

    def run(settings, environment=Varied, **arguments):
        config = TrainConfig.load(SETTINGS, SMALL, settings)
        return train(environment, colour_model, out=tmp_path / "run", config=config, **arguments)

    return run


def on(*servers, kind="vllm"):
    return {"sampler": {"kind": kind, "urls": [server.url for server in servers]}}


def versions(folder, step):
    episodes = read_episodes(folder, "rl", step)
    return {span.version for episode in episodes for span in episode.spans if span.sampled}


@pytest.mark.parametrize("kind", STAND_INS)
def test_fault_13_every_version_reaches_every_server(run, colour_model, tmp_path, kind):
    (shared := tmp_path / "shared").mkdir()
    (shared / "someone else's").touch()
    with STAND_INS[kind](colour_model) as first, STAND_INS[kind](colour_model) as second:
        urls = f"{first.url}, {second.url.replace('//', '//user:hush@')}"
        run({"sampler": {"kind": kind, "urls": urls, "folder": shared}})
        assert not first.adapters
    assert [versions(tmp_path / "run", step) for step in (1, 2, 3)] == [{0}, {1}, {2}]
    assert all(step["gap"] < 1e-4 for step in Run(tmp_path / "run").metrics())
    for server in first, second:
        assert len({body["cache_salt"] for body in server.bodies}) == 3
    assert "hush" not in (tmp_path / "run/run.json").read_text()
    assert [path.name for path in shared.iterdir()] == ["someone else's"]


def test_fault_13_a_server_that_ignores_the_adapter_stops_the_training(run, colour_model, tmp_path):
    class Deaf(VllmServer):
        def load(self, body):
            self.adapters[body["lora_name"]] = self.model
            return 200, "Success"

    with Deaf(colour_model) as server, pytest.raises(OutriderError, match="does not serve version 1"):
        run(on(server) | {"rl.learning_rate": 0.05})
    assert len(Run(tmp_path / "run").metrics()) == 1


def test_a_server_with_another_tokenizer_or_raw_logprobs_is_refused_at_the_start(run, colour_model, tmp_path):
    with VllmServer(colour_model) as server:
        with pytest.raises(OutriderError, match="processed_logprobs"):
            run(on(server) | {"rl.temperature": 0.7})
        server.tokenizer = byte_tokenizer(None)
        with pytest.raises(OutriderError, match="has another tokenizer"):
            run(on(server))
    assert not (tmp_path / "run/checkpoints").exists()


@pytest.mark.parametrize("kind", STAND_INS)
def test_a_whole_model_reaches_a_server_and_again_after_its_restart(tiny, tmp_path, kind, monkeypatch):
    monkeypatch.setattr(routing, "TICK", 0.01)
    with_random_adapter(tiny()).save_adapter(tmp_path / "adapter")
    server, prompt = STAND_INS[kind](tiny()), list(range(20))
    with server, open_pool(tiny(), {"kind": kind, "url": server.url}) as pool:
        tuned = merged(server.model, tmp_path / "adapter")
        tuned.save_pretrained(tmp_path / "versions/1")
        publish(pool, 1, tmp_path / "versions/1")
        replies = [generate(pool, prompt)]
        with open_pool(tiny()) as resumed:
            shutil.copytree(tmp_path / "versions/1", tmp_path / "versions/2")
            publish(resumed, 2, tmp_path / "versions/2")
            assert run_to_end(resumed.add(BackendSpec(kind=kind, url=server.url))).state == "ready"
        server.__exit__()
        with pool.lease() as policy:

            async def across_a_restart():
                call = asyncio.create_task(policy.generate(prompt, Sampling(1.0, 6)))
                await until(lambda: pool.statuses()[0].state == "dead")
                await asyncio.to_thread(server.__enter__)
                return await call

            replies.append(run_to_end(across_a_restart()))
    for reply in replies:
        assert_close(reply.logprobs, stock_logprobs(tuned, prompt + reply.ids, len(prompt)))


@pytest.mark.parametrize("sampler", ["embedded", "vllm", "service"])
def test_sampling_overlaps_the_update_and_stays_within_its_lag(
    run, colour_model, tmp_path, monkeypatch, sampler
):
    begun = [threading.Event() for _ in range(7)]

    class Watched(Varied):
        def score(self, episode):
            begun[self.rollout.step].set()
            return super().score(episode)

    def slow_update(model, *arguments, update=grpo.update):
        step = model.version + 1
        assert begun[min(step + 2, 5)].wait(120)
        assert not any(event.is_set() for event in begun[step + 3 :])
        return update(model, *arguments)

    monkeypatch.setattr(grpo, "update", slow_update)
    settings = {"rl.max_lag": 2, "rl.refill": 1, "budget.steps": 5}
    if sampler == "service":
        with serving(tmp_path / "state", Watched, model=colour_model) as service:
            run(settings, Watched, service=service.client)
    else:
        with VllmServer(colour_model) as server:
            run(settings | (on(server) if sampler == "vllm" else {}), Watched)
    steps = Run(tmp_path / "run").metrics()
    assert [step["lag"] for step in steps] == [0, 1, 2, 2, 2]
    assert (steps[0]["gap"] < 1e-4 < steps[-1]["drift"], steps[-1]["gap"]) == (True, None)
    assert not begun[6].is_set()


def test_fault_14_a_task_in_flight_at_a_kill_is_trained_exactly_once(run, tmp_path, monkeypatch):
    in_flight, torn_down, hanging = set(), set(), threading.Event()

    class Slow(Varied):
        async def setup(self):
            if self.rollout.step == 4 and not hanging.is_set():
                in_flight.add((self.task.id, self.rollout.sample))
                if len(in_flight) == 10:
                    hanging.set()
                await asyncio.sleep(3600)

        def teardown(self):
            torn_down.add((self.task.id, self.rollout.sample))

    def die_in_the_third(model, *arguments, update=grpo.update):
        if model.version == 2:
            assert hanging.wait(120)
            raise KeyboardInterrupt
        return update(model, *arguments)

    settings = {"rl": {"max_lag": 2, "tasks_per_step": 5}, "budget.steps": 8}
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(grpo, "update", die_in_the_third)
        run(settings, Slow)
    assert in_flight <= torn_down
    assert run(settings, Slow).updates == 8
    trained = Counter(episode.task_id for episode in read_episodes(tmp_path / "run"))
    assert trained == {f"train{number}": 2 for number in range(40)}
    assert {(each.task_id, each.sample) for each in read_episodes(tmp_path / "run", "rl", 4)} == in_flight
    # Sampling waited for the restore.
    assert versions(tmp_path / "run", 3) == {2}


def test_fault_18_a_constant_reward_stops_an_asynchronous_training(run):
    class Constant(Colours):
        def score(self, episode):
            return Reward(value=0.7)

    state = run({"rl": {"max_lag": 2, "refill": 2, "patience": 2}, "budget.steps": 1000}, Constant)
    assert (state.stop, state.steps, state.updates) == ("no_signal", 2, 0)


@pytest.mark.parametrize("max_lag", [0, 1])
def test_fault_18_a_slow_push_of_weights_loses_no_sample(run, colour_model, tmp_path, max_lag):
    class Slow(VllmServer):
        def load(self, body):
            time.sleep(0.2)
            return super().load(body)

    with Slow(colour_model) as server:
        assert run(on(server) | {"rl.max_lag": max_lag, "budget.steps": 2}).updates == 2
    assert all(step["episodes"] == 4 and step["lag"] <= max_lag for step in Run(tmp_path / "run").metrics())


def test_fault_18_a_killed_server_is_an_error_and_the_run_resumes(run, colour_model, tmp_path, monkeypatch):
    monkeypatch.setattr(routing, "TICK", 0.01)
    monkeypatch.setattr(routing, "OUTAGE_SECONDS", 0.2)

    def kill_the_server(*arguments, update=grpo.update):
        server.__exit__()
        return update(*arguments)

    with VllmServer(colour_model) as server, monkeypatch.context() as patch:
        patch.setattr(grpo, "update", kill_the_server)
        with pytest.raises(OutriderError, match="no sampler is answering"):
            run(on(server) | {"rl.max_lag": 1})
    # The sampler and the lag are no part of a run's identity.
    assert run({}).updates == 3
    assert not any(episode.error for episode in read_episodes(tmp_path / "run"))
