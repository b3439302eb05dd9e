"""The recording proxy when its agents or its back ends fail. `test_training.py` checks its tokens."""

import httpx
import pytest
from support.chat_server import chat_server, completion
from support.playing import Echo
from support.serving import serving, until

from outrider.inference.engine import Engine
from outrider.models.model import LanguageModel
from outrider.rollouts.event_loop import run_to_end
from outrider.service import to_rows
from outrider.service.state import StateDatabase

REQUEST = {"messages": [{"role": "user", "content": "?"}]}


def say(service, recording, **options):
    return service.http.post(f"{recording.base_url}/chat/completions", json=REQUEST, **options)


@pytest.mark.parametrize("is_answered_late", [False, True])
def test_an_agent_that_gave_up_on_the_model_is_not_scored(tmp_path, is_answered_late):
    with chat_server(lambda body: completion("7")) as chat, serving(tmp_path, chat=chat) as service:
        recording = service.client.record()
        service.client.pause()
        with pytest.raises(httpx.ReadTimeout):
            say(service, recording, timeout=1)
        if is_answered_late:
            service.client.resume()
            until(lambda: service.client.backends()[0].tokens)
        episode = service.client.finish(recording, 0)
        assert (episode.reward, episode.stop) == (None, "policy_error")


def test_a_refusal_that_will_not_pass_is_not_one_to_retry(tmp_path):
    with chat_server(lambda body: (401, {}, {})) as chat, serving(tmp_path, chat=chat) as service:
        recording = service.client.record()
        assert say(service, recording).status_code == 424
        assert service.client.finish(recording, 1).reward is None


def test_idle_recordings_hold_up_nothing_and_their_tokens_are_booked_at_once(tmp_path):
    with chat_server(lambda body: completion("7")) as chat:
        settings = {"backends": [{"kind": "chat", "url": chat.url, "capacity": 1}]}
        with serving(tmp_path, Echo, settings=settings) as service:
            recording = service.client.record()
            assert say(service, recording).status_code == 200
            until(lambda: StateDatabase(tmp_path / "state.sqlite").notes().get("spent") == 100)
            assert len(list(service.client.episodes(service.client.submit("Echo")))) == 1
            assert say(service, recording).status_code == 200
            assert service.client.finish(recording, 1).turns == 2


def test_a_body_that_is_not_declared_as_json_is_told_so(tmp_path):
    with chat_server(lambda body: completion("7")) as chat, serving(tmp_path, chat=chat) as service:
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        assert "Content-Type" in service.http.post("/v1/recordings", content="{}", headers=form).text


def test_an_open_recording_survives_a_restart_with_every_token(tiny, tmp_path):
    def go_on(service):
        reply = service.http.post(route, json={"messages": messages, "max_tokens": 4}).json()
        messages.extend([reply["choices"][0]["message"], {"role": "user", "content": "And?"}])
        return reply["usage"]["completion_tokens"]

    messages = list(REQUEST["messages"])
    with serving(tmp_path, model=tiny()) as service:
        recording = service.client.record("ticket", sample=3)
        route = f"/v1/recordings/{recording.id}/chat/completions"
        sampled = go_on(service) + go_on(service)
    with serving(tmp_path, model=tiny()) as service:
        sampled += go_on(service)
        episode = service.client.finish(recording, 1)
    assert (episode.task_id, episode.sample, episode.turns, len(episode.messages)) == ("ticket", 3, 3, 6)
    rows, engine = to_rows([episode]), Engine(LanguageModel(tiny(), "fp32"))
    assert sum(sum(row.mask) for row in rows) == sampled
    for row in rows:
        again = run_to_end(engine.logprobs(row.prompt_ids, row.response_ids))
        assert [p * bit for p, bit in zip(again, row.mask, strict=True)] == pytest.approx(
            row.logprobs, abs=1e-3
        )
    assert StateDatabase(tmp_path / "state.sqlite").open_recordings() == []


def test_a_recording_that_met_another_model_or_its_time_limit_is_kept_as_an_error(tmp_path):
    with chat_server(lambda body: completion("7")) as chat:
        with serving(tmp_path, chat=chat) as service:
            say(service, recording := service.client.record())
        with serving(
            tmp_path, model="other", chat=chat, settings={"limits": {"episode_timeout": 0.1}}
        ) as service:
            episode, late = service.client.finish(recording, 1), service.client.record()
            assert (episode.answer, episode.reward, episode.stop) == ("7", None, "policy_error")
            until(lambda: service.http.get(f"/v1/recordings/{late.id}").status_code == 200)
            assert service.client.finish(late, 1).stop == "time_limit"
