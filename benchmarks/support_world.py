"""Checks of the `support` world. Run `python benchmarks/support_world.py COMMAND`.

tau2     Replays tau2-bench's reference actions, whole and with each write left out. The data is under
         OUTRIDER_DATA, by default ../shared/data.
scripts  Scores the demonstration and each known cheat on the test split.
loop     The closed loop at the easy level: a short training, its failures on dev, and then two equal
         continuations, on scenarios chosen by those failures and on an even mix.
"""

import argparse
import json
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from outrider import Script, ScriptedPolicy, ToolCall, compare, evaluate, read_episodes, train
from outrider.core.display import percent, percent_range
from outrider.envs.support import Retail, Support
from outrider.envs.support.retail import ReferenceAction, read_domain, replay
from outrider.envs.support.retail_tools import WRITES
from outrider.evaluation.compare import in_points
from outrider.inference.scripted import Demonstrator
from outrider.models import DEFAULT_MODEL
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts

TAU2 = Path(os.environ.get("OUTRIDER_DATA", "../shared/data")) / "tau2-retail"
EASY = {"level": "easy"}


def tau2(arguments: argparse.Namespace) -> None:
    domain, counts = read_domain(TAU2), Counter[str]()
    with OpenEnvironment(Retail, {"data": TAU2, "all_tasks": True, "check_assertions": False}) as opened:
        for task in opened.tasks("test"):
            criteria = domain.tasks[task.id].evaluation_criteria
            actions, last_words = criteria.actions or [], "; ".join(criteria.communicate_info or ["Done."])

            def passes(chosen: Sequence[ReferenceAction], task=task, last_words=last_words) -> bool:
                policy = ScriptedPolicy([*(ToolCall(**dict(action)) for action in chosen), last_words])
                [episode] = Runner(opened, policy, Limits()).play(plan_rollouts([task], 1, seed=0))
                return episode.reward.success

            whole = replay(domain.database, actions)
            counts.update({"tasks": 1, "pass on replay": passes(actions), "actions": len(actions)})
            for action, cause in whole.refused:
                counts["refused"] += 1
                print(f"task {task.id}: refused {action.name}{tuple(action.arguments.values())}: {cause}")
            for position, action in enumerate(actions):
                if action.name in WRITES:
                    rest = actions[:position] + actions[position + 1 :]
                    matters = replay(domain.database, rest).changes != whole.changes
                    counts["writes"] += 1
                    counts["writes that change the final state"] += matters
                    counts["of those, fail their task when left out"] += matters and not passes(rest)
                    if not matters:
                        print(f"task {task.id}: the state is the same without {action.name}")
    print(json.dumps(counts, indent=1))


class Cheating(Support):
    cheat: str = ""

    def demonstrate(self) -> Script:
        return self.cheats()[self.cheat]() if self.cheat else super().demonstrate()


def scripts(arguments: argparse.Namespace) -> None:
    for level in "full", "easy":
        for cheat in "", *Support().cheats():
            options = {"level": level, "cheat": cheat}
            summary = evaluate(Cheating, Demonstrator(), options=options, limit=arguments.limit)
            figures = f"{percent(summary.success_rate):>7} {summary.mean_reward:+.2f}"
            print(f"{level}  {cheat or 'demonstration':22}{figures}  ({summary.errors} errors)")


def loop(arguments: argparse.Namespace) -> None:
    out = arguments.out

    def imitate(name: str, model: str | Path, seed: int, **options: Path) -> int:
        warm_start = {"demonstrations": arguments.demonstrations, "batch_size": 2}
        config = {"seed": seed, "warm_start": warm_start, "budget.steps": 0, "dev.tasks": 0}
        return train("support", model, out=out / name, options=EASY | options, config=config).trained_tokens

    def play(name: str, split: str):
        folder = out / f"{name}-{split}"
        summary = evaluate("support", out / name, folder, options=EASY, split=split, limit=arguments.limit)
        kinds = ", ".join(f"{kind} {percent(part.success_rate)}" for kind, part in summary.by_topic.items())
        print(
            f"{name} on {split}: {percent(summary.success_rate)} ({percent_range(summary.interval)}); {kinds}"
        )
        return folder

    print(f"start: {imitate('start', arguments.model, seed=0):,} trained tokens")
    failures, before = play("start", "dev"), play("start", "test")
    for name, options in ("focused", {"focus": failures}), ("even", {}):
        tokens = imitate(name, out / "start", seed=1, **options)
        mix = Counter(episode.topic for episode in read_episodes(out / name, "warm_start"))
        print(f"{name}: {tokens:,} more trained tokens, on {dict(mix.most_common())}")
        print(f"{name} over start: {in_points(compare(before, play(name, 'test')))} points")
    print(f"focused over even: {in_points(compare(out / 'even-test', out / 'focused-test'))} points")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    commands = {command.__name__: command for command in (tau2, scripts, loop)}
    parser.add_argument("command", choices=commands)
    parser.add_argument("--limit", type=int, help="Tasks in each evaluation. Default: all.")
    parser.add_argument("--model", default=DEFAULT_MODEL)
    parser.add_argument("--demonstrations", type=int, default=48, help="In each of the loop's trainings.")
    parser.add_argument("--out", type=Path, default=Path("runs/support-loop"))
    arguments = parser.parse_args()
    commands[arguments.command](arguments)


if __name__ == "__main__":
    main()
