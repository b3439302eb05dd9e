import json
import os
import re
import socket
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest
from support.chat_server import chat_server, completion
from support.command import outrider, outrider_json, refusal

MANUAL = Path(__file__).parents[2] / "docs/guides/environments.md"


@pytest.fixture
def guess(tmp_path):
    """The manual's first example, as printed, in a folder outside the repository."""
    example = re.search(r"```python\n(.*?)```", MANUAL.read_text(), re.DOTALL)[1]
    (tmp_path / "guess.py").write_text(example)
    return f"{tmp_path}/guess.py:Guess"


def bisect(body):
    low, high = 0, 100
    for message in body["messages"]:
        middle = (low + high) // 2
        if message["content"] == "equal":
            return completion(str(middle))
        low, high = {"higher": (middle + 1, high), "lower": (low, middle - 1)}.get(
            message["content"], (low, high)
        )
    return completion(calls=[("compare", json.dumps({"guess": (low + high) // 2}))])


def test_guess_is_evaluated_at_an_endpoint_and_compared(guess, tmp_path):
    with chat_server(bisect) as server:
        command = "eval", guess, "--model", "solver", "--base-url", server.url, "-o", "highest=50"
        full = outrider_json(
            *command, "--out", tmp_path / "full", env={**os.environ, "OUTRIDER_API_KEY": "k3y"}
        )
        assert set(server.keys) == {"Bearer k3y"}
        hurried = outrider(*command, "--out", tmp_path / "hurried", "--max-turns", 3)
    assert (full["episodes"], full["errors"], full["success_rate"], full["mean_reward"]) == (16, 0, 1, 1)
    assert full["interval"][0] < 1
    assert re.search(r"turn_limit +15 +0.0%", hurried.stdout)
    assert not any(b"k3y" in path.read_bytes() for path in (tmp_path / "full").iterdir())
    difference = outrider_json("compare", tmp_path / "hurried", tmp_path / "full")
    assert difference["difference"] == 15 / 16
    assert difference["other_differences"] == ["limits.max_turns: 3, then None"]


def test_guess_trains_and_the_run_is_a_model(guess, tiny, tmp_path):
    settings = "--steps", 1, "--set", "limits.max_reply_tokens=4", "--set", "dev.tasks=2"
    trained = outrider("train", guess, "--model", tiny(), "--out", tmp_path / "run", *settings, "--json")
    # A random model never guesses right, so it has nothing to learn from.
    assert (json.loads(trained.stdout)["steps"], trained.returncode) == (1, 1)
    command = (
        "eval",
        guess,
        "--model",
        tmp_path / "run",
        "--limit",
        3,
        "--samples",
        2,
        "--max-reply-tokens",
        4,
    )
    summary = outrider_json(*command, "--out", tmp_path / "eval")
    assert (summary["episodes"], summary["errors"], list(summary["pass_at_k"])) == (6, 0, ["1", "2"])


def test_fault_17_the_process_exits_past_a_hung_tool_and_its_prints_stay_out_of_json(guess, tmp_path):
    noise = 'import os, time; print("noise"); os.system("echo noise")'
    hang = f'{noise}; number == 3 and time.sleep(3600)\n        return "higher"'
    file = tmp_path / "guess.py"
    file.write_text(file.read_text().replace('return "higher"', hang))
    with chat_server(bisect) as server:
        command = "eval", guess, "--model", "solver", "--base-url", server.url, "--limit", 8
        result = outrider(*command, "--tool-timeout", 1, "--out", tmp_path / "run", "--json")
    assert result.returncode == 3
    summary = json.loads(result.stdout)
    assert (summary["episodes"], summary["errors"], summary["success_rate"]) == (8, 1, 1)
    assert summary["by_stop"]["tool_timeout"]["episodes"] == 1


def test_an_endpoint_that_is_down_is_refused_before_any_work(guess, tmp_path):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{reserved.getsockname()[1]}/v1"
        assert "can't reach" in refusal(
            "eval", guess, "--model", "m", "--base-url", url, "--out", tmp_path / "run"
        )
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("eval guess.py:Guess --out run -o higest=5", "did you mean 'highest'"),
        ("eval guess.py:Guess --out run -o highest", "KEY=VALUE"),
        ("eval guess.py:Guess --out run --split validation", "no split 'validation'"),
        ("eval guess.py:Guess --out run --samples 0", "samples"),
        ("eval guess.py:Guess --out run --sample 2", "No such option"),
        ("eval guess.py:Guess --out run --model ./nothing", "can't load the model './nothing'"),
        ("eval guess.py:Guess --out run --model m --base-url localhost", "should look like http"),
        ("eval guess.py:Guess --out .", "not empty"),
        ("eval guess.py:Guess", "--out"),
        ("train guess.py:Guess --out run --set rl.gropu_size=4", "did you mean 'rl.group_size'"),
        ("train guess.py:Guess --out run --config nothing.toml", "nothing.toml"),
        ("compare one two", "one is not an outrider run"),
        ("repair predictions run --out p.jsonl --count 3", "--count is not for `repair predictions`"),
        ("repair tasks . --out run --sample 0", "--sample is not for `repair tasks`"),
        ("evaluate", "No such command"),
    ],
)
def test_a_mistake_gets_one_line_and_leaves_nothing(guess, tmp_path, arguments, cause):
    assert cause in refusal(*arguments.split(), cwd=tmp_path)
    assert not (tmp_path / "run").exists()


def test_the_version_is_the_packages():
    assert outrider("--version").stdout == f"outrider {version('outrider')}\n"


def test_a_pipe_gets_every_sign_whatever_the_locale(tmp_path):
    (tmp_path / "dose.txt").write_text("Give ≤ 50 μg.")
    outrider("index", tmp_path / "dose.txt", "--out", tmp_path / "index", "--no-semantic")
    plain = {**os.environ, "LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    assert outrider("read", tmp_path / "index", "d1", env=plain).stdout == "Give ≤ 50 μg.\n"


def test_grading_given_answers_loads_no_torch():
    program = "import sys, outrider.search.application; assert 'torch' not in sys.modules"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_importing_and_help_load_no_torch():
    program = (
        "import sys, outrider, outrider.cli.main as cli\n"
        "cli.app(['--help'], standalone_mode=False)\n"
        "assert not {'torch', 'transformers', 'numpy'} & sys.modules.keys()"
    )
    assert (
        "learn"
        in subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
    )
