"""The model card's example, GGUF in the real llama.cpp and Ollama, and a push to a stand-in for the hub."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import contextmanager, suppress
from types import SimpleNamespace

import httpx
import pytest
from support.hub import stand_in_hub
from support.in_process import invoke
from support.llama_server import llama_server
from support.manual import blocks, run
from support.marks import needs_llama_cpp
from support.models import PLAIN, byte_tokenizer, save_tiny_model
from support.playing import call
from support.templates import real_format

from outrider import (
    Environment,
    Message,
    OutriderError,
    Reward,
    Task,
    evaluate,
    export,
    read_episodes,
    tool,
    train,
)
from outrider.models.chat.dialect import QUESTION
from outrider.models.chat.export import response_template
from outrider.rollouts.application import Application, ExportExtras
from outrider.rollouts.limits import Limits
from outrider.training.config import TrainConfig
from outrider.training.export import _example


class Parcel(Environment):
    instructions = 'Say """it""" {{ now }}'

    def tasks(self, split):
        return [Task(id="0", prompt="Where?")]

    @tool
    def find(self, name: str, floor: int = 0) -> str:
        """Look."""
        return "Oslo"

    def demonstrate(self):
        yield (yield call("find", name="é", floor=2))

    def score(self, episode):
        return Reward(value=0, success=episode.answer == "Oslo")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    """A tiny model that has learned the demonstration by heart."""
    folder, words = tmp_path_factory.mktemp("parcel"), byte_tokenizer(PLAIN)
    words = words.train_new_from_iterator(
        ["user assistant system call find Result Tools"], 300, show_progress=False
    )
    base = save_tiny_model(folder / "base", "llama", words, hidden_size=64)
    settings = {"precision": "fp32", "budget.steps": 0, "dev.tasks": 0, "limits.max_reply_tokens": 40}
    settings |= {"warm_start.demonstrations": 1, "warm_start.epochs": 60, "warm_start.learning_rate": 0.01}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("outrider.training.plan.quick_audit", lambda *_: None)
        train(Parcel, base, out=folder / "run", config=TrainConfig.load(settings))
    assert evaluate(Parcel, folder / "run", folder / "played", precision="fp32").success_rate == 1
    return folder / "run"


def run_card(folder, monkeypatch, url=""):
    """Return the calls that the example asked about, and what it printed."""
    monkeypatch.chdir(folder)
    [code], asked, printed = blocks(folder / "README.md", "python"), [], []

    def user(question):
        asked.append(question)
        return "Oslo" if asked[1:] else "Where?"

    run(code.replace("http://127.0.0.1:8080", url), input=user, print=printed.append)
    return asked[1:], printed


WHOLE_LOOP = ["Result of find {'name': 'é', 'floor': 2}: "], ["Oslo"]


@pytest.mark.parametrize("merged", [False, True])
def test_the_cards_example_runs_the_whole_loop(trained, tmp_path, monkeypatch, merged):
    assert run_card(export(trained, tmp_path, merged=merged).folder, monkeypatch) == WHOLE_LOOP


@pytest.mark.parametrize(
    "name", ["qwen2_5", "qwen3", "qwen3_5_think", "llama3_2", "gptoss", "glm4moe", "gemma4", "smollm2"]
)
def test_the_cards_example_reads_each_familys_calls(name):
    format, tools = real_format(name), Parcel().list_tools()
    agent = {"tools": [tools[0].schema()], "response_template": response_template(format)}
    example = _example(agent, "merged", format, Limits())
    read = run(
        "import ast, re\n" + example[example.index("def read") : example.index("def answer")],
        agent=agent,
        tokenizer=format.tokenizer,
    )["read"]
    made, prompt = call("find", name="12", floor=2), format.render([QUESTION], tools)

    def written(**fields):
        skip, ids = format.write(prompt, Message(role="assistant", **fields), tools)
        return read(format.decode(skip + ids[:-1]))

    [found] = written(tool_calls=(made,))["tool_calls"]
    assert found["function"] == {"name": "find", "arguments": made.arguments}
    assert written(content="Oslo")["content"] == "Oslo"


@pytest.fixture(scope="module")
def gguf(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("gguf")
    assert "model.gguf and a Modelfile" in invoke("export", trained, "--gguf", "--out", folder)
    return folder


@needs_llama_cpp
def test_the_loop_runs_in_llama_cpp(gguf, monkeypatch):
    with llama_server(1024, gguf / "model.gguf", "--reasoning-format", "none") as url:
        assert run_card(gguf, monkeypatch, url) == WHOLE_LOOP


@contextmanager
def ollama(home):
    with socket.create_server(("127.0.0.1", 0)) as reserved:
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}"
    variables = os.environ | {"HOME": str(home), "OLLAMA_HOST": url, "OLLAMA_NO_CLOUD": "1"}
    with subprocess.Popen(["ollama", "serve"], env=variables, stderr=subprocess.DEVNULL) as process:
        try:
            while process.poll() is None:
                with suppress(httpx.HTTPError):
                    httpx.get(url, trust_env=False, verify=False, timeout=120)
                    break
                time.sleep(0.1)
            yield SimpleNamespace(url=url, variables=variables)
        finally:
            process.terminate()


@pytest.mark.skipif(not shutil.which("ollama"), reason="Ollama is not installed")
def test_the_loop_runs_in_ollama_on_the_prompt_of_training(trained, gguf, tmp_path, monkeypatch):
    [played] = read_episodes(trained.parent / "played")
    turns = [
        {"role": "user", "content": "Where?"},
        {"role": "assistant", "content": 'call find("é", floor=2)'},
    ]
    body = {"model": "agent", "messages": [*turns, {"role": "tool", "content": "Oslo"}], "stream": False}
    with ollama(tmp_path) as server:
        subprocess.run(["ollama", "create", "agent"], cwd=gguf, env=server.variables, check=True)
        assert run_card(gguf, monkeypatch, server.url) == WHOLE_LOOP
        reply = httpx.post(
            f"{server.url}/api/chat", json=body, trust_env=False, verify=False, timeout=120
        ).json()
    assert reply["prompt_eval_count"] == sum(len(span.ids) for span in played.spans[:-1])


@pytest.fixture
def hub(monkeypatch):
    with stand_in_hub(monkeypatch) as repositories:
        yield repositories


def test_a_push_is_private_and_holds_only_the_export(trained, hub, tmp_path):
    written = export(trained, tmp_path / "a", merged=True).files
    (tmp_path / "a/contract.txt").write_text("mine")
    printed = invoke("export", trained, "--merged", "--out", tmp_path / "a", "--push", "team/parcel")
    assert "/team/parcel, which is private" in " ".join(printed.split())
    assert hub["team/parcel"] == {
        "private": True,
        "files": {name: (tmp_path / "a" / name).read_bytes() for name in written},
    }
    assert not any(
        str(trained.parent).encode() in content for content in hub["team/parcel"]["files"].values()
    )
    hub["team/parcel"]["files"]["model-notes.md"] = b"mine"
    files = export(trained, tmp_path / "b", gguf=True, push="team/parcel").files
    assert hub["team/parcel"]["files"].keys() == {*files, "model-notes.md"}
    export(trained, tmp_path / "b", gguf=True, push="team/open", public=True)
    assert hub["team/open"]["private"] is False


def test_a_push_that_might_expose_or_replace_something_is_refused(trained, hub, tmp_path, monkeypatch):
    hub |= {
        "team/open": {"private": False, "files": {}},
        "team/other": {"private": True, "files": {"a": b""}},
    }
    before = json.dumps(hub, default=str)
    for options, cause in [
        ({"push": "team/open"}, "exists and is public: add --public"),
        ({"push": "team/other"}, "holds something other than an export"),
        ({"push": "team/new", "merged": False}, "which the hub lacks: add --merged"),
        ({"push": "a/b/c"}, "give OWNER/NAME"),
        ({"public": True}, "add --push"),
    ]:
        with pytest.raises(OutriderError, match=cause):
            export(trained, tmp_path, **{"merged": True} | options)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(OutriderError, match=r"is written, but the push failed.*401"):
        export(trained, tmp_path, merged=True, push="team/new")
    assert json.dumps(hub, default=str) == before


def test_what_was_fitted_to_labels_is_pushed_only_when_asked(trained, hub, tmp_path, monkeypatch):
    (tmp_path / "tuned/ranker").mkdir(parents=True)
    (tmp_path / "tuned/ranker/config.json").write_text("{}")
    extras = ExportExtras(folders={"pipeline": tmp_path / "tuned"})
    monkeypatch.setattr(Application, "export_extras", lambda *_: extras)
    with pytest.raises(OutriderError, match="add --with-labels"):
        export(trained, tmp_path / "out", merged=True, push="team/parcel")
    assert not hub
    export(trained, tmp_path / "out", merged=True, push="team/parcel", with_labels=True)
    assert "pipeline/ranker/config.json" in hub["team/parcel"]["files"]
