"""A real RL step in each sandboxed environment: sampled, run in the sandbox, and scored by its own reward."""

from itertools import islice

import pytest
from support.marks import needs_sandbox
from support.models import save_tiny_model
from tokenizers import Tokenizer, decoders, models
from transformers import PreTrainedTokenizerFast

from outrider import read_episodes, train
from outrider.inference.scripted import Demonstrator
from outrider.models.chat.calls import write_compact
from outrider.rollouts.limits import Limits
from outrider.rollouts.loading import OpenEnvironment, find_environment
from outrider.rollouts.runner import Runner, plan_rollouts
from outrider.runs.store import Run

pytestmark = needs_sandbox
STOP = "§"
SETTINGS = {
    "precision": "fp32",
    "warm_start.demonstrations": 0,
    "rl": {"tasks_per_step": 1, "group_size": 8},
    "budget.steps": 1,
    "dev.tasks": 0,
    "limits": {"stop": [STOP], "max_turns": 1, "max_reply_tokens": 1},
}


def with_one_task(name):
    base = find_environment(name)
    return type(base.__name__, (base,), {"tasks": lambda self, split: islice(base.tasks(self, split), 1)})


def winning_reply(environment):
    """The demonstration's edits, or else its answer, as one reply."""
    with OpenEnvironment(environment) as opened:
        [episode] = Runner(opened, Demonstrator(), Limits()).play(plan_rollouts(opened.tasks("train"), 1, 0))
    edits = [write_compact(call, ()) for call in episode.calls if call.name in ("create", "edit")]
    return "\n".join(edits) or episode.answer


def save_guesser(folder, reply):
    """A random model with two tokens: the whole winning reply, and the end of a turn."""
    backend = Tokenizer(models.WordLevel({reply + STOP: 0}, unk_token=reply + STOP))
    backend.decoder = decoders.Fuse()
    backend.add_special_tokens(["<end>"])
    template = "{% for m in messages %}{{ m.content }}<end>{% endfor %}"
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=template)
    return save_tiny_model(folder, "llama", tokenizer, initializer_range=0.02)


@pytest.mark.parametrize("name", ["math", "stem", "code", "repair"])
def test_an_rl_step_has_a_gradient(name, tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *_: None, raising=False)
    environment = with_one_task(name)
    model = save_guesser(tmp_path / "model", winning_reply(environment))
    state = train(environment, model, out=tmp_path / "run", config=SETTINGS)
    assert {episode.reward.success for episode in read_episodes(tmp_path / "run")} == {False, True}
    [step] = Run(tmp_path / "run").metrics("rl")
    assert state.updates == 1
    assert step["grad_norm"] > 0
