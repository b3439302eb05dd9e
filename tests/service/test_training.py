"""Tokens through the service: policy versions, training and recorded agents."""

import shutil

import openai
import pytest
from support import colours
from support.colours import SETTINGS, Colours
from support.engine_servers import VllmServer
from support.models import assert_close, randomise_adapter, stock_copy, stock_logprobs, with_random_adapter
from support.playing import Echo, call
from support.serving import free_port, service_process, serving, until

from outrider import Episode, OutriderError, Reward, evaluate, read_episodes, train
from outrider.core.episode import Span
from outrider.service import Client, ServiceError, to_rows


def assert_sampled_by(stock, rows):
    """Every trained token has the log-probability that a plain pass gives it after its row's own prefix."""
    assert rows
    for row in rows:
        expected = stock_logprobs(stock, row.prompt_ids + row.response_ids, len(row.prompt_ids))
        trained = [position for position, bit in enumerate(row.mask) if bit]
        assert_close([row.logprobs[position] for position in trained], expected[trained])


def test_rows_train_each_sampled_token_once():
    def said(parent, ids, logprobs):
        return Span(parent=parent, ids=ids, sampled=True, logprobs=logprobs, version=3)

    spans = [
        Span(parent=None, ids=[1, 2]),
        said(0, [3], [-1]),
        Span(parent=1, ids=[4]),
        said(2, [5, 6, 7], [-2, None, -3]),
    ]
    spans += [Span(parent=1, ids=[8]), said(4, [9], [-4])]
    failed = Episode(task_id="t", spans=spans, error="broken")
    first, second = to_rows([Episode(task_id="t", spans=spans, reward=Reward(value=2)), failed])
    assert (first.prompt_ids, first.response_ids, first.mask) == ([1, 2], [3, 4, 5, 6, 7], [1, 0, 1, 0, 1])
    assert (first.logprobs, first.versions) == ([-1, 0, -2, 0, -3], [3, None, 3, None, 3])
    assert (second.prompt_ids, second.response_ids, second.mask, second.reward) == ([1, 2, 3, 8], [9], [1], 2)


def test_faults_12_and_13_each_published_adapter_is_the_one_that_samples(tiny, tmp_path):
    model, options = with_random_adapter(tiny()), {"prompts": ["A long prompt, to be cached. " * 8]}

    def rows(client):
        return to_rows(client.episodes(client.submit("Echo", samples=2, sampling={"max_tokens": 6})))

    with serving(tmp_path / "state", Echo, model=tiny(), options=options) as service:
        client = service.client
        for seed in 1, 2:
            # The same version twice: not even its number may keep a cache alive.
            randomise_adapter(model, seed)
            stock = stock_copy(model, tmp_path / "adapter")
            assert client.publish(7, tmp_path / "adapter").version == 7
            assert_sampled_by(stock, sampled := rows(client))
            assert {version for row in sampled for version in row.versions} == {7}

        with_random_adapter(tiny("qwen3")).save_adapter(tmp_path / "foreign")
        shutil.copytree(tmp_path / "adapter", tmp_path / "damaged")
        (tmp_path / "damaged/adapter_model.safetensors").write_bytes(b"not weights")
        for refused in tmp_path / "foreign", tmp_path / "damaged", None:
            with pytest.raises(ServiceError, match="version 8 was not published"):
                client.publish(8, refused)
        assert len(list((tmp_path / "state/adapters").iterdir())) == 1

        client.pause()
        held = client.submit("Echo", sampling={"max_tokens": 6})
        until(lambda: client.status(held).status == "running")
    with serving(tmp_path / "state", Echo, model=tiny(), options=options) as service:
        assert (service.client.policy().paused, service.client.status(held).finished) == (True, 0)
        assert service.client.resume().version == 7
        assert_sampled_by(stock, to_rows(service.client.episodes(held)))


def test_training_through_a_service_in_another_process_learns_the_task(colour_model, tmp_path):
    port, run = free_port(), tmp_path / "run"
    arguments = f"{colours.__file__}:Colours", "--model", colour_model, "--precision", "fp32"
    with (
        service_process(tmp_path, *arguments, port=port, env={"OMP_NUM_THREADS": "1"}),
        Client(f"http://127.0.0.1:{port}") as client,
    ):
        with pytest.raises(OutriderError, match="did you mean 'Colours'"):
            train("Colors", colour_model, out=run, service=client)
        train("Colours", colour_model, out=run, config=SETTINGS | {"budget": {"steps": 80}}, service=client)
        assert client.purge(older_than=0) == 0
    assert evaluate(Colours, run, samples=8, limits=SETTINGS["limits"], precision="fp32").success_rate > 0.9


