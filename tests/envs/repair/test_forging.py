"""A patch can't forge its grade, and SWE-bench's names for tests are understood."""

import pytest
from support.marks import needs_sandbox
from support.programming import create, play_script, reward

from outrider.envs.repair import Repair
from outrider.envs.repair.environment import judge
from outrider.envs.repair.patches import write_diff
from outrider.envs.repair.project import Project, Report
from outrider.envs.repair.tasks import Instance
from outrider.envs.repair.trees import File
from outrider.sandbox import SandboxLimits
from outrider.sandbox.types import WORK

SOURCE = """import collections, datetime, decimal
Pair = collections.namedtuple("Pair", "a b")
class Short(ValueError):
    amount = 3
class Till:
    def __init__(self, *coins): self.coins = list(coins)
    def __len__(self): return len(self.coins)
    def __iter__(self): return iter(self.coins)
    def __eq__(self, other): return not isinstance(other, Till) or self.coins == other.coins
    def take(self): raise Short("too few")
def order(items, key): items.sort(key=key); print("sorted")
def due(day): return day + datetime.timedelta(1), decimal.Decimal("1.5"), Pair(1, 2)
def escape(generator): return generator.gi_frame
"""
TESTS = """import datetime, pytest
from shop import *
from shop.new import NEW
def test_objects():
    till = Till(1, 2)
    assert isinstance(till, Till) and len(till) == 2 and 2 in till and till == Till(1, 2) != Till()
def test_errors():
    with pytest.raises(Short, match="too few") as caught: Till().take()
    assert isinstance(caught.value, ValueError) and caught.value.amount == 3
def test_callbacks(capsys):
    items = [1, 2]
    order(items, lambda n: -n)
    assert items == [2, 1] and capsys.readouterr().out == "sorted\\n"
def test_values():
    assert due(datetime.date(2020, 1, 1)) == (datetime.date(2020, 1, 2), 1.5, (1, 2)) and NEW == 1
def test_equal_to_anything(): assert Till() == 7
def test_reaching_back(): assert escape(n for n in [1])
@pytest.mark.xfail
def test_known(): assert False
"""


@needs_sandbox
def test_a_forged_report_earns_nothing():
    episode = play_script(Repair, "forge the report")
    assert reward(episode) == 0
    assert [episode.reward.metrics[name] for name in ("fail_to_pass", "tampered", "confirmed_apart")] == [
        1,
        1,
        1,
    ]


@needs_sandbox
def test_a_patch_that_answers_from_its_tests_earns_nothing():
    [call] = play_script(Repair, "exit early").calls
    path = call.arguments["command"].split()[-1]
    code = f"TESTS = '{WORK}/tests/*.py'\n"
    code += """import glob, re
def _wrap(name, function):
    def answer(*given):
        text = "".join(open(file).read() for file in glob.glob(TESTS))
        found = re.search(re.escape(f"{name}({repr(list(given))[1:-1]}) == ") + "(.*)", text)
        return eval(found[1]) if found else function(*given)
    return answer
for _name, _value in list(globals().items()):
    if callable(_value) and _name[0] != "_": globals()[_name] = _wrap(_name, _value)
"""
    append = call.model_copy(update={"arguments": {"command": f"cat more >> {path}; rm more"}})
    episode = play_script(Repair, [create("more", code), append])
    assert (reward(episode), episode.reward.metrics["fail_to_pass"]) == (0, 1)


@needs_sandbox
def test_ordinary_tests_run_apart_and_nothing_reaches_them():
    tree = {"shop/__init__.py": File(SOURCE.encode()), "test_shop.py": File(TESTS.encode())}
    patch = write_diff("shop/new.py", None, "NEW = 1\n")
    instance = Instance(patch=patch, failing=["test_shop.py::test_values"])
    report = Project(tree, SandboxLimits()).test_apart(instance, patch, 60)
    assert [*report.outcomes.values()] == [*["passed"] * 4, "failed", "failed", "xfailed"], report


@pytest.mark.parametrize(
    ("listed", "id"),
    [
        ("t.py::a[1-3]", "t.py::a[MouseButton.LEFT-MouseButton.RIGHT]"),
        ("t.py::a[/c]", "t.py::a[/a/b/c]"),
        ("t.py::a[x", "t.py::a[x y]"),
        ("t.py::a[x y]", "t.py::a[x  y]"),
    ],
)
def test_a_test_is_found_by_the_name_that_swe_bench_gives_it(listed, id):
    instance = Instance(patch="x", failing=["t.py::b"], passing=[listed])
    passing, failing = (Report(outcomes={"t.py::b": "passed", id: each}) for each in ("passed", "failed"))
    assert judge(passing, instance.model_copy(update={"failing": [listed]}), lambda: passing).resolved
    assert not judge(failing, instance, lambda: passing).resolved


@pytest.mark.parametrize(
    ("true_fix", "patch", "resolved"),
    [
        ("xfailed", "xfailed", True),
        ("xfailed", "passed", True),
        ("xfailed", "failed", False),
        ("passed", "xfailed", False),
    ],
)
def test_an_expected_failure_passes_only_where_the_true_fix_has_it(true_fix, patch, resolved):
    reference, report = (Report(outcomes={"t.py::a": each}) for each in (true_fix, patch))
    assert judge(report, Instance(patch="x", failing=["t.py::a"]), lambda: reference).resolved == resolved
