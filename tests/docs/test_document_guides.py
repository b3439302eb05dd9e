"""The documents tutorial and the opening examples of its guides, run as printed.

To keep them short, the language model is tiny, the encoders are not tuned, and each split has two questions.
"""

import json
import re
import shlex
import shutil
import subprocess
from contextlib import chdir
from functools import partial
from pathlib import Path

import pytest
from support.chat_server import chat_server, completion
from support.in_process import invoke
from support.manual import QUICK, ROOT, UNTUNED, blocks, commands, example, run, set_flags
from support.models import byte_tokenizer, qwen_style, save_tiny_model

import outrider

TUTORIAL = "tutorials/documents.md"
SHORT = QUICK | {"warm_start.demonstrations": 2}
# With no options, each command would write and index the whole sample again.
OWN_SAMPLE = ["-o", "index=sample.index", "-o", "questions=sample/questions"]
# The contract that the manual asks about.
CONTRACT = "harrowglen-junidrift.md"


def opening(page):
    return example(page, language="(?:sh|console)")


def steps(block):
    """Yield each command of a shell or console block, with the output that the manual shows for it."""
    text = block.replace("\\\n", "")
    if text.startswith("$ "):
        return [step.partition("\n")[::2] for step in re.split(r"^\$ ", text, flags=re.MULTILINE)[1:]]
    return [(line, "") for line in text.splitlines()]


def write_sample(line):
    shutil.rmtree("sample/questions", ignore_errors=True)
    run(shlex.split(line)[2])
    for split in Path("sample/questions").glob("*.jsonl"):
        split.write_text("".join(split.read_text().splitlines(keepends=True)[1:3]))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The pages share their files, as they would for a reader, so that repeated work is only resumed."""
    with chdir(folder := tmp_path_factory.mktemp("manual")):
        write_sample(opening("search.md").splitlines()[0])
        invoke("index", "sample/documents", "--out", "sample.index", "--no-semantic")
        yield folder


@pytest.fixture(scope="module")
def follow(folder, tiny):
    """Run a block, check the output that it shows, and return the output of its last command."""
    savings = {
        "index": ["--no-semantic"],
        "learn": [*set_flags(SHORT), "--no-semantic", *set_flags(UNTUNED)],
        "train": [*set_flags(SHORT), "--steps", 1, "--set", "dev.tasks=2"],
        "eval": ["--limit", 2, "--max-turns", 1, "--max-reply-tokens", 2],
        # The viewer's own tests start its server.
        "view": ["--report", "view.html"],
    }

    def follow(block):
        printed = ""
        for line, shown in steps(block):
            if line.startswith("python -c"):
                write_sample(line)
            elif line.startswith(("mkdir", "echo")):
                subprocess.run(line, shell=True, check=True)
            for name, *words in commands(line):
                # Of two values for a flag, the later one counts.
                model = ["--model", tiny()] if name in ("learn", "train") else []
                if words[0] == "search" and "-o" not in words:
                    words += OWN_SAMPLE
                printed = invoke(name, *model, *words, *savings.get(name, []))
                if "..." in shown:
                    assert printed.split()[0] == shown.split()[0]
                # The tutorial's wrong date comes only with embeddings, which take too long to make.
                elif shown and not shown.startswith("June 21"):
                    assert printed == shown
        return printed

    return follow


@pytest.fixture(scope="module")
def tutorial(follow):
    """The output of each of the tutorial's blocks."""
    return [follow(block) for block in blocks(ROOT / "docs" / TUTORIAL, "(?:sh|console)")]


def test_the_tutorial(tutorial):
    tuned, trained = (printed for printed in tutorial if "Tuned pipeline" in printed)
    assert "Agent after" not in tuned
    assert "Agent after RL" in trained
    assert Path("runs/contracts/report.html").exists()
    assert run(example(TUTORIAL, "Agent("))["answer"].answer == "90 days"
    row = json.loads(example(TUTORIAL, language="json"))
    assert row in map(json.loads, Path("sample/questions/test.jsonl").read_text().splitlines())


def test_asking(follow):
    follow(opening("ask.md"))
    names = run(example("ask.md", "Agent("))
    assert (names["answer"].answer, len(names["answers"])) == ("90 days", 2)
    assert names["later"].answer == "13 June 2021"


def test_asking_about_every_document(follow):
    follow(opening("every-document.md"))
    cited = [each.document for each in run(example("every-document.md", "Agent("))["listed"].citations]
    assert cited == ["alderloom-rushspire.txt", "quillglen-harrowmere.txt", "quillreach-teaseldrift.md"]


def test_learning(tutorial, follow, tiny, monkeypatch, capsys):
    assert CONTRACT in follow(opening("learn.md"))
    short = partial(outrider.learn, model=tiny(), semantic=False, config=SHORT | UNTUNED)
    monkeypatch.setitem(vars(outrider), "learn", short)
    assert len(run(example("learn.md", "outrider.learn("))["report"].rows) == 4
    assert "Tuned pipeline" in capsys.readouterr().out


def test_indexing(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (sample, _), (index, _), *searches = steps(opening("indexing.md"))
    write_sample(sample)
    # The other contracts keep their numbers, and leave little to embed.
    for document in Path("sample/documents").iterdir():
        if document.name != CONTRACT:
            document.write_text(document.name[::-1])
    invoke(*commands(index)[0])
    for line, shown in searches:
        assert invoke(*commands(line)[0]) == shown
    run(example("indexing.md", "build_index("))
    assert "laws of Vermont" in capsys.readouterr().out


def test_checking_a_file(follow):
    follow(opening("file-formats.md"))


def test_preparing_questions(follow):
    Path("mine.csv").write_text(example("questions.md", language="csv"))
    follow(opening("questions.md"))
    assert "governed by the laws of Vermont" in Path("located.csv").read_text(encoding="utf-8")


def test_measuring_another_system(follow):
    Path("answers.jsonl").write_text(example("measuring.md", language="json"))
    assert "runs/mine: 50.0%" in follow(opening("measuring.md"))


def test_training_a_search_agent(follow):
    assert "Episodes: 2 scored" in follow(opening("search.md"))
    run(example("search.md", "parse_answer("))


def test_viewing(follow):
    follow(opening("viewer.md"))
    assert "Each invoice falls due 90 days" in Path("view.html").read_text(encoding="utf-8")


def test_exporting(follow, folder, monkeypatch):
    follow(opening("export.md"))
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", folder / "cache")
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)
    assert list(run(example("export.md", "load_dataset("))["episodes"]["phase"]) == ["rl", "rl"]


def test_comparing_and_scoring_again(follow):
    assert "Noise: first to itself" in follow(opening("comparing.md"))
    assert "Difference: +0.0 points" in follow(example("comparing.md", "rescore", "sh"))


def test_diagnosing_and_tracking(follow):
    follow(block := opening("diagnoses.md"))
    [[_, logs]] = commands(block, "tensorboard")
    assert list(Path(logs).rglob("events.*"))
    run(example("diagnoses.md", "diagnose("))


def test_a_hosted_model(follow, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "a-test-key")
    with chat_server(lambda body: completion("I give up.")) as server:
        block, replaced = re.subn(r"https://\S+", server.url, opening("providers.md"))
        assert replaced == 1
        follow(block)
    assert set(server.keys) == {"Bearer a-test-key"}


def test_a_local_model(follow, tmp_path):
    template = qwen_style(opening="{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}")
    model = save_tiny_model(tmp_path, "qwen3", byte_tokenizer(template))
    assert "Episodes: 2 scored" in follow(opening("models.md").replace("Qwen/Qwen3-0.6B", str(model)))