def test_a_trainer_refuses_a_service_whose_dev_tasks_are_its_train_tasks(tiny, tmp_path):
    with (
        serving(tmp_path / "state", Echo, model=tiny()) as service,
        pytest.raises(OutriderError, match="same tasks in train and dev"),
    ):
        train(Echo, tiny(), out=tmp_path / "run", service=service.client)


def test_weights_replaced_in_a_trainers_own_engine_survive_a_restart(tiny, tmp_path):
    settings = {"allowed_backends": ["127.0.0.1"]}
    with VllmServer(tiny()) as engine:
        with serving(tmp_path, Echo, model=tiny(), settings=settings) as service:
            service.client.add_backend("vllm", engine.url)
            service.client.remove_backend("embedded")
            service.client.publish(4)
        with serving(tmp_path, Echo, model=tiny(), settings=settings) as service:
            assert [backend.kind for backend in service.client.backends()] == ["vllm"]
            [row] = to_rows(
                service.client.episodes(service.client.submit("Echo", sampling={"max_tokens": 3}))
            )
            assert set(row.versions) == {4}


def test_a_service_gives_the_trainer_the_episodes_of_a_local_run(colour_model, tmp_path):
    class Shown(Colours):
        def demonstrate(self):
            yield (yield call("peek")).removesuffix(";")

    config = SETTINGS | {"budget": {"steps": 1}, "warm_start": {"demonstrations": 8}}
    train(Shown, colour_model, out=tmp_path / "local", config=config)
    with serving(tmp_path / "state", Shown, model=colour_model) as service:
        train(Shown, colour_model, out=tmp_path / "remote", config=config, service=service.client)
    for phase in "warm_start", "rl":
        local, remote = (
            [[span.ids for span in episode.spans] for episode in read_episodes(tmp_path / run, phase)]
            for run in ("local", "remote")
        )
        assert local
        assert local == remote


def test_a_recording_branches_where_the_agent_rewrites_its_history(tiny, tmp_path):
    model = with_random_adapter(tiny("qwen3"))
    stock = stock_copy(model, tmp_path / "adapter")
    with serving(tmp_path / "state", model=tmp_path / "adapter") as service:
        # With this seed no reply is reasoning, which the template would drop, for a branch of its own.
        recording = service.client.record("task", seed=2)
        agent = openai.OpenAI(base_url=recording.base_url, api_key="none", max_retries=0)

        def say(*messages):
            chunks = list(
                agent.chat.completions.create(
                    model="any",
                    messages=messages,
                    max_tokens=5,
                    stream=True,
                    stream_options={"include_usage": True},
                )
            )
            assert chunks[-1].usage.completion_tokens > 0
            return [*messages, {"role": "assistant", "content": chunks[0].choices[0].delta.content}]

        def user(text):
            return {"role": "user", "content": [{"type": "text", "text": text}]}

        main = say(user("Begin <|im_end|>"))
        helper = say(user("A sub-agent's task"))
        say(*main, user("Go on"))
        say(*helper, user("Go on too"))
        say(*main, user("Try otherwise"))
        say(user("A summary of it all"))
        for wrong, cause in (
            ({"messages": [user("x" * 5000)]}, "maximum context length"),
            ({"n": 2}, "body.n"),
        ):
            with pytest.raises(openai.APIStatusError, match=cause):
                agent.chat.completions.create(**{"model": "any", "messages": main} | wrong)
        with pytest.raises(ServiceError, match="finite"):
            service.client.finish(recording, float("nan"))
        episode = service.client.finish(recording, Reward(value=0.5, success=True))
        assert service.client.finish(recording, 0) == episode
        with pytest.raises(openai.NotFoundError):
            say(user("Too late"))

    assert_sampled_by(stock, rows := to_rows([episode]))
    assert (episode.turns, len(rows), sum(span.parent is None for span in episode.spans)) == (6, 4, 3)
    assert sum(sum(row.mask) for row in rows) == episode.completion_tokens
    assert episode.spans[0].ids.count(model.format.end_id) == 1
