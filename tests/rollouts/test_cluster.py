"""Workers on Ray. Whatever starts Ray is in cluster_cases.py, which runs in a network namespace."""

import asyncio
import os
import pickle
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from types import SimpleNamespace

import pytest
from support.chat_server import chat_server
from support.in_process import invoke
from support.namespace import isolating_prefix
from support.playing import Echo
from support.serving import free_port

from outrider import OutriderError, ScriptedPolicy, evaluate
from outrider.rollouts.cluster import driver, startup
from outrider.rollouts.cluster.channel import Channel, ChannelLostError
from outrider.rollouts.cluster.worker import PackedEnvironment, RemoteClock
from outrider.rollouts.loading import OpenEnvironment


def test_on_two_real_nodes():
    pytest.importorskip("ray")
    if not (apart := isolating_prefix()):
        pytest.skip("can't make a network namespace")
    cases = Path(__file__).with_name("cluster_cases.py")
    # Short, since Ray's sockets live there. Ray keeps its token under the home folder.
    with TemporaryDirectory(prefix="ray") as home:
        result = subprocess.run(
            [*apart, sys.executable, "-m", "pytest", "-q", "--durations=9", "-p", "no:cacheprovider", cases],
            env=os.environ | {"HOME": home, "RAY_TMPDIR": home, "PYTEST_ADDOPTS": ""},
            capture_output=True,
            text=True,
            timeout=1200,
        )
    print(result.stdout)
    assert result.returncode == 0, result.stderr


def test_an_unreachable_cluster_is_refused_before_ray_or_a_model_is_loaded(tmp_path, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setattr("ray.init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setattr(startup, "REACH_SECONDS", 0.5)
    with pytest.raises(OutriderError, match=r"can't reach Ray at 127.0.0.1:\d+ .*refused.*ray start --head"):
        evaluate(Echo, "no/such-model", tmp_path, ray=f"127.0.0.1:{free_port()}")
    with chat_server(print) as server, pytest.raises(OutriderError, match="does not answer as Ray's head"):
        evaluate(Echo, "no/such-model", tmp_path, ray=server.url.split("/")[2])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("address", ["", "auto", "head", "ray://head:10001", "head:99999", "a@b:1", "[::1"])
def test_an_address_that_names_no_head_is_refused(address):
    with pytest.raises(OutriderError, match="give `local` or the head's HOST:PORT"):
        startup.Cluster.read(address)


def test_sizes_need_a_cluster_and_a_missing_ray_names_the_extra(tmp_path, monkeypatch):
    with pytest.raises(OutriderError, match="need --ray"):
        invoke("eval", "math", "--out", tmp_path, "--ray-workers", 2)
    with pytest.raises(OutriderError, match=r"slots: .* greater than or equal to 1"):
        startup.Cluster.read("local", slots=0)
    monkeypatch.setattr(startup, "find_spec", lambda name: None)
    with pytest.raises(OutriderError, match=r"pip install '.\[ray\]'"):
        evaluate(Echo, ScriptedPolicy(["7"]), ray=f"127.0.0.1:{free_port()}")


class Reading(Echo):
    notes: Path = Path()


def test_a_worker_with_other_data_refuses_to_play(tmp_path):
    (notes := tmp_path / "notes").write_text("the driver's")
    with OpenEnvironment(Reading, {"notes": notes}) as opened:
        packed = replace(PackedEnvironment.of(opened, pickle.dumps), code=None, import_path=[])
    assert packed.open(None).options["notes"] == notes
    notes.write_text("the worker's")
    with pytest.raises(OutriderError, match="has a different option notes there"):
        packed.open(None)


def test_a_cancelled_call_waits_for_its_clean_up_and_a_lost_channel_fails_the_rest():
    log = []

    class Far:
        async def hang(self):
            try:
                log.append("began")
                await asyncio.Event().wait()
            finally:
                await asyncio.sleep(0.01)
                log.append("cleaned")

    async def carry(source, target):
        while True:
            target.receive(await source.outgoing())

    async def main():
        near, far = Channel(None), Channel(Far())
        carriers = [asyncio.create_task(carry(*ends)) for ends in [(near, far), (far, near)]]
        first, second = (asyncio.create_task(near.call("hang")) for _ in range(2))
        with pytest.raises(OutriderError, match="no attribute 'other'"):
            await near.call("other")
        first.cancel()
        await asyncio.wait([first])
        assert (first.cancelled(), log) == (True, ["began", "began", "cleaned"])
        await near.close("unplugged")
        for call in second, near.call("hang"):
            with pytest.raises(ChannelLostError, match="unplugged"):
                await call
        assert not any(carrier.done() for carrier in carriers)

    asyncio.run(main())


def test_a_workers_clock_stops_until_the_last_of_overlapping_waits_ends():
    async def main():
        clock = RemoteClock(Channel(None), 0, is_served=True)
        async with clock.start(1000) as deadline:
            running = []
            for is_waiting in True, True, False, False, True:
                clock.set_waiting(is_waiting)
                running.append(deadline.when() is not None)
        clock.stop_waiting()
        return running

    assert asyncio.run(main()) == [False, False, False, True, False]


def test_a_run_stops_when_every_worker_is_lost_and_none_comes(tmp_path, monkeypatch):
    """Ray is a stand-in here, since the wait is for a cluster that stays empty."""

    async def host():
        await asyncio.sleep(0 if len(actors) == 1 else 1000)
        return "node7"

    async def die(_):
        raise ConnectionError("the node is gone")

    def new_actor():
        methods = {
            "host": host,
            "open": lambda *_: asyncio.sleep(0),
            "deliver": die,
            "collect": asyncio.sleep,
        }
        actors.append(SimpleNamespace(**{name: SimpleNamespace(remote=it) for name, it in methods.items()}))
        return actors[-1]

    actors, killed = [], []
    ray = SimpleNamespace(
        remote=lambda **_: lambda cls: SimpleNamespace(remote=new_actor),
        kill=killed.append,
        cloudpickle=pickle,
    )
    monkeypatch.setattr(driver, "connect_to_ray", lambda cluster: nullcontext(ray))
    monkeypatch.setattr(driver, "PATIENCE_SECONDS", 1)
    with pytest.raises(
        OutriderError, match="every Ray worker is lost, so the run has stopped and can resume"
    ):
        evaluate(Echo, ScriptedPolicy(["7"]), tmp_path, ray=startup.Cluster(address="local", workers=1))
    assert (killed, len(actors)) == (actors, 2)
    assert evaluate(Echo, ScriptedPolicy(["7"]), tmp_path).success_rate == 1
