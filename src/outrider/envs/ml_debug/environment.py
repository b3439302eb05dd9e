"""The environment: its tools, and where the agent's code may run."""

import json
import pickle
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError

from outrider import Episode, OutriderError, Reward, Script, Task, Tool, ToolError
from outrider.envs import read_hidden
from outrider.envs.hashes import digest
from outrider.envs.ml_debug import probe
from outrider.envs.ml_debug.cases import (
    Case,
    Level,
    Plan,
    balanced_accuracy,
    causes_at,
    generate,
    other_plan,
)
from outrider.envs.ml_debug.causes import EASY, FAULTS, NONE
from outrider.envs.ml_debug.data import DOMAINS, HELD_OUT, HIDDEN, SOURCES
from outrider.envs.ml_debug.reward import reward, write_diagnosis
from outrider.envs.ml_debug.scripts import debug, known_cheats
from outrider.envs.sandboxed import SandboxedEnvironment
from outrider.envs.simulated import Count, SimulatedEnvironment
from outrider.sandbox import Sandbox
from outrider.sandbox.files import clip

RUNS, MAX_RESULT_CHARS = 3, 600
# For each measuring tool, what the model is told of it, and more briefly if `easy` has it.
_MEASURES = {
    "label_association": ("Each numeric column's AUC alone, highest first.", "Each column's AUC."),
    "compare_splits": (
        "The columns that differ most in live rows: ratio of sds, shift in sds, share of unseen categories.",
        "Live rows against training rows.",
    ),
    "profile": (
        "Statistics of the numeric columns whose commonest value is most common.",
        "Commonest values.",
    ),
    "trace_pipeline": ("Follow the rows through sorting, splitting, scaling and serving.", None),
    "curves": ("The linear model's loss and weights, and the shipped model's scores.", "Loss and weights."),
    "errors": ("The linear model's error rate for each label and each source.", None),
}
_RESULTS: dict[str, TypeAdapter[Any]] = {
    "inspect": TypeAdapter(dict[str, str]),
    "predict": TypeAdapter(Annotated[list[bool], Field(min_length=HIDDEN, max_length=HIDDEN)]),
}
# Models send numbers and lists as such, and a union of types would lengthen every prompt.
Value = Annotated[str, BeforeValidator(lambda value: value if isinstance(value, str) else json.dumps(value))]


