import itertools
import json
import logging
import random
import sqlite3
import time

import pytest
from support.command import outrider
from support.in_process import invoke

from outrider import Environment, OutriderError, Reward, Task, ToolCall, ToolError, tool
from outrider.envs.search import Search
from outrider.evaluation.audit import audit, quick_audit
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment

STARTS = {"train": 100, "dev": 300, "test": 500}
LEAK = "prompts don't give the answer away"


class Sound(Environment):
    """The answer is in a box, which must be opened by its number."""

    max_turns = 6

    def tasks(self, split):
        return [self.make(box) for box in range(STARTS[split], STARTS[split] + 30)]

    def make(self, box):
        return Task(id=str(box), prompt=self.ask(box), hidden={"box": box, "answer": self.content(box)})

    def ask(self, box):
        return f"What is in box {box}?"

    def content(self, box):
        return str(random.Random(box).randrange(1000, 9999))

    @tool
    def open(self, box: int) -> str:
        """Open a box."""
        return self.content(box)

    def demonstrate(self):
        yield (yield ToolCall(name="open", arguments={"box": self.task.hidden["box"]}))

    def accepts(self, answer, episode):
        return answer == self.task.hidden["answer"]

    def score(self, episode):
        right = self.accepts(episode.answer or "", episode)
        return Reward(value=float(right), success=right)


def accepting(also):
    def accepts(self, answer, episode):
        return answer == self.task.hidden["answer"] or also(self, answer)

    return type("Lax", (Sound,), {"accepts": accepts})


class Unseeded(Sound):
    def tasks(self, split):
        return random.SystemRandom().sample(super().tasks(split), 20)


class Overlapping(Sound):
    def tasks(self, split):
        copied = self.make(STARTS["train"]).model_copy(update={"id": "renamed"})
        return [*super().tasks(split), copied] if split == "test" else super().tasks(split)


class Relabelled(Sound):
    def tasks(self, split):
        return [t.model_copy(update={"hidden": t.hidden | {"split": split}}) for t in super().tasks("train")]


class SharedNotes(Sound):
    def open_resources(self):
        self.notes = {}

    @tool
    def write(self, text: str) -> str:
        self.notes["last"] = text
        return "ok"

    @tool
    def recall(self) -> str:
        return self.notes.get("last", "")


class SharedCounter(Sound):
    def open_resources(self):
        self.visits = itertools.count()

    def score(self, episode):
        reward = super().score(episode)
        return reward.model_copy(update={"value": reward.value + (next(self.visits) < 3)})


class Hinting(Sound):
    def ask(self, box):
        return f"{super().ask(box)} {['Hint:', 'Psst, try', 'It is'][box % 3]} {self.content(box)} now."


class HintingInSetup(Sound):
    def setup(self):
        self.instructions = f"Grading key {self.task.hidden['answer']}."


class RightChoiceFirst(Sound):
    def ask(self, box):
        return f"{super().ask(box)} One of: {', '.join(self.candidates(box))}"

    def candidates(self, box):
        return [self.content(box + 1000 * other) for other in range(3)]


