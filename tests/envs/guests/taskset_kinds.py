"""A taskset of verifiers 0.4 with plain tasks, a scripted user, and a tool with state."""

import verifiers.v1 as vf


class Account(vf.State):
    balance: int = 0


class Bank(vf.Toolset[vf.SharedToolsetConfig, Account]):
    TOOL_PREFIX = "bank"

    @vf.tool
    def deposit(self, amount: int) -> str:
        """Pay into the account."""
        self.state.balance += amount
        return f"Balance {self.state.balance}."


class Data(vf.TaskData):
    answer: str


class Errand(vf.Task[Data, Account]):
    @vf.stop
    async def long_enough(self, trace: vf.Trace) -> bool:
        return trace.num_turns >= 4

    @vf.reward
    async def exact(self, trace: vf.Trace) -> float:
        if trace.last_reply == "break":
            raise ConnectionError("the grader is down")
        return float(trace.last_reply == self.data.answer)

    @vf.reward(weight=0.1)
    async def saved(self, trace: vf.Trace) -> float:
        return trace.state.balance

    @vf.metric
    async def turns(self, trace: vf.Trace) -> float:
        return trace.num_turns


class Errands(vf.Taskset[Errand]):
    @classmethod
    def toolsets(cls, config):
        return [Bank(vf.SharedToolsetConfig())]

    def load(self):
        pairs = ("Say yes.", "yes"), ("Save ten.", "Saved."), (None, "7")
        return [Errand(Data(prompt=prompt, system_prompt="Obey.", answer=answer)) for prompt, answer in pairs]


class Guessing(vf.SingleAgentEnv):
    async def run(self, task, agents):
        if task.data.prompt:
            await super().run(task, agents)
            return
        async with agents.agent.interaction(task) as interaction:
            segment = await interaction.turn("Guess.")
            while not segment.terminated and segment.last_reply != task.data.answer:
                segment = await interaction.turn(f"Not {segment.last_reply}.")


__all__ = ["Errands", "Guessing"]

if __name__ == "__main__":
    Bank.run()
