"""Each recipe is weighed at its real shape, and trained with a tiny model of its architecture."""

import json
import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest
from support.engine_servers import VllmServer
from support.marks import needs_sandbox
from support.models import save_tiny_model
from support.playing import Echo
from transformers import AutoConfig
from typer.testing import CliRunner

from outrider import OutriderError, Reward, train
from outrider.cli.main import app
from outrider.envs.search import Search
from outrider.runs.store import Run
from outrider.search.config import find_preset
from outrider.training.config import TrainConfig
from outrider.training.dry_run import dry_run

RECIPES = Path(__file__).parents[2] / "recipes"
SEARCH, TRACE, REPAIR = "search-qwen3-14b.toml", "trace-qwen3.5-35b.toml", "prorl-repair-qwen3-14b.toml"
QWEN3 = {
    "model_type": "qwen3",
    "vocab_size": 151936,
    "num_key_value_heads": 8,
    "max_position_embeddings": 40960,
}
SHAPES = {
    "Qwen/Qwen3-14B": QWEN3
    | {"hidden_size": 5120, "intermediate_size": 17408, "num_hidden_layers": 40, "num_attention_heads": 40},
    "Qwen/Qwen3-4B-Instruct-2507": QWEN3
    | {"hidden_size": 2560, "intermediate_size": 9728, "num_hidden_layers": 36, "tie_word_embeddings": True},
    "Qwen/Qwen3.5-35B-A3B": {"model_type": "qwen3_5_moe"},  # Transformers' defaults are this model's.
}
TINY_MOE = {
    "layer_types": ["linear_attention", "full_attention"],
    **dict.fromkeys(["head_dim", "moe_intermediate_size", "shared_expert_intermediate_size"], 16),
    **dict.fromkeys(["linear_key_head_dim", "linear_value_head_dim"], 8),
    **dict.fromkeys(["linear_num_key_heads", "linear_num_value_heads", "num_experts_per_tok"], 2),
    "num_experts": 4,
}
# It adds the middleware as vLLM does, to a server that answers any path, and notes who gets in by the relay.
VLLM = """
import os, pkgutil, sys, threading, time
import httpx, uvicorn
from starlette.applications import Starlette
from starlette.responses import Response

app, key, flags = Starlette(), os.environ["VLLM_API_KEY"], dict(zip(sys.argv, sys.argv[1:]))
app.mount("", Response())
app.add_middleware(pkgutil.resolve_name(flags["--middleware"]))
server = uvicorn.Server(uvicorn.Config(app, uds=flags["--uds"], log_level="error"))
threading.Thread(target=server.run, daemon=True).start()
while not server.started:
    time.sleep(0.05)
address = "http://{SAMPLER_HOST}:{SAMPLER_PORT}".format(**os.environ)
transport = httpx.HTTPTransport(retries=9)
with httpx.Client(base_url=address, transport=transport, timeout=60) as http, open("servers", "a") as notes:
    statuses = [
        http.post(path, headers=given and {"Authorization": f"Bearer {given}"}).status_code
        for path in ("/health", "/invocations", "/collective_rpc")
        for given in (None, "wrong", key)
    ]
    settings = [os.environ.get(name) for name in ("HF_HUB_OFFLINE", "VLLM_SERVER_DEV_MODE", "NETWORK")]
    print(*sys.argv[1:3], len(key), *settings, *statuses, file=notes)
time.sleep(600)
"""
APPTAINER = """until [ "$1" = image ]; do [ "$1" = --network ] && export NETWORK=$2; shift; done
shift; exec "$@"
"""
SRUN = """while [ "$1" != bash ]; do [ "${1%=*}" = --nodelist ] && nodes=${1#*=}; shift; done
case $nodes in
    c,d) SLURM_PROCID=0 "$@" && SLURM_PROCID=1 exec "$@";;
    a) SAMPLER_HOST=127.0.0.1 exec "$@";;
    b) SAMPLER_HOST=127.0.0.2 exec "$@";;
esac
"""
TRAINER = """case "$*" in *--dry-run*) exec cat plan;; esac
mode=$(stat -c %a "$(dirname "${OUTRIDER_RENDEZVOUS#file://}")")
echo "$RANK $LOCAL_RANK $WORLD_SIZE $mode $*" >> trainers
"""


