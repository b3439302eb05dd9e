"""The adapters for TRL and verl, on a real service. The trainers are stand-ins here."""

import asyncio
import sys
from types import SimpleNamespace as Fields

import pytest
from peft import LoraConfig, get_peft_model
from support.colours import Colours
from support.engine_servers import VllmServer
from support.models import assert_close, stock_logprobs
from support.serving import serving
from transformers import AutoModelForCausalLM

from outrider import OutriderError
from outrider.service import verl
from outrider.service.trl import TrlRollouts


class Flaky(Colours):
    def score(self, episode):
        assert (self.task.id, self.rollout.sample) != ("train1", 1)
        return (
            super().score(episode).model_copy(update={"value": self.rollout.seed + self.rollout.sample / 4})
        )


def assert_sampled_by(model, prompt, response, mask, logprobs):
    expected = stock_logprobs(model, prompt + response, len(prompt))
    trained = [position for position, bit in enumerate(mask) if bit]
    assert_close([logprobs[position] for position in trained], expected[trained])


def test_trl_gets_its_groups_in_order_from_the_weights_that_it_has_now(colour_model, tmp_path):
    base = AutoModelForCausalLM.from_pretrained(colour_model)
    model = get_peft_model(base, LoraConfig(target_modules="all-linear", init_lora_weights=False)).train()
    trainer = Fields(
        model=model,
        accelerator=Fields(is_main_process=True, process_index=0, unwrap_model=lambda it: it),
        processing_class=Fields(eos_token_id=7),
        args=Fields(seed=0),
        state=Fields(global_step=0),
        num_generations=2,
        temperature=1.0,
    )
    with serving(tmp_path, Flaky, model=colour_model) as service:
        rollouts = TrlRollouts(service.client, "Flaky", stop=[";"])
        names = [row["prompt"] for row in rollouts.prompts()]
        for trainer.state.global_step in 0, 1:
            for weight in filter(lambda it: it.requires_grad, model.parameters()):
                weight.data *= -2
            batch = rollouts([names[n] for n in (2, 2, 1, 1, 2, 2)], trainer)
            rewards = rollouts.reward(prompts=[], **batch)
            assert (rewards[1] - rewards[0], rewards[3], rewards[5] - rewards[4]) == (0.25, None, 0.25)
            assert rewards[0] != rewards[4] and batch["env_mask"][3] == [0]
            for n in 0, 1, 2, 4, 5:
                columns = (
                    batch[name][n] for name in ("prompt_ids", "completion_ids", "env_mask", "logprobs")
                )
                assert_sampled_by(model, *columns)
        with pytest.raises(OutriderError, match="make the dataset from"):
            rollouts(["What colour?"] * 2, trainer)
        trainer.model = Fields(training=True)
        with pytest.raises(OutriderError, match="peft_config"):
            rollouts(names[:1] * 2, trainer)


def verl_config(mode="sync", top_p=1):
    rollout = Fields(name="vllm", n=3, top_p=top_p, top_k=-1, prompt_length=512, response_length=64)
    trainer = Fields(use_v1=True, v1=Fields(trainer_mode=mode))
    return Fields(config=Fields(trainer=trainer, actor_rollout_ref=Fields(rollout=rollout, model={})))


def test_verls_loops_share_one_job_on_verls_own_engine(colour_model, tmp_path, monkeypatch):
    outputs = Fields(AgentLoopOutput=Fields, AgentLoopMetrics=Fields)
    monkeypatch.setitem(sys.modules, "verl.experimental.agent_loop.agent_loop", outputs)
    settings = {"allowed_backends": ["127.0.0.1"]}
    with (
        VllmServer(colour_model) as engine,
        serving(tmp_path, Flaky, model=colour_model, settings=settings) as service,
    ):
        listing = Fields(remote=lambda: asyncio.sleep(0, [engine.url.removeprefix("http://")]))
        servers = Fields(_load_balancer=Fields(get_all_servers=listing))
        row = verl.dataset_rows(service.client, "Flaky")[1] | {"uid": "a", "global_steps": 5}

        async def group():
            loops = [verl.AgentLoop(service.url, verl_config(), servers, name="outrider") for _ in range(3)]
            runs = (
                it.run({"temperature": 1, "logprobs": True}, session_id=n, **row)
                for n, it in enumerate(loops)
            )
            return await asyncio.gather(*runs, return_exceptions=True)

        [first], failure, [third] = asyncio.run(group())
        assert "train1 failed" in str(failure) and third.reward_score - first.reward_score == 0.5
        for it in first, third:
            assert_sampled_by(
                engine.model, it.prompt_ids, it.response_ids, it.response_mask, it.response_logprobs
            )
        assert first.extra_fields["min_global_steps"] == service.client.policy().version == 4
        assert [backend.kind for backend in service.client.backends()] == ["vllm"]
        assert [job["total"] for job in service.http.get("/v1/jobs").json()] == [3]


def test_verl_settings_that_would_bias_training_are_refused():
    with pytest.raises(OutriderError, match=r"trainer_mode=sync; rollout\.top_p=1"):
        verl.AgentLoop("unused", verl_config("separate_async", top_p=0.9), None)
