"""The guide to serving, run as printed, and a run of the environment tutorial behind it."""

import json
import shlex
import shutil
import subprocess
from pathlib import Path

import openai
import pytest
from support.chat_server import chat_server, completion
from support.in_process import invoke
from support.manual import QUICK, ROOT, blocks, commands, example, run
from support.serving import serving

from outrider import ask, train


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_the_opening_example_and_curl(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    opening = example("serving.md", language="sh")
    run(shlex.split(opening.splitlines()[0])[2])
    index, [_, served] = commands(opening)
    invoke(*index, "--no-semantic")
    with serving(Path("state"), served, model=None) as service:
        run(example("serving.md", "OpenAI(").replace("http://localhost:8700", service.url))
        [words] = commands(example("serving.md", "curl", "sh").replace("localhost:8700", service.url), "curl")
        reply = json.loads(subprocess.check_output(["curl", "-fsS", "--noproxy", "*", *words], timeout=300))
    said, *_, document = capsys.readouterr().out.splitlines()
    assert (said, reply["answer"], document) == ("90 days", "90 days", "harrowglen-junidrift.md")


def test_a_run_of_the_tutorials_environment_answers_a_new_prompt(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *given: None)
    source = "\n".join(blocks(ROOT / "docs/tutorials/environment.md", "python")[:5])
    (tmp_path / "orders.py").write_text(source)
    config = QUICK | {"warm_start.demonstrations": 2, "dev.tasks": 2}
    train(f"{tmp_path}/orders.py:Orders", out=(out := tmp_path / "run"), model=tiny(), config=config)
    question, world = "Where is customer 690's order?", run(source)

    def reply(**backend):
        with serving(tmp_path / "state", str(out), model=None, **backend) as service:
            client = openai.OpenAI(base_url=f"{service.url}/v1", api_key="unused")
            return client.chat.completions.create(
                model="run", messages=[{"role": "user", "content": question}]
            )

    def play(body):
        """The tiny model can't do the task, so this takes its seat."""
        *_, last = body["messages"][-1]["content"].split()
        turns = [("find", '{"customer": 690}')], [("track", f'{{"order": {last}}}')], []
        calls = turns[sum(message["role"] == "tool" for message in body["messages"])]
        return completion(None if calls else last, calls)

    assert reply().choices[0].message.content == ask(out, question).answer
    with chat_server(play) as model:
        played = reply(chat=model)
    assert played.choices[0].message.content == world["CITY_OF"][world["ORDER_OF"][690]]
    assert [call["name"] for call in played.outrider["calls"]] == ["find", "track"]
