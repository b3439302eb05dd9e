"""The task of NeMo Gym's counter example, as an environment. Its tools are `async`, as Gym's are."""

from outrider import Environment, Episode, Reward, Task, tool


class Counter(Environment):
    def tasks(self, split: str) -> list[Task]:
        hidden = {"initial_count": 3, "expected_count": 6}
        return [Task(id=str(n), prompt="Add 3, then read the count.", hidden=hidden) for n in range(1000)]

    async def setup(self) -> None:
        self.count = self.task.hidden["initial_count"]

    @tool
    async def increment_counter(self, count: int) -> dict[str, bool]:
        self.count += count
        return {"success": True}

    @tool
    async def get_counter_value(self) -> dict[str, int]:
        return {"count": self.count}

    async def score(self, episode: Episode) -> Reward:
        right = self.count == self.task.hidden["expected_count"]
        return Reward(value=float(right), success=right)
