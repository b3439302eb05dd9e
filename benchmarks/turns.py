"""What the Python around the model costs in an episode of 50 turns and in one of 500.

    python benchmarks/turns.py [--model NAME] [--template FILE] [--window TOKENS]

The policy answers at once, with the model's tokenizer and chat template. Times are CPU seconds, the least
of five. With the default window nothing is ever dropped or summarised.
"""

import argparse
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from transformers import AutoTokenizer

from outrider import Environment, Episode, Message, Reward, Task, ToolCall, tool
from outrider.core.environment import Script
from outrider.inference.policy import Completion, Policy, Sampling, TokenPolicy
from outrider.inference.scripted import Demonstrator
from outrider.models.chat.template import ChatFormat
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts

CALL = ToolCall(name="look", arguments={"place": "north"})
SIGHT = "You see a long corridor with a door at its end, and a key on the floor. " * 3


class Endless(Environment):
    max_reply_tokens = 64

    def tasks(self, split: str) -> Iterator[Task]:
        yield Task(id="walk", prompt="Find the way out.")

    @tool
    def look(self, place: str) -> str:
        """Look somewhere."""
        return SIGHT

    def user_reply(self, message: str) -> str:
        return SIGHT

    def demonstrate(self) -> Script:
        while True:
            yield CALL

    def score(self, episode: Episode) -> Reward:
        return Reward(value=0)


class Instant(TokenPolicy):
    def __init__(self, format: ChatFormat, reply: Message) -> None:
        self.format = format
        asked, tools = [Message(role="user", content="Go.")], Endless().list_tools()
        skip, ids = format.write(format.render(asked, tools), reply, tools)
        self._ids = skip + ids

    async def generate(self, prompt: Sequence[int], sampling: Sampling) -> Completion:
        return Completion(self._ids, [-1.0] * len(self._ids), "end", 0)


def seconds(policy: Policy, limits: Limits) -> float:
    with OpenEnvironment(Endless) as opened:
        start = time.process_time()
        [episode] = Runner(opened, policy, limits).play(plan_rollouts(opened.tasks("test"), 1, seed=0))
        assert episode.turns == limits.max_turns, (episode.stop, episode.error)
        return time.process_time() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--template", type=Path, help="a chat template to use in place of the model's")
    parser.add_argument("--window", type=int, default=1_000_000)
    given = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(given.model)
    if given.template:
        tokenizer.chat_template = given.template.read_text()
    format = ChatFormat(tokenizer)
    calling = Instant(format, Message(role="assistant", tool_calls=(CALL,)))
    fitting = "stop" if given.window == parser.get_default("window") else "drop"
    cases = {
        "tool calls": (calling, fitting),
        "user replies": (Instant(format, Message(role="assistant", content="I walk on.")), fitting),
        "context = drop": (calling, "drop"),
        "context = summary": (calling, "summary"),
        "demonstration": (Demonstrator(format), fitting),
    }
    print(f"{'':20}{'50 turns':>10}{'500 turns':>11}{'ratio':>7}")
    for name, (policy, context) in cases.items():
        limits = [Limits(max_turns=n, max_context_tokens=given.window, context=context) for n in (50, 500)]
        rounds = [[seconds(policy, each) for each in limits] for _ in range(5)]
        short, long = map(min, zip(*rounds, strict=True))
        print(f"{name:20}{short:10.3f}{long:11.3f}{long / short:7.1f}", flush=True)


if __name__ == "__main__":
    main()
