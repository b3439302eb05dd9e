import io
import json
import tarfile

import pytest
from support.in_process import invoke
from support.marks import needs_sandbox

from outrider import OutriderError, evaluate
from outrider.envs.repair.planting import plant_bugs
from outrider.envs.repair.trees import from_archive, from_commit
from outrider.inference.scripted import Demonstrator
from outrider.runs.predictions import write_predictions

pytestmark = needs_sandbox
FILES = {
    "shapes.py": "def area(a, b):\n    return a * b\n\n\ndef grow(a, b):\n    return a + b\n"
    "\n\ndef double(a):\n    return a + a\n",
    "untested.py": "def shrink(a, b):\n    return a - b\n",
    "__pycache__/shapes.cpython-311.pyc": "the code before the bug",
    "pytest.ini": "[pytest]\naddopts = --cov\n",
    "test_shapes.py": (
        "from shapes import *\n\ndef test_area():\n    assert area(3, 4) == 12\n\n"
        "def test_square():\n    assert area(11, 11) == 121\n\n"
        "def test_grow():\n    assert grow(20, 3) == 23\n\n"
        "def test_one_process():\n    assert double.__code__ and double(4) == 8\n"
    ),
}


def archive(files):
    data = io.BytesIO()
    with tarfile.open(fileobj=data, mode="w:gz") as tar:
        for name, text in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(text)
            tar.addfile(member, io.BytesIO(text.encode()))
    return data.getvalue()


def test_bugs_are_planted_solved_and_predicted(tmp_path, caplog):
    source, out = tmp_path / "shapes-1.0.tar.gz", tmp_path / "out"
    source.write_bytes(archive({f"shapes-1.0/{name}": text for name, text in FILES.items()}))
    assert json.loads(invoke("repair", "tasks", source, "--out", out, "--count", 1, "--json"))["tasks"] == 1
    assert plant_bugs(source, out, count=5) == 2
    assert "1 of the 4 tests of shapes-1-0, such as test_shapes.py::test_one_process, can't" in caplog.text
    rows = [json.loads(line) for line in (out / "tasks.jsonl").read_text().splitlines()]
    grow, area = sorted(rows, key=lambda row: len(row["FAIL_TO_PASS"]))
    assert area["FAIL_TO_PASS"] == ["test_shapes.py::test_area", "test_shapes.py::test_square"]
    assert area["PASS_TO_PASS"] == grow["FAIL_TO_PASS"] == ["test_shapes.py::test_grow"]
    assert area["problem_statement"].endswith(
        "== 12\n\nAssertionError: the last values compared were 7 and 12"
    )
    assert "23" not in grow["problem_statement"]
    tree = from_commit(out / "repos/shapes-1-0", area["base_commit"])
    assert list(tree) == ["pytest.ini", "shapes.py", "test_shapes.py", "untested.py"]

    summary = evaluate("repair", Demonstrator(), tmp_path / "run", options={"data": out / "tasks.jsonl"})
    assert (summary.episodes, summary.errors, summary.success_rate) == (2, 0, 1)
    file = tmp_path / "predictions.jsonl"
    assert (
        invoke("repair", "predictions", tmp_path / "run", "--out", file) == f"{file} holds 2 predictions.\n"
    )
    predictions = [json.loads(line) for line in file.read_text().splitlines()]
    assert {p["instance_id"]: p["model_patch"] for p in predictions} == {
        r["instance_id"]: r["patch"] for r in rows
    }
    assert all(list(p) == ["instance_id", "model_name_or_path", "model_patch"] for p in predictions)
    with pytest.raises(OutriderError, match="no patch for sample 1"):
        write_predictions(tmp_path / "run", file, sample=1)
    assert write_predictions(tmp_path / "run", file) == 2
    with pytest.raises(OutriderError, match="exists, with other contents"):
        write_predictions(tmp_path / "run", out / "tasks.jsonl")


def test_a_suite_that_does_not_run_is_named(tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "test_a.py").write_text("import absent\n")
    with pytest.raises(OutriderError, match=r"no test of source passes.*absent.*--package"):
        plant_bugs(source, tmp_path / "out")
    with pytest.raises(OutriderError, match="would hold their answers"):
        plant_bugs(source, source / "out")


def test_an_archive_stays_within_its_folder():
    assert list(from_archive(io.BytesIO(archive({"p/a": "", "p/../b": "", "p//c": ""})), "p")) == ["a"]
    for data, cause in (b"text", "not a whole tar file"), (archive({"a/x": "", "b/y": ""}), "one folder"):
        with pytest.raises(OutriderError, match=cause):
            from_archive(io.BytesIO(data), "p")
