"""The manual's examples, run as printed. A tiny model and small limits stand in for the defaults."""

import json
import re
import shlex
import shutil
import subprocess
import tomllib
from contextlib import chdir
from functools import partial
from pathlib import Path

import openai
import pytest
import typer.main
from support.in_process import invoke
from support.leases import LEASES, lease, write_leases
from support.playing import call, play
from support.serving import serving

import outrider
from outrider.cli.main import app
from outrider.search.learn.presets import LearnConfig
from outrider.training.config import TrainConfig

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
COMMANDS = typer.main.get_command(app).commands
UNTUNED = {"tuning.ranker_tokens": 0, "tuning.reader_tokens": 0}
QUICK = {
    "precision": "fp32",
    "limits.max_reply_tokens": 2,
    "rl.tasks_per_step": 1,
    "rl.group_size": 2,
    "budget.steps": 1,
}


def blocks(page, language):
    return re.findall(
        rf"^```{language}\n(.*?)^```", page.read_text(encoding="utf-8"), re.DOTALL | re.MULTILINE
    )


def example(page, holding, language="python"):
    return next(block for block in blocks(ROOT / "docs/guides" / page, language) if holding in block)


def commands(block, program="outrider"):
    lines = (line.removeprefix("$ ") for line in block.replace("\\\n", "").splitlines())
    return [shlex.split(line, comments=True)[1:] for line in lines if line.startswith(f"{program} ")]


def run(code, **names):
    exec(code, names)
    return names


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_command_in_the_manual_has_the_flags_and_settings_shown(page):
    for name, *words in commands("".join(blocks(page, "(?:sh|console)"))):
        flags = {flag for each in COMMANDS[name].params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if re.fullmatch(r"--?[a-z][a-z-]*", word)} <= flags | {"--help"}
        (LearnConfig if name == "learn" else TrainConfig).load(
            dict(words[at + 1].split("=", 1) for at, word in enumerate(words) if word == "--set")
        )


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_config_in_the_manual_loads(page):
    for block in blocks(page, "toml"):
        assert TrainConfig.load(tomllib.loads(block)).model_fields_set


def test_the_manual_lists_the_defaults():
    assert TrainConfig.load(tomllib.loads(example("training.md", "[lora]", "toml"))).model_dump() == (
        TrainConfig().model_dump()
    )


@pytest.fixture(scope="module")
def learned(tiny, tmp_path_factory):
    """A folder in which the guide's first commands have been run."""
    with chdir(folder := tmp_path_factory.mktemp("guide")):
        Path("contracts").mkdir()
        with Path("questions.jsonl").open("w") as questions:
            for name, (tenant, law) in zip(["alder.pdf", "birch", "cedar"], LEASES.values(), strict=True):
                # An id stands in for the guide's PDF, which takes a process of its own to read.
                Path(f"contracts/{law}.jsonl").write_text(
                    json.dumps({"id": name, "text": lease(tenant, law)})
                )
                row = {"question": f"Which law governs {tenant}?", "answer": law, "document": name}
                print(json.dumps(row | {"evidence": law}), file=questions)
        learn, ask = commands(example("answering.md", "outrider ask runs/contracts", "sh"))
        settings = (word for key, value in (QUICK | UNTUNED).items() for word in ("--set", f"{key}={value}"))
        assert "Agent after RL" in invoke(*learn, "--model", tiny(), "--no-semantic", *settings)
        assert json.loads(invoke(*ask, "--json"))["question"] == ask[-1]
    return folder


def test_your_own_documents(learned, tiny, monkeypatch, capsys):
    monkeypatch.chdir(learned)
    assert len(run(example("using.md", "Agent("))["answers"]) == 2
    run(example("diagnoses.md", "diagnose("))
    real = partial(outrider.learn, model=tiny(), semantic=False)
    monkeypatch.setitem(
        vars(outrider), "learn", lambda path, **named: real(path, **named | {"config": QUICK | UNTUNED})
    )
    names = run(example("reference.md", "outrider.learn("))
    assert names["report"].verdict in capsys.readouterr().out
    assert names["episode"].reward is not None


