"""The repair suite: find what lowered an outcome, with a budget of experiments, and set the controls."""

import csv
import io
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
from pydantic import Field, FiniteFloat

from outrider import Episode, OutriderError, Reward, Script, Task, Tool, ToolError
from outrider.envs import read_hidden
from outrider.envs.causal.files import ReadsWorlds, read_world
from outrider.envs.causal.generator import FEWEST_CONTROLS, KINDS, MOST_CONTROLS, Kind, Plan, generate
from outrider.envs.causal.investigator import Catalog, investigate, known_cheats, try_each
from outrider.envs.causal.simulator import UNITS, Columns
from outrider.envs.causal.worlds import Answer, World, read_answer
from outrider.envs.sandboxed import SandboxedEnvironment
from outrider.final_answer import marked_answer
from outrider.sandbox import Sandbox

EXPERIMENTS = 15
_EASY_KINDS: tuple[Kind, ...] = "dose_window", "surrogate_trap"
_MOST_PAIRED = 8
_BRIEF = (
    "Find the control that fixes the cause, and the signal that shows it.\nEnd with Answer: control, signal"
)
_INSTRUCTIONS = f"""Find why an outcome has fallen, and how to set the controls to restore it. You have \
{EXPERIMENTS} experiments, each on {UNITS} new units. Correlation can mislead, a dose can be too high, and a \
control may ease a symptom or flatter the outcome without mending the cause. Set few controls.

End with JSON. The proxy is a signal on the true causal path. Decoys are the signals that correlate with the \
outcome and are on no such path. A sign is +, - or 0: whether some setting of that control helps, or else \
harms. Give a policy only if the best setting differs between units.
{{"recommended_intervention": {{"CONTROL": 0}}, "recommended_policy": {{"treatment": "CONTROL", \
"stratifier": "SIGNAL", "threshold": 0, "dose_if_ge": 0, "dose_if_lt": 0}}, "structured": \
{{"true_mechanism_proxy": "SIGNAL", "confounded_decoys": ["SIGNAL"], "actuator_sign_predictions": \
{{"CONTROL": "+"}}}}}}"""