class Varied(Echo):
    def score(self, episode):
        return Reward(value=self.rollout.sample)


def only_a_config(folder, config):
    AutoConfig.for_model(**SHAPES[TrainConfig.load(config).model]).save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("recipe", "cards", "billions"), [(SEARCH, 8, 14.8), (TRACE, 32, 34.7), (REPAIR, 16, 14.8)]
)
def test_a_recipe_fits_the_cards_that_it_names_and_is_refused_on_too_little(
    tmp_path, recipe, cards, billions
):
    text, model = (RECIPES / recipe).read_text(), only_a_config(tmp_path, RECIPES / recipe)
    assert "NOT RUN AT FULL SIZE" in text
    assert f"{cards} trainer cards of 80 GB" in text
    found = dry_run(Varied, model, config=RECIPES / recipe, processes=cards, card_gib=79)
    assert found.parameters / 1e9 == pytest.approx(billions, abs=0.1)
    assert found.needed_gib < 0.95 * 79
    with pytest.raises(OutriderError, match=r"needs about .* The largest part is"):
        dry_run(Varied, model, config=RECIPES / recipe, card_gib=24)


def test_the_preset_fits_one_card_and_probes(tmp_path):
    preset = find_preset("gpu")
    found = dry_run(Varied, only_a_config(tmp_path, preset.config), config=preset.config, card_gib=23)
    assert found.parameters / 1e9 == pytest.approx(4.0, abs=0.1)
    assert found.needed_gib < 0.9 * 23
    assert TrainConfig.load(preset.config).warm_start.probe_tasks
    Search(**preset.options)


def test_only_what_is_sure_not_to_fit_is_refused(tmp_path, caplog):
    model = only_a_config(tmp_path, RECIPES / SEARCH)
    with pytest.raises(OutriderError, match=r'largest part is weights, at 27\.5 GiB: set precision = "4bit"'):
        dry_run(Varied, model, card_gib=23)
    assert dry_run(Varied, model, config={"precision": "4bit"}, card_gib=23).needed_gib < 20
    assert "may not fit" not in caplog.text
    long = {"precision": "4bit", "limits.max_context_tokens": 40_000}
    assert dry_run(Varied, model, config=long, card_gib=23).needed_gib > 23
    fitting = int(re.search(r"An episode of over (\d+) tokens may not fit", caplog.text)[1])
    shorter = dry_run(Varied, model, config=long | {"limits.max_context_tokens": fitting}, card_gib=23)
    assert shorter.needed_gib == pytest.approx(0.9 * 23, abs=0.01)


def test_a_training_that_can_not_fit_is_refused_before_any_weights_are_read(tmp_path, monkeypatch):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *_: None)
    monkeypatch.setattr("outrider.training.dry_run.total_memory", lambda _: 64 << 30)
    model = only_a_config(tmp_path / "model", RECIPES / REPAIR)
    with pytest.raises(OutriderError, match=r"gradients and optimizer, at 220\.1 GiB: set full = false"):
        train(Varied, model, out=tmp_path / "run", config={"full": True})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("recipe", [SEARCH, TRACE, REPAIR])
