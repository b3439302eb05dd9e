"""The manual's examples, run as printed. A tiny model and small limits stand in for the defaults."""

import json
import re
import tomllib
from pathlib import Path

import pytest
import typer.main
from support.in_process import invoke
from support.manual import PAGES, blocks, commands, example, run
from support.playing import call, play

import outrider
from outrider.cli.main import app
from outrider.search.config import LearnConfig
from outrider.training.config import TrainConfig

COMMANDS = typer.main.get_command(app).commands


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
