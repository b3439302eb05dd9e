"""The environment tutorial and the guides' examples, run as printed, with a tiny model and a little work."""

import json
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import openai
import pytest
from support.chat_server import chat_server, completion
from support.in_process import invoke
from support.manual import QUICK, ROOT, blocks, commands, example, run, set_flags
from support.marks import needs_sandbox
from support.playing import call, play
from support.serving import serving
from typer.testing import CliRunner

import outrider
from outrider.cli.main import app
from outrider.corpus import build_index
from outrider.envs.search import write_sample

SHORT = QUICK | {"limits.max_turns": 3, "warm_start.demonstrations": 1, "dev.tasks": 0}
TUTORIAL = ROOT / "docs/tutorials/environment.md"


@pytest.fixture(scope="module")
def endpoint():
    with chat_server(lambda body: completion("I don't know.")) as server:
        yield server


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    """The options of `search` for its sample, which it would otherwise index again for every command."""
    folder = tmp_path_factory.mktemp("sample")
    documents, questions = write_sample(folder)
    build_index([documents], folder / "index", semantic=False)
    for file in questions.glob("*.jsonl"):
        file.write_text("".join(file.read_text().splitlines(keepends=True)[:6]))
    return {"index": folder / "index", "questions": questions}


@pytest.fixture
def shell(tiny, endpoint, sample, tmp_path, monkeypatch):
    """Run a block's commands in an empty folder, and return what they print."""
    monkeypatch.chdir(tmp_path)
    # It plays for some seconds before every training, and has tests of its own.
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *given: None)

    def shortened(words, settings):
        stand_ins = {"http://localhost:8000/v1": endpoint.url, "Qwen/Qwen3-4B-Instruct-2507": tiny()}
        words = [stand_ins.get(word, word) for word in words]
        if words[1] == "search":
            words += [f"--option={name}={path}" for name, path in sample.items()]
        # Of two flags, the later counts.
        return words + {
            "train": ["--model", tiny(), "--steps", 1, *set_flags(SHORT | settings)],
            "sft": ["--model", tiny(), "--set=precision=fp32"],
            "eval": ["--model", tiny()] * ("--model" not in words)
            + ["--limit", 2, "--max-turns", 1, "--max-reply-tokens", 2, "--precision", "fp32"],
        }.get(words[0], [])

    return lambda block, settings={}: "".join(invoke(*shortened(each, settings)) for each in commands(block))


def shows(printed, session):
    """Say whether every line that a console block shows was printed."""
    return {line for line in session.splitlines()[1:] if line != "..."} <= set(printed.splitlines())


def test_the_tutorial(shell, monkeypatch):
    *parts, check, grammar = blocks(TUTORIAL, "python")
    audit, failed_audit, *sessions, cold = blocks(TUTORIAL, "console")
    Path("orders.py").write_text(source := "\n".join(parts))
    monkeypatch.syspath_prepend(Path.cwd())
    run(check)
    del sys.modules["orders"]
    assert shows(shell(audit), audit)
    assert "Difference: +0.0 points" in shell("".join(sessions))

    Path("orders.py").write_text(f"{source}\n{grammar}")
    Path("cold.toml").write_text(blocks(TUTORIAL, "toml")[0])
    assert "1 RL step" in shell(cold, {"limits.max_reply_tokens": 16})
    Path("orders.py").write_text(f"{source}\n{grammar}\n{example('turn-rewards.md')}")
    assert "1 RL step" in shell(example("turn-rewards.md", language="sh"))

    [lenient] = re.findall(r"`(right = .*?)`", TUTORIAL.read_text(encoding="utf-8"))
    Path("orders.py").write_text(re.sub("right = .*", lenient, source))
    result = CliRunner().invoke(app, commands(failed_audit)[0])
    assert result.exit_code == 1 and shows(result.stdout, failed_audit)


def test_your_own_environment(shell):
    parts = "class Guess", "def demonstrate"
    code = "from outrider import ToolCall\n" + "\n".join(example("environments.md", part) for part in parts)
    Path("guess.py").write_text(code)
    assert "Guess passed the audit" in shell(
        example("environments.md", language="sh"), {"limits.max_turns": 9}
    )
    names = run(code + example("environments.md", "ScriptedPolicy(") + example("process-rewards.md"))
    walker = outrider.ScriptedPolicy([call("walk", steps=3), "3"])
    [episode] = play(names["Walk"], walker, {"highest": 4}, candidates=2)
    assert (episode.reward.success, episode.reward.metrics["unscored_moves"]) == (True, 0)


