"""The recording proxy when its agents or its back ends fail. `test_training.py` checks its tokens."""

import httpx
import pytest
from support.chat_server import chat_server, completion
from support.playing import Echo
from support.serving import serving, until

from outrider.service.ledger import Ledger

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
            until(lambda: Ledger(tmp_path / "state.sqlite").notes().get("spent") == 100)
            assert len(list(service.client.episodes(service.client.submit("Echo")))) == 1
            assert say(service, recording).status_code == 200
            assert service.client.finish(recording, 1).turns == 2


def test_a_body_that_is_not_declared_as_json_is_told_so(tmp_path):
    with chat_server(lambda body: completion("7")) as chat, serving(tmp_path, chat=chat) as service:
        form = {"Content-Type": "application/x-www-form-urlencoded"}
        assert "Content-Type" in service.http.post("/v1/recordings", content="{}", headers=form).text
