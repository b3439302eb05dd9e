"""Small environments, and a token policy that says what it is told to."""

from outrider import Environment, Reward, Task, ToolCall, tool
from outrider.inference.policy import Completion, TokenPolicy
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment
from outrider.rollouts.runner import Runner, plan_rollouts


class Echo(Environment):
    """The answer 7 is right."""

    prompts: list[str] = ["Go."]  # noqa: RUF012

    def tasks(self, split):
        return [Task(id=str(number), prompt=prompt) for number, prompt in enumerate(self.prompts)]

    @tool
    def echo(self, text: str, times: int = 1) -> str:
        """Repeat text."""
        return text * times

    def score(self, episode):
        return Reward(value=float(episode.answer == "7"), success=episode.answer == "7")


class Chatty(Echo):
    """Its user wants two replies."""

    def user_reply(self, message):
        self.replies = getattr(self, "replies", 0) + 1
        return "Again." if self.replies == 1 else None


class Dictated(TokenPolicy):
    """Each turn is text, to which the end token is added, or a whole `Completion`."""

    def __init__(self, format, *turns, window=None):
        self.format, self.window, self.turns, self.prompts = format, window, turns, []

    async def generate(self, prompt, sampling):
        turn = self.turns[min(len(self.prompts), len(self.turns) - 1)]
        self.prompts.append(list(prompt))
        if isinstance(turn, Completion):
            return turn
        assert sampling.max_tokens > 0
        whole = [*self.format.encode(turn), self.format.end_id]
        ids = whole[: sampling.max_tokens]
        return Completion(ids, [-1.0] * len(ids), "end" if ids == whole else "length", 0)


def call(name="echo", /, **arguments):
    return ToolCall(name=name, arguments=arguments)


def play(environment, policy, options=None, samples=1, temperature=1.0, **limits):
    with OpenEnvironment(environment, options) as opened:
        runner = Runner(opened, policy, Limits(**limits), temperature)
        return runner.play(plan_rollouts(opened.tasks("test"), samples, seed=0))


def sampled_contexts(episode):
    """Return, for each sampled span in order, the ids before it and the span."""
    found = {}
    for branch in episode.branches():
        ids = []
        for index in branch:
            if episode.spans[index].sampled:
                found[index] = ids, episode.spans[index]
            ids = ids + episode.spans[index].ids
    return [found[index] for index in sorted(found)]
