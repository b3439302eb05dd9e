"""Runs made without torch, and a real viewer on loopback."""

import json
import re
import threading
import time
from contextlib import contextmanager

import httpx
import pytest
from support.leases import LEASES, write_leases
from support.playing import call
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from outrider import ScriptedPolicy, evaluate, read_episodes
from outrider.core.episode import Episode, Event, Reward, Span, Stop
from outrider.core.messages import Message
from outrider.corpus import build_index
from outrider.evaluation.summary import summarise
from outrider.runs.store import Run
from outrider.training.config import TrainConfig
from outrider.viewer.app import open_server

MARKUP = "\"'><img src=//outside.invalid/x onerror=alert(1)></textarea><script>alert(2)</script>{{7*7}}"


@pytest.fixture(scope="session")
def markup():
    return MARKUP


@contextmanager
def viewing(*folders, indexes=(), questions=(), port=0):
    with open_server(folders, {"index": indexes, "questions": questions}, port) as (server, listener):
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            with httpx.Client(base_url=address, timeout=120, verify=False, trust_env=False) as http:
                http.settled = lambda path, **query: settled(http, path, query)
                yield http
        finally:
            server.should_exit = True
            thread.join()


def settled(http, path, query):
    """Get a page once it no longer waits for work in the background."""
    for _ in range(2400):
        reply = http.get(path, params=query or None)
        if not re.search(r'data-live="(250|300|500|1000)"|Still reading|not been read yet', reply.text):
            return reply
        time.sleep(0.05)
    raise AssertionError(f"{path} never settled")


@pytest.fixture(scope="session", name="viewing")
def viewing_fixture():
    return viewing


def searcher(knows):
    """It searches for the tenant's law, and is right only about the tenants that it knows."""

    def act(messages):
        tenant, country = next(lease for lease in LEASES.values() if lease[0] in messages[1].content)
        if messages[-1].role == "user":
            return call("keyword_search", query=f"{tenant} laws {country}")
        lines = messages[-1].content.splitlines()
        right = next(line for line in lines if country in line)
        cited = right if tenant in knows.split("|") else next(line for line in lines if line != right)
        return f"Answer: {country} {cited.split()[0]}"

    return ScriptedPolicy(act)


def save_tokenizer(folder):
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({symbol: id for id, symbol in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    folder.mkdir()
    tokenizer.save(str(folder / "tokenizer.json"))
    return tokenizer


def write_training(folder, model, tokenizer):
    """Four steps of two groups: in `mixed` one of three rollouts succeeds, and in `equal` none does."""

    def span(parent, text, **fields):
        ids = tokenizer.encode(text).ids
        logprobs = [-0.01, *[-3.0] * (len(ids) - 1)] if fields.get("sampled") else None
        return Span(parent=parent, ids=ids, logprobs=logprobs, **fields)

    def episode(task, sample, step):
        wins = (task, sample) == ("mixed", 0)
        made = call("refund", order=f"lot{step}", note=MARKUP).model_copy(update={"id": "c"})
        messages = [
            Message(role="user", content=f"Refund the {task} order. {MARKUP}"),
            Message(role="assistant", reasoning=MARKUP, tool_calls=(made,)),
            Message(role="tool", content=f"返金しました {MARKUP}", tool_call_id="c"),
            Message(role="assistant", content="Refunded." if wins else MARKUP),
        ]
        trace = [("model", "", 2.0, []), ("tool", "refund", 0.5, [{"table": "refunds", MARKUP: MARKUP}])]
        return Episode(
            task_id=task,
            sample=sample,
            topic=MARKUP if task == "equal" else "refunds",
            messages=messages,
            calls=[made],
            spans=[
                span(None, "Refund it."),
                span(0, "call é", sampled=True),
                span(None, f"In short: {MARKUP}"),
                span(2, "Done.", sampled=True),
            ],
            trace=[Event(kind, name, 0, seconds, changes) for kind, name, seconds, changes in trace],
            answer=messages[-1].content,
            reward=Reward(value=3.0 * wins, success=wins, parts={"state": 3.0 * wins, MARKUP: 0}),
            turns=2,
            prompt_tokens=100,
            completion_tokens=10,
        )

    details = {"model": str(model), "config": TrainConfig().model_dump(mode="json")}
    with Run.writing(folder, "train", {"environment": "shop"}, details) as run:
        for step in range(1, 5):
            episodes = [episode(task, sample, step) for task in ("mixed", "equal") for sample in range(3)]
            metrics = {"reward": 0.5, "success": 1 / 6, "entropy": 1 / step, "signal": 0.5, "gap": 0.9}
            run.add("rl", step, episodes, metrics | {"trained_tokens": 1000 * step, "sampling_seconds": 3.0})
        run.add("rl", 4, [Episode(task_id="broken", stop=Stop.SCORE_ERROR, error=f"No judge. {MARKUP}")])
        checked = [episode(task, 0, 4) for task in ("mixed", "equal")]
        run.add("dev", 4, checked, summarise(checked).model_dump(mode="json") | {"kept": True})


@pytest.fixture(scope="session")
def made(tmp_path_factory):
    """`runs/` has a `training`, and a search's evaluations `weak` and `strong`."""
    folder = tmp_path_factory.mktemp("made")
    documents = write_leases(folder / "leases")
    first = documents / next(iter(LEASES))
    first.write_text(first.read_text().rstrip() + f" {MARKUP}")
    build_index([documents], folder / "index", semantic=False)
    rows = (
        {
            "id": f"q{number}",
            "question": f"Which law governs the lease of {tenant}?",
            "answer": country,
            "document": name,
            "evidence": f"laws of {country}".upper(),
            "topic": "law",
            "generated": True,
        }
        for number, (name, (tenant, country)) in enumerate(LEASES.items(), start=1)
    )
    (folder / "asked.jsonl").write_text("\n".join(map(json.dumps, rows)))
    tenants = [tenant for tenant, _ in LEASES.values()]
    options = {"index": folder / "index", "questions": folder / "asked.jsonl", "hits": 5}
    for name, knows in ("weak", tenants[-1:]), ("strong", tenants[:-1]):
        evaluate("search", searcher("|".join(knows)), folder / "runs" / name, options=options)
        assert sum(each.reward.success for each in read_episodes(folder / "runs" / name)) == len(knows)
    write_training(folder / "runs/training", folder / "model", save_tokenizer(folder / "model"))
    return folder
