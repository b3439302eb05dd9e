"""The real 135M model learns from a reward alone, with no demonstration."""

import outrider
from outrider import Environment, Reward, Task

THINGS = {"train": "cat river hammer cloud train apple", "dev": "chair violin lamp shoe"}


class Agreeing(Environment):
    """The model leans to no, and only yes pays."""

    instructions = "Answer yes or no."
    max_reply_tokens = 1

    def tasks(self, split):
        for thing in THINGS.get(split, "").split():
            yield Task(id=thing, prompt=f"Is a {thing} a thing?")

    def score(self, episode):
        agreed = (episode.answer or "").lower() == "yes"
        return Reward(value=agreed, success=agreed)


def test_a_few_steps_of_grpo_change_the_answer_to_held_out_questions(tmp_path):
    rl = {"tasks_per_step": 2, "group_size": 32, "learning_rate": 1e-3, "schedule": "constant"}
    state = outrider.train(Agreeing, out=tmp_path, config={"rl": rl, "budget.steps": 5})
    before, after = state.dev_checks
    assert before.success_rate <= 0.25
    assert after.success_rate == 1
    assert state.demonstrations == 0
