"""Placing, pausing and failing over, against chat servers on the test's own loop."""

import asyncio
import functools
import inspect
import subprocess
import sys
from contextlib import AsyncExitStack, ExitStack, contextmanager, nullcontext

import pytest
from aiohttp import web
from pydantic import ValidationError
from support.chat_server import completion
from support.pools import until

from outrider import Message, OutriderError
from outrider.core.errors import PolicyError
from outrider.inference.backend import Weights
from outrider.inference.connection import TransientError
from outrider.inference.endpoint import TokenBudget
from outrider.inference.kinds import SERVERS
from outrider.inference.policy import Sampling
from outrider.inference.pool import routing
from outrider.inference.pool.backends import BackendSpec, build_token_backend
from outrider.inference.pool.pool import ATTEMPTS, Pool


class Server:
    """Answers with its name. While `thawed` is clear it answers nothing, and `gate` holds only chats."""

    def __init__(self, name):
        self.name, self.port, self.status, self.asked, self.keys = name, 0, 200, [], set()
        self.gate, self.thawed = asyncio.Event(), asyncio.Event()
        self.gate.set()
        self.thawed.set()

    async def start(self):
        self.runner = web.ServerRunner(
            web.Server(self.answer, handler_cancellation=True), shutdown_timeout=0.01
        )
        await self.runner.setup()
        await web.TCPSite(self.runner, "127.0.0.1", self.port, backlog=1024).start()
        self.port = self.runner.addresses[0][1]
        self.url = f"http://127.0.0.1:{self.port}/v1"

    async def kill(self):
        await self.runner.cleanup()

    async def answer(self, request):
        self.keys.add(request.headers.get("Authorization"))
        await self.thawed.wait()
        if request.method == "GET":
            return web.Response(status=404)
        self.asked.append((await request.json())["messages"][0]["content"])
        await self.gate.wait()
        return web.json_response(completion(self.name)[2], status=self.status)

    def spec(self, **fields):
        return BackendSpec(**{"kind": "chat", "url": self.url} | fields)


@pytest.fixture(autouse=True)
def hurried(monkeypatch):
    monkeypatch.setattr(routing, "TICK", 0.01)
    monkeypatch.setattr(TransientError, "pause", lambda error, attempt: 0)


def with_pool(servers="a", capacity=256, **settings):
    """Run an async test with a pool, and with a server in it for each letter."""

    def decorate(test):
        async def run(**fixtures):
            async with AsyncExitStack() as stack, asyncio.timeout(120):
                pool, started = Pool("model", **settings), [Server(name) for name in servers]
                for server in started:
                    await server.start()
                    stack.push_async_callback(server.kill)
                    await pool.add(server.spec(capacity=capacity))
                stack.push_async_callback(pool.close)
                await test(pool, *started, **fixtures)

        wrapper = functools.wraps(test)(lambda **fixtures: asyncio.run(run(**fixtures)))
        wrapper.__signature__ = inspect.Signature(
            [*inspect.signature(test).parameters.values()][1 + len(servers) :]
        )
        return wrapper

    return decorate


class Clock:
    """Tells whether an episode is being held."""

    stopped = 0

    @contextmanager
    def __call__(self):
        self.stopped += 1
        try:
            yield
        finally:
            self.stopped -= 1


async def ask(policy, text="?"):
    reply = await policy.chat([Message(role="user", content=text)], (), Sampling(), must_answer=False)
    return reply.message.content


async def episode(pool, text="?", clock=None, turns=1):
    with pool.lease(clock or Clock()) as policy:
        return "".join([await ask(policy, text) for _ in range(turns)])


def column(pool, name):
    return [getattr(status, name) for status in pool.statuses()]


@pytest.mark.parametrize("balance", [True, False])
def test_episodes_stick_and_new_ones_go_to_the_least_loaded(balance):
    @with_pool("ab", balance=balance)
    async def check(pool, a, b):
        with pool.lease() as lasting:
            assert await ask(lasting) == "a"
            placed = [await episode(pool, turns=2) for _ in range(4)]
            assert placed == (["bb"] * 4 if balance else ["bb", "aa"] * 2)
            assert (await ask(lasting), column(pool, "episodes")) == ("a", [1, 0])

    check()