def test_exporting_episodes_and_a_dry_run(learned, tiny, monkeypatch):
    monkeypatch.chdir(learned)
    for words in commands(example("using.md", "episodes.parquet --phase", "sh")):
        invoke(*({"RUN": "runs/contracts", "20": 0}.get(word, word) for word in words))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", learned / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert set(run(example("using.md", "load_dataset("))["episodes"]["phase"]) == {"dev"}
    Path("FILE.toml").write_text(example("cluster.md", "[yarn]", "toml"))
    [words] = commands(example("cluster.md", "--dry-run", "sh"))
    assert "GiB" in invoke(*("search" if word == "ENV" else word for word in words), "--model", tiny())


def test_an_index_of_your_own(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_leases(tmp_path / "leases")
    session = example("corpus.md", "$ outrider index leases", "console")
    index, search, *_ = commands(session)
    assert invoke(*index, "--no-semantic") in session
    assert invoke(*search).strip() in session
    run(example("corpus.md", "build_index("))
    assert "laws of Portugal" in capsys.readouterr().out


def test_your_own_environment(tmp_path, monkeypatch):
    """`test_cli.py` evaluates and trains the same class."""
    monkeypatch.chdir(tmp_path)
    parts = "class Guess", "def demonstrate", "def score_move"
    code = "from outrider import ToolCall\n" + "\n".join(example("environments.md", part) for part in parts)
    Path("guess.py").write_text(code)
    [audit, *_] = commands(example("environments.md", "outrider audit guess.py", "sh"))
    assert json.loads(invoke(*audit, "--limit", 4, "--json"))["passed"]
    guess = run(code + example("environments.md", "ScriptedPolicy("))["Guess"]
    walker = outrider.ScriptedPolicy([call("walk", steps=3), "3"])
    [episode] = play(guess, walker, {"highest": 4}, candidates=2)
    assert (episode.reward.success, episode.reward.metrics["unscored_moves"]) == (True, 0)


@pytest.fixture(scope="module")
def service(learned, tiny):
    run = learned / "runs/contracts"
    terms = {
        "options": {"index": run / "index", "questions": run / "questions"},
        "settings": {"limits": {"max_reply_tokens": 2}},
    }
    with serving(learned / "state", "search", str(run), model=tiny(), **terms) as service:
        service.example = lambda *which: example("service.md", *which).replace(
            "localhost:8700", service.url.removeprefix("http://")
        )
        yield service


def test_your_own_trainer_and_a_recorded_agent(service, learned, monkeypatch, capsys):
    monkeypatch.chdir(learned)
    shutil.copytree("runs/contracts/adapter", "my-adapter")
    run(service.example("client.submit("))
    assert (len(capsys.readouterr().out.splitlines()), service.client.policy().version) == (8, 1)

    def my_agent(model):
        reply = model.chat.completions.create(
            model="any", messages=[{"role": "user", "content": "?"}], max_tokens=2
        )
        return reply.choices[0].message.content

    names = {"client": service.client, "openai": openai, "my_agent": my_agent, "grade": lambda answer: 0.5}
    [row] = run(service.example("client.record("), to_rows=outrider.service.to_rows, **names)["rows"]
    assert (row.task_id, row.reward, set(row.versions)) == ("ticket-7", 0.5, {1})


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_service_by_curl(service):
    def curl(holding):
        for words in commands(service.example(holding, "sh"), "curl"):
            reply = subprocess.check_output(["curl", "-fsS", "--noproxy", "*", *words], timeout=300)
            yield json.loads(reply.splitlines()[-1])

    job, episode = curl("/v1/jobs")
    assert (job["id"], episode["error"]) == ("a", None)
    assert [reply["event"] for reply in curl("/v1/ask")] == ["answer"]