@pytest.mark.parametrize(
    ("guide", "printed"),
    [
        ("audit", "Parcels passed the audit, on 50 train tasks"),
        ("evaluation", "Of 2 tasks"),
        ("evidence", "blank_evidence"),
        ("gpu", "should fit in 22 GiB"),
        ("long-episodes", "2 scored"),
        ("mcp", "2 scored"),
        ("methods", "Of 2 tasks"),
        ("mixtures", "2 scored"),
        ("sft", "2 scored"),
        ("training", "2 scored"),
        *((guide, "1 RL step") for guide in ("games", "proactive", "process-rewards", "support")),
        *(
            pytest.param(guide, "2 scored", marks=needs_sandbox)
            for guide in ("code-and-repair", "math-and-stem")
        ),
    ],
)
def test_the_opening_example(guide, printed, shell):
    assert printed in shell(example(f"{guide}.md", language="sh"))


def test_chats(shell):
    Path("chats.jsonl").write_text(example("chats.md", language="json"))
    assert "Trained on 2 chats in 3 batches" in shell(example("chats.md", language="sh"))


def test_ads(shell, capsys):
    assert "10 scored" in shell(example("ads.md", language="sh"))
    run(example("ads.md"))
    assert "0.0" in capsys.readouterr().out


@needs_sandbox
@pytest.mark.parametrize("page", ["causal.md", "ml-debug.md"])
def test_the_diagnosis_worlds(shell, page):
    printed = shell(example(page, language="sh"), {"limits.max_turns": 7})
    assert "2 scored" in printed and "Trained on 1 demonstration" in printed


def test_a_dry_run_for_several_cards(shell):
    assert "8 x cuda" in shell(example("cluster.md", language="sh"))


@needs_sandbox
def test_the_sandbox():
    run(example("sandbox.md"))


@pytest.fixture(scope="module")
def service(tiny, sample, tmp_path_factory):
    settings = {"limits": {"max_reply_tokens": 2, "max_turns": 1}}
    with serving(
        tmp_path_factory.mktemp("service") / "state",
        "search",
        model=tiny(),
        options=sample,
        settings=settings,
    ) as found:
        found.example = lambda *which: re.sub(
            "http://localhost:8700|localhost:8700|http://127.0.0.1:10001", found.url, example(*which)
        )
        yield found


def test_your_own_trainer_and_a_recorded_agent(service, shell, capsys):
    shell("outrider train search --out run")
    shutil.copytree("run/adapter", "my-adapter")
    run(service.example("service.md", "client.submit("))
    assert (len(capsys.readouterr().out.splitlines()), service.client.policy().version) == (48, 1)

    def my_agent(model):
        reply = model.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "?"}], max_tokens=2
        )
        return reply.choices[0].message.content

    names = {"client": service.client, "openai": openai, "my_agent": my_agent, "grade": lambda answer: 0.5}
    recorded = run(service.example("service.md", "client.record("), to_rows=outrider.service.to_rows, **names)
    [row] = recorded["rows"]
    assert (row.task_id, row.reward, set(row.versions)) == ("ticket-7", 0.5, {1})


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_service_and_nemo_gym_by_curl(service, shell):
    def curl(words):
        return subprocess.check_output(["curl", "-fsS", "--noproxy", "*", *words], timeout=300)

    jobs = commands(service.example("service.md", "/v1/jobs", "sh"), "curl")
    job, episode = (json.loads(curl(words).splitlines()[-1]) for words in jobs)
    assert (job["id"], episode["error"]) == ("a", None)
    # The service stands in for a resources server of Gym's.
    [[rows, *_]] = commands(service.example("nemo-gym.md", "/rows", "sh"), "curl")
    Path("example.jsonl").write_bytes(curl([rows.replace("1000", "2")]))
    assert "2 scored" in shell(service.example("nemo-gym.md", "", "sh"))


def test_trl(service, tiny, tmp_path, monkeypatch):
    import trl

    monkeypatch.chdir(tmp_path)
    on_a_cpu = partial(trl.GRPOConfig, use_cpu=True, bf16=False, report_to="none", save_strategy="no")
    monkeypatch.setattr(trl, "GRPOConfig", lambda folder, max_steps: on_a_cpu(folder, max_steps=1))
    code = service.example("trl-and-verl.md").replace("HuggingFaceTB/SmolLM2-135M-Instruct", str(tiny()))
    state = run(code)["trainer"].state
    # Two tokens is the service's limit.
    assert (state.global_step, state.log_history[-1]["completions/mean_length"]) == (1, 2)