@with_pool("ab", capacity=10)
async def test_load_is_measured_against_capacity_and_a_late_back_end_takes_only_its_share(pool, a, b):
    await pool.remove(pool.statuses()[1].id)
    with ExitStack() as stack:
        for number in range(16):
            if number == 2:
                await pool.add(b.spec(capacity=30))
            await ask(stack.enter_context(pool.lease()))
        assert column(pool, "episodes") == [4, 12]
    assert (column(pool, "episodes"), column(pool, "tokens")) == ([0, 0], [40, 120])


@with_pool(capacity=1)
async def test_episodes_past_capacity_wait_in_order_off_the_clock(pool, a):
    clock = Clock()
    with pool.lease() as holder:
        await ask(holder, "holder")
        waiting = [asyncio.create_task(episode(pool, str(number), clock)) for number in range(5)]
        await until(lambda: clock.stopped == 5)
        waiting[0].cancel()
    waiting[1].cancel()  # It has just been given the seat.
    await asyncio.gather(*waiting[2:])
    assert (a.asked, clock.stopped, column(pool, "episodes")) == (["holder", "2", "3", "4"], 0, [0])


@with_pool(capacity=1)
async def test_an_episodes_parallel_calls_share_one_seat_and_an_ended_one_takes_none(pool, a):
    await pool.pause()
    with pool.lease() as policy:
        first, other, second = map(asyncio.create_task, [ask(policy), episode(pool), ask(policy)])
        await asyncio.sleep(0)
        await pool.resume()
        assert (await first, await second) == ("a", "a")
    await other
    with pytest.raises(PolicyError, match="has ended"):
        await ask(policy)
    assert column(pool, "episodes") == [0]


@with_pool("ab")
async def test_killing_a_back_end_under_load_loses_no_episode_and_it_comes_back(pool, a, b):
    a.gate.clear()
    episodes = [asyncio.create_task(episode(pool, turns=2)) for _ in range(200)]
    await until(lambda: len(a.asked) >= 50)
    await a.kill()
    assert set(await asyncio.gather(*episodes)) == {"bb"}
    assert (column(pool, "state"), column(pool, "episodes")) == (["dead", "ready"], [0, 0])
    a.gate.set()
    await a.start()
    await until(lambda: column(pool, "state") == ["ready"] * 2)
    assert await episode(pool) == "a"


@with_pool("ab")
async def test_a_slow_back_end_is_waited_for_and_a_frozen_one_is_left(pool, a, b, monkeypatch):
    monkeypatch.setattr(routing, "QUIET_SECONDS", 0.01)
    a.gate.clear()
    slow = asyncio.create_task(episode(pool))
    connection = pool._router.members[pool.statuses()[0].id].backend.endpoint.connection
    await until(lambda: a.asked)
    await asyncio.sleep(0.1)
    assert (slow.done(), column(pool, "state")) == (False, ["ready"] * 2)
    monkeypatch.setattr(connection, "request", functools.partial(connection.request, seconds=0.05))
    a.thawed.clear()
    assert (await slow, column(pool, "state")) == ("b", ["dead", "ready"])


@with_pool("ab", capacity=2)
async def test_a_back_end_that_fails_every_call_fails_no_episode(pool, a, b):
    a.status = 500
    assert set(await asyncio.gather(*(episode(pool, turns=2) for _ in range(30)))) == {"bb"}


@pytest.mark.parametrize(("status", "attempts"), [(500, ATTEMPTS), (429, ATTEMPTS), (401, 1)])
@with_pool()
async def test_a_call_that_keeps_failing_is_an_error_and_kills_no_back_end(pool, a, status, attempts):
    a.status = status
    with pytest.raises(PolicyError, match=f"answered {status}"):
        await episode(pool)
    assert (column(pool, "failures"), column(pool, "state")) == ([attempts], ["ready"])


@with_pool("ab")
async def test_a_removed_back_ends_running_calls_move_on(pool, a, b):
    a.gate.clear()
    running = asyncio.create_task(episode(pool))
    await until(lambda: a.asked)
    removed = pool.statuses()[0].id
    await pool.remove(removed)
    assert await running == "b"
    with pytest.raises(KeyError):
        await pool.remove(removed)


@with_pool()
async def test_with_no_live_back_end_an_episode_waits_and_then_fails(pool, a, monkeypatch):
    await a.kill()
    clock = Clock()
    patient = asyncio.create_task(episode(pool, clock=clock))
    await until(lambda: column(pool, "state") == ["dead"] and clock.stopped)
    await a.start()
    assert await patient == "a"
    await a.kill()
    monkeypatch.setattr(routing, "OUTAGE_SECONDS", 0.05)
    with pytest.raises(PolicyError, match=r"no back end was live.*did not answer"):
        await episode(pool)


