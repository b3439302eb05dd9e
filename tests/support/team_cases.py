"""Two trainer processes, as `test_team.py` starts them. They are forked, so that they share the imports."""

import os
import sys
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.fsdp
from support.colours import SETTINGS, Colours
from support.updates import make_group, make_learner, momentum, update

from outrider import OutriderError, Reward, ToolCall
from outrider.models.sharding import is_sharded, own_shard
from outrider.training import train as workflow
from outrider.training.config import TrainConfig
from outrider.training.distributed import ProcessGroup

BATCHES = {
    "uneven": [make_group([1, 0, 0.5, 0, 1], 0), make_group([0, 1, 1], 1)],
    # One group has no signal, and in the other one episode has tokens, so one process is left with no work.
    "idle": [make_group([1, 1], 2), make_group([1, 0], 3)],
}
BATCHES["idle"][1][1].spans = []
UPDATES = {
    "lora": {"rl.kl": 0.1, "rl.epochs": 2},
    "full": {"full": True, "max_grad_norm": 0.01, "memory_gib": 1e-6},
}
TRAININGS = ("ddp", False), ("fsdp", False), ("fsdp", True)
TRAINING = {
    "precision": "fp32",
    "warm_start": {"demonstrations": 4, "batch_size": 2},
    "rl": {"tasks_per_step": 2, "group_size": 3, "kl": 0.1},
    "dev.tasks": 2,
    "limits": SETTINGS["limits"],
}


class Shown(Colours):
    def demonstrate(self):
        yield (yield ToolCall(name="peek"))

    def score(self, episode):
        return Reward(value=self.rollout.sample, success=True)


def updated(folder, tuning, batch, parallel=None, team=None):
    learner, config = make_learner(folder / "adapter", UPDATES[tuning], {"parallel": parallel}, team=team)
    if team and team.rank:
        learner.model.longest_pass = 70  # As after running out of memory, which the other has not.
    if config.rl.kl:
        learner.set_reference(folder / "reference")
    metrics, weights = update(learner, config, BATCHES[batch]), list(learner.model.network.parameters())
    return {
        "metrics": metrics,
        "momentum": momentum(learner),
        "sharded": all(map(is_sharded, weights)),
        "stored": sum(own_shard(w).numel() for w in weights) / sum(w.numel() for w in weights),
    }


def trained(model, out, steps, **settings):
    config = TrainConfig.load(TRAINING, {"budget.steps": steps}, settings)
    return workflow.train(Shown, model, out=out, config=config)


class Equals(ProcessGroup):
    """Both processes make each call themselves, so that each can report what it holds."""

    def ordering(self, order):
        return ProcessGroup().ordering(order)


def work(rank, folder, colour_model):
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    dist.init_process_group("gloo", init_method=(folder / "meeting").as_uri(), rank=rank, world_size=2)
    found, team = {}, Equals(dist.group.WORLD)
    for parallel in "ddp", "fsdp":
        for tuning in UPDATES:
            for batch in BATCHES:
                found[parallel, tuning, batch] = updated(folder, tuning, batch, parallel, team)
    for parallel, full in TRAININGS:
        for steps in 1, 2:
            trained(colour_model, folder / f"{parallel}-{full}", steps, parallel=parallel, full=full)
    try:
        trained(colour_model, folder / "ddp-False", 3, parallel="ddp", seed=1)
    except OutriderError as error:
        found["refusal"] = str(error)
    torch.save(found, folder / f"found-{rank}.pt")


if __name__ == "__main__":
    workflow.quick_audit = lambda *_: None
    child = os.fork()
    try:
        work(0 if child else 1, *map(Path, sys.argv[1:]))
    except BaseException:
        traceback.print_exc()
        os._exit(1)
    os._exit(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) if child else 0)
