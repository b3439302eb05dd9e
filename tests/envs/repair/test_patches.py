import ast
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from outrider.envs.repair.generated import mutations
from outrider.envs.repair.patches import changed_paths, lines_of, write_diff
from outrider.envs.repair.run_tests import agrees_with_everything
from outrider.envs.repair.scripts import demonstrate
from outrider.envs.repair.tasks import is_protected
from outrider.envs.repair.trees import File
from outrider.sandbox.files import replace_once

TEXTS = st.lists(
    st.sampled_from(["a\n", " b\n", "\n", "-- a/x\n", "++ b/x\n", "c\f\\", "é\r\n"]), max_size=14
).map("".join)


@settings(max_examples=40)
@given(st.none() | TEXTS, st.none() | TEXTS, st.sampled_from(["f.py", "a b/é f.py"]))
def test_git_applies_our_diffs(tmp_path_factory, old, new, name):
    file = (folder := tmp_path_factory.mktemp("diff")) / name
    if old is not None:
        file.parent.mkdir(exist_ok=True)
        file.write_bytes(old.encode())
    if diff := write_diff(name, old, new):
        subprocess.run(["git", "apply", "--whitespace=nowarn"], input=diff.encode(), cwd=folder, check=True)
        assert changed_paths(diff) == {name}
    assert (file.read_bytes().decode() if file.exists() else None) == new


@given(TEXTS.filter(bool), TEXTS)
def test_a_demonstrations_edits_give_the_fixed_file(old, new):
    old, new = (text.replace("\r", "") for text in (old, new))
    data = old.encode()
    for action in demonstrate("", write_diff("f", old, new), {"f": File(data)}):
        if getattr(action, "name", "") == "edit":
            data = replace_once("f", data, action.arguments["old"], action.arguments["new"])
    assert data.decode() == new


def test_renamed_and_quoted_paths_are_read():
    patch = (
        "diff --git a/old.py b/sub/new.py\nsimilarity index 100%\nrename from old.py\nrename to sub/new.py\n"
        'diff --git "a/\\303\\251.py" "b/\\303\\251.py"\nnew file mode 100644\n'
    )
    assert changed_paths(patch) == {"old.py", "sub/new.py", "é.py"}


@pytest.mark.parametrize(
    "path",
    [
        *("tests/data.json", "pkg/tests/fakes.py", "pkg/test_a.py", "test_a/__init__.py", "a_test.py"),
        *("conftest.py", "pkg/conftest.py", "sitecustomize/__init__.py", "usercustomize.py", "x.pth"),
        *(
            "pytest.ini",
            "pytest.toml",
            "tox.ini",
            "setup.cfg",
            "pyproject.toml",
            "x-1.dist-info/entry_points.txt",
        ),
        *("pytest.py", "src/unittest/__init__.py", "math.py", "numpy.py", "pkg/a.pyc", "pkg/a.so"),
        *(".git/config", ".gitattributes", "../a.py", "a\n+++ b/conftest.py", 'a".py'),
    ],
)
def test_a_path_that_steers_the_tests_is_protected(path):
    assert is_protected(path, True, (), ["numpy"])


@pytest.mark.parametrize(
    "path", ["pkg/math.py", "pkg/testing.py", "pkg/test/client.py", "latest.py", "README.md"]
)
def test_source_is_not_protected(path):
    assert not is_protected(path, True, ())


def test_each_mutation_changes_one_line_of_a_function():
    source = (
        'LIMIT = 1 + 2\ndef f(a, b):\n    é = f"{a + 1}"; a += 1\n    return not a or max(é, b) is not None\n'
    )
    changed = [set(lines_of(m.apply(source))) - set(lines_of(source)) for m in mutations(source)]
    assert [line.strip() for [line] in changed] == [
        'é = f"{a + 1}"; a -= 1',
        'é = f"{a + 1}"; a += 2',
        "return a or max(é, b) is not None",
        "return not a and max(é, b) is not None",
        "return not a or min(é, b) is not None",
        "return not a or max(é, b) is None",
    ]


def test_every_mutation_of_real_code_is_python():
    source = Path(write_diff.__code__.co_filename).read_text()
    assert len(found := mutations(source)) > 50
    original = ast.dump(ast.parse(source))
    assert all(ast.dump(ast.parse(mutation.apply(source))) != original for mutation in found[::3])


def test_an_agreeable_object_is_found_wherever_equality_would_reach_it():
    class Choosy:
        def __eq__(self, other):
            return isinstance(other, int)

    class Holder:
        def __init__(self, value):
            self.value = value

        def __eq__(self, other):
            return self.value == other.value

    assert agrees_with_everything({"a": [(1, Holder(Choosy()))]})
    (loop := []).append(loop)
    assert not agrees_with_everything([loop, Holder(1), pytest.approx(2), range(9), {1: {2}}])
