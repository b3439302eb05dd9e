import pytest
from support.playing import Echo

from outrider import Environment, OutriderError, Task
from outrider.rollouts.loading import OpenEnvironment, find_environment

SOURCE = """
from __future__ import annotations
from dataclasses import dataclass
from neighbour_of_mine import SIZE
from outrider import Environment

@dataclass
class Shape:
    size: int = SIZE

class Mine(Environment):
    shape: Shape = Shape()
    def tasks(self, split): return []
    def score(self, episode): return None
"""


def test_a_built_in_is_found_by_entry_point():
    assert find_environment("search").__name__ == "Search"


def test_a_file_may_import_its_neighbours_and_is_known_by_its_code(tmp_path):
    def fingerprint(folder, source):
        folder.mkdir()
        (folder / "neighbour_of_mine.py").write_text("SIZE = 4")
        (folder / "mine.py").write_text(source)
        with OpenEnvironment(f"{folder}/mine.py:Mine") as opened:
            assert opened.prototype.shape.size == 4
            return opened.fingerprints()

    original = fingerprint(tmp_path / "a", SOURCE)
    assert fingerprint(tmp_path / "moved", SOURCE) == original
    assert fingerprint(tmp_path / "helped", SOURCE + "def helper(): pass") != original
    assert fingerprint(tmp_path / "edited", SOURCE.replace("return None", "return 1")) != original


@pytest.mark.parametrize(
    ("name", "source", "message"),
    [
        ("serch", "", "did you mean 'search'"),
        ("{}/other.py:A", "", "no Python file"),
        ("{}/mine.py", "", "name the class too"),
        ("{}/mine.py:A", "A = 1", "no environment 'A'"),
        ("{}/mine.py:A", "\n1 / 0", r"ZeroDivisionError.*mine.py, line 2"),
        ("{}/mine.py:A", "def", r"SyntaxError.*line 1"),
    ],
)
def test_an_environment_that_cannot_be_found_is_explained(tmp_path, name, source, message):
    (tmp_path / "mine.py").write_text(source)
    with pytest.raises(OutriderError, match=message):
        find_environment(name.format(tmp_path))


@pytest.mark.parametrize(
    ("tasks", "message"),
    [
        (lambda self, split: [Task(id="1", prompt="a")] * 2, "two test tasks with the id '1'"),
        (lambda self, split: ["a"], "gave a str"),
        (lambda self, split: [Task(id="1")], "prompt: Field required"),
        (Environment.tasks, "no `tasks` method"),
    ],
)
def test_bad_tasks_are_explained(tasks, message):
    with (
        pytest.raises(OutriderError, match=message),
        OpenEnvironment(type("Bad", (Echo,), {"tasks": tasks})) as opened,
    ):
        opened.tasks("test")
