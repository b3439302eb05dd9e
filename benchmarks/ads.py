"""The `ads` world with no model: how fast it is generated, and what a script and a constant answer score.

Run `python benchmarks/ads.py generate` or `python benchmarks/ads.py analyst`.
"""

import argparse
import json
import resource
import time
from collections import Counter
from collections.abc import Sequence
from statistics import fmean

from outrider import Message, ScriptedPolicy, ToolCall, evaluate
from outrider.envs.ads import Ads
from outrider.envs.ads.cases import CasePlan, generate
from outrider.envs.ads.reward import reward
from outrider.envs.ads.scripts import analyse
from outrider.envs.ads.simulator import DIFFICULTIES, write_slice
from outrider.envs.ads.sql import visible_tables


def measure_generation(difficulty: str, split: str) -> None:
    environment, started, cpu = Ads(difficulty=difficulty), time.monotonic(), time.process_time()
    tasks = [*environment.tasks("train"), *environment.tasks("dev")]
    print(f"Listed {len(tasks):,} tasks in {time.process_time() - cpu:.2f} s of CPU")
    rejections, rows, most = Counter(), 0, 0
    for task in tasks:
        case = generate(CasePlan(**task.hidden))
        rows += sum(len(table["ds"]) for table in visible_tables(case.observed).values())
        rejections.update(reason.partition(":")[0] for reason in case.rejections)
        most = max(most, 1 + len(case.rejections))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(
        f"{len(tasks):,} verified episodes, {rows:,} rows: {time.monotonic() - started:.0f} s, "
        f"{time.process_time() - cpu:.0f} s of CPU, {peak:.0f} MiB at the peak"
    )
    accepted = len(tasks) / (len(tasks) + rejections.total())
    print(f"Accepted {accepted:.1%} of draws, at most {most} for a task. Rejected for: {dict(rejections)}")


def analyst(messages: Sequence[Message]) -> str | ToolCall:
    """Replay the script on the results so far. As a policy, it is given the conversation and nothing else."""
    script = analyse(lambda query: ToolCall(name="sql", arguments={"query": query}))
    action = next(script)
    for message in messages:
        if message.role == "tool":
            action = script.send(message.content)
    return action


def measure_answers(difficulty: str, split: str) -> None:
    options = {"difficulty": difficulty}
    summary = evaluate(Ads, ScriptedPolicy(analyst), options=options, split=split, limits={"max_turns": 30})
    print(
        f"Analyst on {summary.episodes} {difficulty} {split} tasks: {summary.success_rate:.1%} fully right, "
        f"{summary.mean_tool_calls:.1f} calls, {summary.errors} errors"
    )
    for name, topic in summary.by_topic.items():
        print(f"  {topic.success_rate:6.1%} of {topic.episodes:3}  {name}")
    truths = [generate(CasePlan(**task.hidden)).truth for task in Ads(**options).tasks(split)]
    # An answer that is right for no task can't be the best.
    answers = {
        json.dumps({"root_cause": t.cause.name, "driver_segments": write_slice(t.slice)}) for t in truths
    }
    scores = {answer: [reward(answer, t.cause, t.slice) for t in truths] for answer in sorted(answers)}
    for field in "success", "value":
        mean, answer = max((fmean(getattr(r, field) for r in found), key) for key, found in scores.items())
        print(f"Best constant by {field}: {mean:.3f}, {answer}")


def main() -> None:
    measures = {"generate": measure_generation, "analyst": measure_answers}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", choices=measures)
    parser.add_argument("--difficulty", choices=DIFFICULTIES, default="standard")
    parser.add_argument("--split", choices=["dev", "test"], default="test", help="For the analyst.")
    given = parser.parse_args()
    measures[given.measure](given.difficulty, given.split)


if __name__ == "__main__":
    main()