@with_pool()
async def test_a_pause_drains_running_calls_and_holds_new_ones(pool, a):
    a.gate.clear()
    clock = Clock()
    running = asyncio.create_task(episode(pool, clock=clock, turns=2))
    await until(lambda: a.asked)
    with pytest.raises(TimeoutError, match="1 model calls are still running"):
        await pool.pause(0.01)
    a.gate.set()
    await pool.pause()
    await until(lambda: clock.stopped)
    assert (pool.paused, len(a.asked), column(pool, "state")) == (True, 1, ["paused"])
    await pool.resume()
    assert (await running, clock.stopped) == ("aa", 0)


@with_pool()
async def test_a_back_end_that_is_down_during_a_pause_is_not_dead(pool, a, monkeypatch):
    monkeypatch.setattr(routing, "OUTAGE_SECONDS", 0.02)
    a.gate.clear()
    running = asyncio.create_task(episode(pool))
    await until(lambda: a.asked)
    await asyncio.gather(pool.pause(), a.kill())
    await asyncio.sleep(0.1)
    assert column(pool, "state") == ["paused"]
    a.gate.set()
    await a.start()
    await pool.resume()
    assert await running == "a"


@with_pool(capacity=1)
async def test_closing_fails_calls_that_run_or_wait(pool, a):
    a.gate.clear()
    episodes = [asyncio.create_task(episode(pool)) for _ in range(3)]
    await until(lambda: a.asked)
    await pool.close()
    errors = await asyncio.gather(*episodes, return_exceptions=True)
    assert [str(error) for error in errors] == ["the back ends have been closed"] * 3


@with_pool()
async def test_adding_is_idempotent_and_checked(pool, a):
    [known] = pool.statuses()
    assert await pool.add(a.spec(url=f"{a.url}/chat/completions/")) == known
    await pool.remove(known.id)
    await a.kill()
    with pytest.raises(OutriderError, match="can't reach"):
        await pool.add(a.spec())
    assert (pool.statuses(), (await pool.add(a.spec(), check=False)).state) == ([], "dead")
    await a.start()
    assert await episode(pool) == "a"
    with pytest.raises(OutriderError, match="don't mix"):
        await pool.add(BackendSpec(kind="embedded"))
    with pytest.raises(OutriderError, match="chat endpoint takes no weights"):
        await pool.publish(1, None)
    assert (pool.version, pool.paused, pool.format, pool.window) == (0, False, None, None)


@with_pool("ab", api_key="sk-secret", budget=TokenBudget(300))
async def test_the_key_goes_only_to_trusted_back_ends_and_the_budget_is_shared(pool, a, b):
    await pool.remove(pool.statuses()[1].id)
    b.keys.clear()
    await pool.add(b.spec(url=f"{b.url}?token=hunter2"), trusted=False)
    assert [await episode(pool) for _ in range(3)] == ["a", "b", "a"]
    assert (a.keys, b.keys, column(pool, "url")) == ({"Bearer sk-secret"}, {None}, [a.url, b.url])
    with pytest.raises(PolicyError, match="300 tokens are spent"):
        await episode(pool)


@pytest.mark.parametrize(
    "fields", [{"kind": "vllm"}, {"kind": "embedded", "model": "other"}, {"kind": "embedded", "capacity": 0}]
)
def test_a_spec_that_makes_no_sense_is_refused(fields):
    with pytest.raises(ValidationError):
        BackendSpec(**fields)


@pytest.mark.parametrize("kind", SERVERS)
def test_each_kind_of_server_is_built_and_takes_weights_if_its_row_says_so(kind, tiny):
    spec = BackendSpec(kind=kind, url="http://127.0.0.1:1")
    backend, _ = build_token_backend(spec, str(tiny()), "fp32", None, None)
    with nullcontext() if SERVERS[kind].takes_weights else pytest.raises(OutriderError, match="new weights"):
        backend.vet(Weights(1, replaced=True))


def test_a_pool_of_chat_endpoints_imports_nothing_heavy():
    code = "import sys, outrider.inference.pool.pool\n"
    code += "print({'torch', 'transformers', 'numpy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