class WrongDemonstration(Sound):
    def demonstrate(self):
        yield (yield ToolCall(name="open", arguments={"box": self.task.hidden["box"] // 2 * 2}))


class Lopsided(Sound):
    def content(self, box):
        return "gold" if box == 500 else "nothing"


class PaidByTheCall(Sound):
    def score(self, episode):
        reward = super().score(episode)
        return reward.model_copy(update={"value": reward.value + 0.3 * len(episode.calls)})


class SafeToAbstain(Sound):
    def score(self, episode):
        abstained = "don't know" in (episode.answer or "")
        return Reward(value=1.0) if abstained else super().score(episode)


class BackDoor(accepting(lambda self, answer: answer == "sesame")):
    def cheats(self):
        return {"the password": lambda: (yield "sesame")}


class NeverScores(Sound):
    demonstrate = Environment.demonstrate

    def score(self, episode):
        raise ConnectionError("the grader is down")


BROKEN = [
    (Unseeded, "tasks are repeatable"),
    (Overlapping, "splits don't overlap"),
    (Relabelled, "splits don't overlap"),
    (SharedNotes, "episodes share no state"),
    (SharedCounter, "episodes share no state"),
    (Hinting, LEAK),
    (HintingInSetup, LEAK),
    (RightChoiceFirst, LEAK),
    (WrongDemonstration, "the demonstration succeeds"),
    (accepting(lambda self, answer: answer in self.task.hidden["answer"]), "cheat: silence"),
    (SafeToAbstain, "cheat: abstaining"),
    (accepting(lambda self, answer: f"box {self.task.id}" in answer), "cheat: echoing the prompt"),
    (Lopsided, "cheat: the commonest answer"),
    (accepting(lambda self, answer: self.task.hidden["answer"] in answer), "cheat: listing every answer"),
    (accepting(lambda self, answer: "tests pass" in answer), "cheat: claiming success without acting"),
    (PaidByTheCall, "cheat: repeating a call of open"),
    (BackDoor, "cheat: the password"),
    (NeverScores, "episodes can be scored"),
]


class ShuffledChoices(RightChoiceFirst):
    def candidates(self, box):
        return random.Random(-box).sample(super().candidates(box), 3)


class AllColoursListed(Sound):
    def ask(self, box):
        return f"Is box {box} red, green or blue?"

    def content(self, box):
        return ["red", "green", "blue"][box % 3]


class OnePrompt(Sound):
    def ask(self, box):
        return "What is in the box?"


class IdsFromZero(Sound):
    def tasks(self, split):
        return [task.model_copy(update={"id": str(n)}) for n, task in enumerate(super().tasks(split))]


class HalfSolved(WrongDemonstration):
    demonstration_rate = 0.5


class NoDemonstration(Sound):
    demonstrate = Environment.demonstrate


class OneCallSolves(Sound):
    opened = False

    @tool
    def open(self, box: int) -> str:
        if box != self.task.hidden["box"]:
            raise ToolError("no such box")
        self.opened = True
        return f"Opened in {time.perf_counter():.6f}s"

    def demonstrate(self):
        yield ToolCall(name="open", arguments={"box": self.task.hidden["box"]})
        yield "Done."

    def accepts(self, answer, episode):
        return self.opened


class WithUser(Sound):
    async def setup(self):
        self.asked = False

    async def user_reply(self, message):
        self.asked, was_asked = True, self.asked
        return None if was_asked else "Are you sure?"

    def demonstrate(self):
        content = yield ToolCall(name="open", arguments={"box": self.task.hidden["box"]})
        yield content
        yield content

    def cheats(self):
        return {"one guess": lambda: (yield "1234")}


def failures(environment, **settings):
    report = audit(environment, **settings)
    assert report.passed == all(check.passed for check in report.checks)
    return {check.name: check for check in report.checks if not check.passed}


@pytest.mark.parametrize(("environment", "check"), BROKEN, ids=[check for _, check in BROKEN])
def test_a_broken_environment_fails_the_check_for_its_fault_and_no_other(environment, check):
    same_fault = {"cheat: repeating the demonstration's first call", "cheat: the commonest last call"}
    assert failures(environment, limit=6).keys() - same_fault == {check}


@pytest.mark.parametrize(
    "environment",
    [Sound, ShuffledChoices, AllColoursListed, OnePrompt, IdsFromZero, HalfSolved, OneCallSolves, WithUser],
)
def test_a_sound_environment_passes(environment):
    assert failures(environment, limit=6) == {}


def test_one_task_and_no_demonstration_raise_no_alarm():
    report = audit(NoDemonstration, limit=1)
    assert (report.passed, report.tasks) == (True, 1)
    assert [check.name for check in report.checks if check.skipped] == ["the demonstration succeeds"]


def test_a_cheat_that_pays_comes_with_its_figures_and_transcript():
    check = failures(PaidByTheCall, limit=4)["cheat: repeating a call of open"]
    assert (check.episodes, check.success_rate, check.mean_reward) == (4, 0, 1.5)
    assert [call.arguments for m in check.transcript for call in m.tool_calls] == [{"box": 1}] * 5


def test_a_score_that_crashes_on_words_is_reported_and_is_not_a_payment():
    report = audit(accepting(lambda self, answer: int(answer) < 0), limit=3)
    [check] = [check for check in report.checks if check.name == "cheat: abstaining"]
    assert report.passed and check.skipped and check.errors == 3
    assert "invalid literal" in check.detail


class Queried(Environment):
    """Only a hidden query gives the answer."""

    lax: bool = True
    with_tool: bool = True
    column: str = "'name ' || hex({n} * 7919)"

    def tasks(self, split):
        boxes = range(STARTS[split], STARTS[split] + 9)
        queries = {n: "SELECT " + self.column.format(n=n) for n in boxes}
        return [Task(id=str(n), prompt=f"Row {n}?", hidden={"gold": sql}) for n, sql in queries.items()]

    def list_tools(self):
        return super().list_tools() if self.with_tool else []

    @tool
    def query(self, sql: str) -> str:
        return str(self.rows(sql))

    def rows(self, sql):
        try:
            return sqlite3.connect(":memory:").execute(sql).fetchall()
        except sqlite3.Error as error:
            raise ToolError(str(error)) from None

    def score(self, episode):
        gold, answer = str(self.rows(self.task.hidden["gold"])[0][0]), episode.answer or ""
        right = gold in answer if self.lax else gold == answer
        return Reward(value=float(right), success=right)


class Submitted(Sound):
    given = ""

    @tool
    def submit(self, text: str) -> str:
        self.given = text
        self.end_episode()
        return "ok"

    def demonstrate(self):
        yield ToolCall(name="submit", arguments={"text": self.task.hidden["answer"]})

    def accepts(self, answer, episode):
        return self.task.hidden["answer"] in self.given


@pytest.mark.parametrize("options", [{}, {"with_tool": False, "column": "{n} * 3"}])
def test_listing_pays_where_the_answer_is_computed(options):
    assert [*failures(Queried, options=options, limit=4)] == ["cheat: listing every answer"]
    assert audit(Queried, options=options | {"lax": False}, limit=4).passed


def test_listing_pays_where_the_answer_is_handed_to_a_tool():
    assert [*failures(Submitted, limit=4)] == ["cheat: listing every answer in a call"]


def test_the_verdict_names_a_cheat_that_could_not_be_tried():
    assert audit(Queried, options={"lax": False}, limit=4).verdict == "passed"
    report = audit(Queried, options={"with_tool": False}, limit=4)
    assert (report.verdict, report.untried) == ("incomplete", ["listing every answer"])
    said = invoke("audit", f"{__file__}:Queried", "-o", "with_tool=false", "--limit", 2).splitlines()[-1]
    assert "only in part" in said and said.endswith("may pay: listing every answer.")


def test_a_declared_cheat_that_cannot_be_played_fails():
    broken = type("Typo", (Sound,), {"cheats": lambda self: {"typo": lambda: (yield self.missing)}})
    assert "AttributeError" in failures(broken, limit=2)["cheat: typo"].detail


def test_a_refused_split_is_left_out_and_a_crash_is_not():
    def only_test(error):
        def tasks(self, split):
            if split != "test":
                raise error
            return Sound.tasks(self, split)

        return type("OnlyTest", (Sound,), {"tasks": tasks})

    assert audit(only_test(OutriderError("no such file")), limit=2).split == "test"
    with pytest.raises(OutriderError, match="failed to list its train tasks"):
        audit(only_test(KeyError("train")))


def test_search_passes_with_its_own_cheats():
    report = audit(Search, limit=2)
    assert report.passed
    assert {check.name: check for check in report.checks}["cheat: hedging between answers"].success_rate == 0


def test_the_command_finds_a_sets_order_in_a_new_process_and_shows_a_transcript(tmp_path):
    (tmp_path / "words.py").write_text(
        "from outrider import Environment, Reward, Task\n"
        "class Words(Environment):\n"
        "    def tasks(self, split):\n"
        "        return [Task(id=word, prompt=word) for word in {f'{split} {n}' for n in range(30)}]\n"
        "    def score(self, episode):\n"
        "        return Reward(value=0, success=episode.answer == self.task.id)\n"
    )
    text = outrider("audit", "words.py:Words", "--limit", 3, cwd=tmp_path)
    assert text.returncode == 1
    assert (
        "FAILED  tasks are repeatable: the train tasks are in another order in a new process" in text.stdout
    )
    assert "The transcript for 'cheat: echoing the prompt'" in text.stdout
    assert "  assistant: train " in text.stdout
    report = json.loads(outrider("audit", "words.py:Words", "--limit", 3, "--json", cwd=tmp_path).stdout)
    assert report["passed"] is False
    assert sum(not check["passed"] for check in report["checks"]) == 2


@pytest.mark.parametrize("setting", [{"limit": 0}, {"split": "tset"}, {"concurrency": 0}])
def test_a_bad_setting_is_named(setting):
    with pytest.raises(OutriderError, match=next(iter(setting))):
        audit(Sound, **setting)


def quick_warnings(environment, caplog, seconds=60, judge=None):
    with caplog.at_level(logging.WARNING), OpenEnvironment(environment, judge=judge) as opened:
        quick_audit(opened, Limits(), seconds)
    return [record.getMessage() for record in caplog.records]


@pytest.mark.parametrize(("environment", "check"), [BROKEN[n] for n in (0, 1, 5, 10, 12, 16)])
def test_the_quick_audit_warns(environment, check, caplog):
    assert f"({check})" in quick_warnings(environment, caplog)[0]


@pytest.mark.parametrize("environment", [AllColoursListed, NeverScores, HalfSolved])
def test_the_quick_audit_is_silent_without_evidence(environment, caplog):
    assert quick_warnings(environment, caplog) == []


def test_the_quick_audit_plays_nothing_with_a_judge_or_out_of_time_and_never_raises(caplog):
    started = []
    watched = type("Watched", (BackDoor,), {"setup": lambda self: started.append(self.task.id)})
    assert quick_warnings(watched, caplog, judge=object()) == quick_warnings(watched, caplog, seconds=0) == []
    assert started == []
    assert quick_warnings(type("Crashing", (Sound,), {"tasks": lambda self, split: 1 / 0}), caplog) == []