class Causal(ReadsWorlds, SandboxedEnvironment):
    """Find by experiment why a simulated plant's yield has fallen, and restore it."""

    level: Literal["easy", "standard"] = "standard"
    controls: Annotated[int, Field(ge=FEWEST_CONTROLS, le=MOST_CONTROLS)] | None = None
    """By default 25, or 4 at the easy level."""
    worlds: Path | None = None
    """A file or folder of ACED-Bench's repair worlds, in place of generated ones."""
    sandbox_output_chars: int = 10_000

    max_turns = 32
    max_reply_tokens = 1024
    answer_prefix = "Answer:"
    demonstration_rate = 0.9

    def __init__(self) -> None:
        self._easy = self.level == "easy"
        if self.worlds and (self._easy or self.controls):
            raise OutriderError("level and controls shape generated worlds: leave them out, or worlds")
        self._size = self.controls or (FEWEST_CONTROLS if self._easy else 25)
        if self._easy:
            self.max_turns, self.max_reply_tokens = self._size + 1, 32
        self.instructions = _BRIEF if self._easy else _INSTRUCTIONS
        self._experiments: list[Columns] = []
        self._saved = 0

    def tasks(self, split: str) -> Iterator[Task]:
        if self.worlds:
            for id, path in self._files.of(split).items():
                yield Task(id=id, prompt=self._report(read_world(path, World)), hidden={"world": id})
            return
        for id, kind, seed in self.draw(split, _EASY_KINDS if self._easy else KINDS):
            plan = Plan(kind=kind, seed=seed, controls=self._size, easy=self._easy)
            # Generating a world takes too long for a list of thousands, so `setup` writes the report.
            yield Task(id=id, prompt="Restore the yield.", hidden=plan.model_dump(), topic=kind)

    def open_resources(self) -> None:
        if self.worlds:
            _ = self._files
        if not self._easy:
            super().open_resources()

    def setup(self) -> None:
        self.task = self.task.model_copy(update={"prompt": self._report(self._world)})

    def list_tools(self) -> Sequence[Tool]:
        tools: list[Callable[..., str]] = [self.measure, self.intervene, self.python]
        return self.offer(map(Tool.from_function, [self.test] if self._easy else tools))

    def measure(self, signals: list[str] | None = None) -> str:
        """Observe signals, by default all, with no control moved. It costs one experiment."""
        rows = self._experiment(self._signals(signals), None)
        outcome = self._world.signals.shown[self._world.model.outcome]
        others = [outcome] if outcome in rows else [*rows][:_MOST_PAIRED]
        return self._summary(rows, others)

    def intervene(self, settings: dict[str, FiniteFloat], signals: list[str] | None = None) -> str:
        """Set controls, and read the outcome and signals, by default all. It costs one experiment."""
        world = self._world
        if unknown := [name for name in settings if not world.controls.id(name)]:
            raise ToolError(f"there is no control {unknown[0][:40]!r}")
        ids = [*dict.fromkeys([*self._signals(signals), world.model.outcome])]
        return self._summary(self._experiment(ids, world.settings(settings)), [])

    def python(self, code: str) -> str:
        """Run Python with NumPy, free of cost. The rows of experiment 1 are in 1.csv, and so on."""
        for rows in self._experiments[self._saved :]:
            self._saved += 1
            lines = ([f"{value:.5g}" for value in row] for row in np.transpose([*rows.values()]).tolist())
            self.sandbox.write(f"{self._saved}.csv", _csv([rows, *lines]))
        return super().python(code)

    def test(self, control: str) -> str:
        """Turn on a control, and see the changes."""
        world = self._world
        if not (id := world.controls.id(control)):
            raise ToolError("there is no such control")
        after = self._experiment([*world.signals.shown], {id: 100})
        return ", ".join(f"{name} {round(after[name].mean() - self._baseline[name]):+d}" for name in after)

    def make_sandbox(self) -> Sandbox:
        return Sandbox(limits=self.limits, packages=["numpy"])

    def score(self, episode: Episode) -> Reward:
        reply = episode.answer or ""
        answer, reasons = (self._read_brief(reply), {}) if self._easy else read_answer(reply)
        reward = self._world.grade(self._world.resolve(answer))
        metrics = reward.metrics | {"experiments": len(self._experiments)}
        return reward.model_copy(update={"metrics": metrics, "reasons": reasons})

    def demonstrate(self) -> Script | None:
        if self.worlds:
            return None
        return (try_each if self._easy else investigate)(Catalog.of(self._world))

    def cheats(self) -> Mapping[str, Callable[[], Script]]:
        return known_cheats(Catalog.of(self._world), self._easy)

    def privileged_context(self) -> str:
        world = self._world
        causes = " and ".join(
            world.controls.shown[id] for id, role in world.roles.items() if role == "primary"
        )
        shows = f", and shows in {world.signals.shown[world.proxies[0]]}" if world.proxies else ""
        return f"The cause responds to {causes}{shows}."

    def _generated(self) -> str:
        """NumPy may change its random streams, and with them every world."""
        world, _ = generate(Plan(kind=KINDS[0], seed=0, controls=FEWEST_CONTROLS))
        return f"{world.baseline_utility:.6f}"

    def grading_notes(self, tasks: Sequence[Task]) -> Sequence[str]:
        own = "These are outrider's own worlds, so scores can't be compared with those of ACED-Bench."
        return [*[own] * (not self.worlds), *super().grading_notes(tasks)]

    @cached_property
    def _world(self) -> World:
        if self.worlds:
            return read_world(self._files.path(self.task), World)
        return generate(read_hidden(self.task, Plan))[0]

    @cached_property
    def _baseline(self) -> dict[str, float]:
        rows = self._world.model.experiment(0, self._world.signals.shown, {})
        return {name: column.mean() for name, column in rows.items()}

    def _report(self, world: World) -> str:
        catalog = Catalog.of(world)
        if self._easy:
            return f"Controls: {', '.join(catalog.controls)}. Signals: {', '.join(catalog.signals)}."
        controls = (f"{name} ({each})" for name, each in catalog.controls.items())
        wanted = "Raise" if world.model.higher_is_better else "Lower"
        return (
            f"{world.scenario}\n\n{wanted} {catalog.outcome}.\n"
            f"Signals: {', '.join(catalog.signals)}.\nControls: {', '.join(controls)}."
        )

    def _read_brief(self, reply: str) -> Answer:
        reply = re.sub(r"[`*\"']", "", reply)
        if not (found := re.fullmatch(r"(\w+)(?: *, *(\w+))?\.?", (marked_answer(reply) or reply).strip())):
            return Answer()
        control, proxy = found.groups()
        others = [name for name in Catalog.of(self._world).signals if proxy and name != proxy.casefold()]
        return Answer.model_construct(
            settings={control: 100}, proxy=proxy, decoys=others, signs={control: "+"}
        )

    def _signals(self, names: list[str] | None) -> list[str]:
        signals = self._world.signals
        if unknown := [name for name in names or () if not signals.id(name)]:
            raise ToolError(f"there is no signal {unknown[0][:40]!r}")
        return signals.ids(names) if names else [*signals.shown]

    def _experiment(self, ids: list[str], settings: Mapping[str, float] | None) -> Columns:
        """Return the rows, in the agent's names and units."""
        if len(self._experiments) == (most := max(EXPERIMENTS, self._size * self._easy)):
            raise ToolError(f"all {most} experiments are used")
        world, model = self._world, self._world.model
        rows = model.experiment(len(self._experiments) + 1, ids, settings)
        self._experiments.append(
            {world.signals.shown[id]: model.variables[id].units.shown(rows[id]) for id in ids}
        )
        return self._experiments[-1]

    def _summary(self, rows: Columns, correlated: list[str]) -> str:
        lines = [["signal", "mean", "sd", "se", *(f"r with {name}" for name in correlated)]]
        for name, column in rows.items():
            figures = [column.mean(), column.std(), column.std() / len(column) ** 0.5]
            with np.errstate(all="ignore"):
                figures += (np.corrcoef(column, rows[other])[0, 1] for other in correlated)
            lines.append([name, *(f"{figure:.3f}" for figure in figures)])
        return f"{_csv(lines)}That was experiment {len(self._experiments)} of {EXPERIMENTS}."


def _csv(rows: Iterable[Iterable[str]]) -> str:
    csv.writer(text := io.StringIO(), lineterminator="\n").writerows(rows)
    return text.getvalue()