class MlDebug(SimulatedEnvironment, SandboxedEnvironment):
    """Find the one fault, if any, in a small machine-learning project, and repair it."""

    level: Level = "config"
    held_out: bool = False
    """The test split has domains, and forms of each bug, that the other splits lack."""
    context: Literal["own", "other"] = "own"
    """Whose facts `privileged_context` states. Another task's are a control."""
    train_tasks: Count = 4200
    dev_tasks: Count = 210
    test_tasks: Count = 420
    sandbox_seconds: float = 10.0
    sandbox_disk_mb: int = 16

    max_turns = 12
    answer_prefix = "Answer:"
    demonstration_rate = 0.9

    def __init__(self) -> None:
        if self.level == "easy":
            self.max_turns, self.max_reply_tokens = 6, 48
        self.instructions = _instructions(self.level)
        self._runs_left = RUNS

    def tasks(self, split: str) -> Iterator[Task]:
        held_out = self.held_out and split == "test"
        domains = [name for name in DOMAINS if (name in HELD_OUT) == held_out]
        for id, cause, seed in self.draw(split, causes_at(self.level)):
            plan = Plan(seed=seed, cause=cause, domain=domains[seed % len(domains)])
            # A logged score here would tell of the cause to an agent that reads no result.
            prompt = f"This project predicts {DOMAINS[plan.domain].partition(':')[0]}."
            yield Task(
                id="held-out-" * held_out + id, prompt=prompt, hidden=plan.model_dump(), topic=plan.cause
            )

    def open_resources(self) -> None:
        if self.level == "code":
            super().open_resources()

    def setup(self) -> None:
        self._project, self._reports = self._case.project, self._case.reports

    def list_tools(self) -> Sequence[Tool]:
        is_easy = self.level == "easy"
        tools = [
            Tool(name, words, {"type": "object", "properties": {}}, partial(self._measure, name))
            for name, both in _MEASURES.items()
            if (words := both[is_easy])
        ]
        repair = self.edit if self.level == "code" else self.set
        tools += map(Tool.from_function, [repair] if is_easy else [self.read, repair, self.run])
        return self.offer(tools)

    def read(self, file: Literal["config.toml", "features.py", "train.py"]) -> str:
        """Show a file."""
        return self._project.read(file)

    def set(self, key: str, value: Value) -> str:
        """Change a setting."""
        self._project = self._project.set(key, value, self._case.data.columns, SOURCES)
        self.note_change(setting=key, value=value)
        return "ok"

    def edit(self, file: Literal["features.py", "train.py"], old: str, new: str) -> str:  # type: ignore[override]
        """Replace text that occurs once in a file."""
        self._project = self._project.edit(file, old, new)
        return "ok"

    def run(self) -> str:
        """Train the project as it now is. The other tools then describe this run."""
        if not self._runs_left:
            raise ToolError(f"all {RUNS} runs are used")
        self._runs_left -= 1
        self._reports, printed = self._execute("inspect", self._case.data.live)
        return f"{printed}\n{self._measure('run')}".lstrip()

    def make_sandbox(self) -> Sandbox:
        box = Sandbox(limits=self.limits, packages=["numpy"])
        box.write("probe.py", Path(probe.__file__).read_bytes())
        return box

    def score(self, episode: Episode) -> Reward:
        case, score, reasons = self._case, self._case.faulty_score, {}
        if changes := self._project.changes_from(case.project):
            try:
                predictions, _ = self._execute("predict", case.data.hidden)
                score = balanced_accuracy(case.data.hidden_labels, predictions)
            except ToolError as error:
                score, reasons = 0.0, {"repair": str(error)}
        truth = self._plan.cause, case.data.place
        earned = reward(episode.answer, *truth, changes, score, case.faulty_score, case.repaired_score)
        return earned.model_copy(update={"reasons": reasons})

    def demonstrate(self) -> Script:
        return debug(self.level)

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        return known_cheats(self.level, self.gold_answer())

    def gold_answer(self) -> str:
        return write_diagnosis(self._plan.cause, self._case.data.place)

    def privileged_context(self) -> str:
        plan = self._plan if self.context == "own" else other_plan(self._plan, self.level)
        if plan.cause == NONE:
            return "The project has no fault. All its measurements are ordinary."
        place = generate(plan, self.level).data.place
        return f"The fault is {plan.cause}{f', in {place}' if place else ''}. {FAULTS[plan.cause].symptom}"

    def fingerprints(self) -> Mapping[str, str]:
        """NumPy may change its random streams, and with them every table."""
        case = generate(Plan(seed=0, cause=NONE, domain="retail"), self.level)
        labels, project = case.data.hidden_labels.tolist(), case.project
        return {"generator": digest([labels, project.config.model_dump(), dict(project.sources)])}

    def grading_notes(self, tasks: Sequence[Task]) -> Sequence[str]:
        notes = ["These are outrider's own tasks, so scores can't be compared with those of MLToolBench."]
        return [*notes, *super().grading_notes(tasks)]

    @cached_property
    def _plan(self) -> Plan:
        plan = read_hidden(self.task, Plan)
        if plan.cause not in causes_at(self.level):
            raise OutriderError(f"task {self.task.id} has {plan.cause}, which level {self.level} lacks")
        return plan

    @cached_property
    def _case(self) -> Case:
        return generate(self._plan, self.level)

    def _measure(self, tool: str, /, **ignored: Any) -> str:
        return clip(self._reports.get(tool, ""), MAX_RESULT_CHARS)

    def _execute(self, action: str, table: probe.Table) -> tuple[Any, str]:
        """Return one of the probe's results, and what the code printed. Only unedited code runs here."""
        job = self._case.job(self._project, table)
        if job.sources == self._case.project.sources:
            return getattr(probe, action)(job), ""
        # A new sandbox each time, so that nothing is left over for the graded run.
        with self.make_sandbox() as box:
            box.write(probe.JOB, pickle.dumps(tuple(job)))
            ran = box.run(["python3", "probe.py", action])
            self._spend(ran.seconds)
            if ran.timed_out:
                raise ToolError(f"the project ran for over {box.limits.seconds:g} s")
            if ran.exit_code:
                raise ToolError(f"the project failed:\n{ran.stderr.strip()[-MAX_RESULT_CHARS // 2 :]}")
            try:
                result = _RESULTS[action].validate_json(box.read(probe.RESULT))
            except (ToolError, ValidationError):
                raise ToolError("the project must give one prediction, 0 or 1, for each row") from None
        return result, clip(ran.output.strip(), MAX_RESULT_CHARS)


def _instructions(level: Level) -> str:
    if level == "easy":
        causes = ", ".join(f"{name} ({FAULTS[name].setting})" for name in EASY)
        return (
            "Find the project's fault, and fix its setting. Faults: "
            f"{causes.replace('live_divisor', 'live_divisor.COLUMN')}, none.\nEnd with Answer: fault: column"
        )
    how = "editing its code" if level == "code" else "changing its settings"
    return "\n".join(
        [
            "A project trains a classifier on labelled rows, and serves it on live rows. At most one fault "
            f"harms its balanced accuracy on live rows. Find it, and repair it by {how}, with as few changes "
            "as you can. Some oddities are harmless, and a true repair may lower the validation score.",
            "\nCauses:",
            *(f"- {name}: {cause.meaning}" for name, cause in FAULTS.items()),
            f"- {NONE}: change nothing",
            f"\nThe tools describe the last run, and you may run the project {RUNS} more times. End with "
            "`Answer: cause`, or with `Answer: cause: name` for a cause in one column or source.",
        ]
    )