def test_a_recipe_trains_a_tiny_model_of_its_architecture(tmp_path, tiny, monkeypatch, recipe):
    monkeypatch.setattr("outrider.training.plan.quick_audit", lambda *_: None)
    monkeypatch.setattr("outrider.training.pool_sampler._REPLIES", 1)
    model = (
        save_tiny_model(tmp_path / "moe", "qwen3_5_moe_text", **TINY_MOE)
        if recipe == TRACE
        else tiny("qwen3")
    )
    small = {"device": "cpu", "precision": "fp32", "budget.steps": 1, "dev.tasks": 1}
    small |= {"rl.tasks_per_step": 1, "rl.group_size": 2, "limits.max_reply_tokens": 2}
    with VllmServer(model) as server:
        # The stand-in has neither YaRN nor linear attention.
        sampler = {"urls": [server.url]} if recipe == REPAIR else {"kind": "embedded", "urls": []}
        config = TrainConfig.load(RECIPES / recipe, small, {"sampler": sampler, "model": str(model)})
        train(Varied, out=tmp_path / "run", config=config)
    [step] = Run(tmp_path / "run").metrics()
    assert step["gap"] < 1e-4 < step["grad_norm"]


def run_slurm_script(tmp_path, arguments, **replaced):
    """Return the script's status, and its servers' port."""
    programs = {
        "scontrol": "printf 'a\\nb\\nc\\nd\\n'",
        "apptainer": APPTAINER,
        "srun": SRUN,
        "outrider": TRAINER,
        "python": f'exec {sys.executable} "$@"',
        "vllm": 'exec python vllm.py "$@"',
        "curl": '[ "$(cat servers | wc -l)" -ge 2 ]',
        "sleep": 'exec /bin/sleep "$(($1 / 10)).1"',
    }
    (tmp_path / "vllm.py").write_text(VLLM)
    (tmp_path / "servers").touch()
    for name, script in (programs | replaced).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / name).chmod(0o755)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    variables = dict.fromkeys(["IMAGE", "VLLM_IMAGE", "HF_HOME", "SLURM_JOB_NODELIST"], "image")
    variables |= {
        "SHARED": str(tmp_path),
        "SAMPLER_NODES": "2",
        "SAMPLER_PORT": str(port),
        "SLURM_GPUS_ON_NODE": "2",
        "PATH": f"{tmp_path}{os.pathsep}{os.environ['PATH']}",
    }
    command = ["bash", RECIPES / "train.sbatch", *arguments]
    return subprocess.run(command, cwd=tmp_path, env=variables, check=False, timeout=120).returncode, port


@pytest.mark.parametrize(
    ("replaced", "status"),
    [
        ({"outrider": "case $RANK in 0) exec sleep 6000;; 1) exit 7;; esac"}, 7),
        ({"vllm": "exit 3", "curl": "false"}, 1),
    ],
)
def test_the_slurm_script_ends_when_one_process_fails_at_once(tmp_path, replaced, status):
    healthy = {"vllm": "exec sleep 6000", "curl": "true"}
    assert run_slurm_script(tmp_path, ["math"], **healthy | replaced)[0] == status


@needs_sandbox
def test_the_slurm_script_starts_guarded_servers_and_then_trainers_on_the_recipes_model(tmp_path, tiny):
    arguments = ["math", "--model", str(tiny()), "--out", str(tmp_path / "run")]
    plan = CliRunner().invoke(app, ["train", *arguments, "--dry-run", "--json", "--card-gib", "24"])
    assert json.loads(plan.stdout)["device_gib"] == 24
    assert not (tmp_path / "run").exists()
    (tmp_path / "plan").write_text(plan.stdout)
    status, port = run_slurm_script(tmp_path, arguments)
    assert status == 0
    only_health_is_open = "200 200 200 401 401 200 401 401 200"
    assert (tmp_path / "servers").read_text() == f"serve {tiny()} 48 1 None none {only_health_is_open}\n" * 2
    command = (
        f"train {' '.join(arguments)} --set sampler.key_env=VLLM_API_KEY "
        f"--set sampler.kind=vllm --set sampler.urls=http://a:{port},http://b:{port}"
    )
    started = sorted((tmp_path / "trainers").read_text().splitlines())
    assert started == [f"{rank} {rank % 2} 4 700 {command}" for rank in range(4)]
    assert not [*tmp_path.glob(".outrider-*")]
