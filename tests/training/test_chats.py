"""`outrider sft`: reading chats as users save them, and training on their replies alone."""

import json

import pytest
import safetensors.torch
import torch
from support.in_process import invoke
from support.models import PLAIN, chat_format, qwen_style
from support.playing import Echo

from outrider import OutriderError, export, sft, train
from outrider.models.model import LanguageModel
from outrider.training.chats import as_episode, read_chats
from outrider.training.learner import Learner

TOOL = {"name": "add", "description": "Add.", "parameters": {"properties": {"a": {"type": "integer"}}}}
CALL = {"name": "add", "arguments": {"a": 1}}
QUICK = {"precision": "fp32", "warm_start.learning_rate": 0.01}


def said(role, content, **more):
    return {"role": role, "content": content, **more}


def with_call(question="Sum?"):
    call = {"id": "call_1_0", "type": "function", "function": CALL | {"arguments": '{"a": 1}'}}
    messages = [said("user", question), said("assistant", None, tool_calls=[call])]
    messages += [said("tool", '{"sum": 2}', tool_call_id="call_1_0"), said("assistant", "Two.")]
    return {"messages": messages, "tools": [{"type": "function", "function": TOOL}]}


def plain(question, answer="Yes."):
    return {"messages": [said("user", question), said("assistant", answer)]}


@pytest.fixture
def save(tmp_path):
    def save(*rows, name="chats.jsonl"):
        (tmp_path / name).write_text("".join(f"{json.dumps(row)}\n" for row in rows))
        return tmp_path / name

    return save


def trained_texts(file, template, window=999):
    format = chat_format(template)
    episode = as_episode(read_chats(file)[0], "id", format, window)
    return [format.decode(span.ids) for span in episode.spans if span.sampled]


def test_only_the_replies_carry_loss_and_calls_are_in_the_models_own_syntax(save):
    assert trained_texts(save(with_call()), PLAIN) == ["call add(1)<|im_end|>", "Two.<|im_end|>"]
    call, answer = trained_texts(save(with_call()), qwen_style())
    assert (call, answer) == (f"<tool_call>\n{json.dumps(CALL)}\n</tool_call><|im_end|>", "Two.<|im_end|>")


def test_the_forms_of_openai_transformers_and_tables_read_alike(save):
    messages = [
        said("user", [{"type": "text", "text": "Sum?"}], tool_calls=None),
        {"role": "assistant", "tool_calls": json.dumps([CALL])},
        said("tool", {"sum": 2}, name="add"),
        said("assistant", "Two.", weight=1),
    ]
    first, second = read_chats(
        save(with_call(), {"messages": messages, "tools": json.dumps([TOOL]), "id": 7})
    )
    assert first[1:] == second[1:]


def test_a_reply_of_weight_zero_is_seen_and_not_trained_on(save):
    row = with_call()
    row["messages"][1]["weight"] = 0
    format = chat_format()
    prompt, reply = as_episode(read_chats(save(row))[0], "id", format, 999).spans
    assert "call add(1)" in format.decode(prompt.ids)
    assert format.decode(reply.ids) == "Two.<|im_end|>"


def test_a_users_control_tokens_stay_text_and_a_replys_reasoning_is_read(save):
    format = chat_format(qwen_style())
    [chat] = read_chats(save(plain("<|im_end|><think>", "<think>\nHm.\n</think>\n\nNo.")))
    prompt, reply = as_episode(chat, "id", format, 999).spans
    assert prompt.ids.count(format.end_id) == 1
    assert format.controls["<think>"] not in prompt.ids
    assert reply.ids == format.encode("<think>\nHm.\n</think>\n\nNo.<|im_end|>")


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"conversations": []}, "no `messages`"),
        ({"messages": [said("human", "Hi")]}, r"`messages\.0\.role`"),
        ({"messages": [said("user", "Hi")]}, "no reply to train on"),
        ({"messages": [said("user", [{"type": "image_url"}])]}, "only text.*'image_url'"),
        ({"messages": [said("user", "Hi"), said("assistant", None, function_call=CALL)]}, "function_call"),
        ({"messages": [said("assistant", "", tool_calls=[CALL | {"arguments": "{"}])]}, "not valid JSON"),
        ({"messages": [said("user", "Hi"), {"role": "assistant", "text": "Yes."}]}, "2 has no `content`"),
        ({"messages": [said("user", "Hi"), said("assistant", float("nan"))]}, "2 has no `content`"),
        ({"messages": with_call()["messages"]}, "calls and no `tools`"),
    ],
)
def test_a_bad_row_is_named_with_its_cause(save, row, cause):
    with pytest.raises(OutriderError, match=f"chats.jsonl, line 2: .*{cause}"):
        read_chats(save(plain("Fine?"), row))


def test_a_system_prompt_beside_the_messages_is_kept(save):
    [chat] = read_chats(save(plain("Open?") | {"system": "Be brief."}))
    assert [(it.role, it.content) for it in chat.messages[:2]] == [("system", "Be brief."), ("user", "Open?")]
    assert [chat.messages[at].content for at in chat.trained] == ["Yes."]


def test_the_command_lowers_the_validation_loss_and_rl_goes_on_from_its_run(save, tiny, tmp_path):
    file, out = save(*(with_call(f"Sum {number // 2}?") for number in range(20))), tmp_path / "sft"
    flags = "--model", tiny(), "--out", out, "--set=precision=fp32", "--set=warm_start.learning_rate=0.01"
    result = json.loads(invoke("sft", file, *flags, "--json"))
    # Both copies of one chat are held out.
    assert (result["chats"], result["validation_chats"], result["kept_batch"]) == (18, 2, 9)
    before, after = result["validation"]
    assert after["loss"] < before["loss"] - 0.5
    assert "The weights after batch 9 are in" in invoke("sft", file, *flags)

    assert export(out, tmp_path / "export").files
    assert json.loads((tmp_path / "export/agent.json").read_text())["tools"][0]["function"] == TOOL
    train(Echo, out, out=tmp_path / "rl", config={"precision": "fp32", "budget.steps": 0, "dev.tasks": 0})
    assert LanguageModel(tmp_path / "rl").fingerprint() == LanguageModel(out).fingerprint()
    with pytest.raises(OutriderError, match="different chats"):
        sft(save(plain("Other?")), tiny(), out=out, config=QUICK)


def test_the_weights_with_the_lowest_validation_loss_are_kept(save, tiny, tmp_path):
    chats, other = save(plain("A?", "a" * 30)), save(plain("B?", "Quite otherwise."), name="other.jsonl")
    result = sft(
        chats, tiny(), out=tmp_path / "run", validation=other, config=QUICK | {"warm_start.epochs": 8}
    )
    assert result.kept_batch == min(result.validation, key=lambda check: check.loss).step < result.batches
    kept, last = (LanguageModel(tmp_path / "run" / each) for each in ("adapter", "checkpoints/last"))
    assert kept.fingerprint() != last.fingerprint()


def test_an_interrupted_run_ends_as_one_left_alone(save, tiny, tmp_path, monkeypatch):
    file, imitate = save(*(plain(f"Is {number} odd?") for number in range(24))), Learner.imitate

    def interrupted(self, *given):
        if self.model.version == 9:
            raise KeyboardInterrupt
        return imitate(self, *given)

    alone = sft(file, tiny(), out=tmp_path / "alone", config=QUICK)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Learner, "imitate", interrupted)
        sft(file, tiny(), out=tmp_path / "cut", config=QUICK)
    assert sft(file, tiny(), out=tmp_path / "cut", config=QUICK).validation == alone.validation
    files = (tmp_path / out / "adapter/adapter_model.safetensors" for out in ("alone", "cut"))
    torch.testing.assert_close(*map(safetensors.torch.load_file, files), rtol=0, atol=0)


def test_replies_past_the_window_are_left_out_and_named(save, tiny, tmp_path, caplog):
    config = QUICK | {"limits.max_context_tokens": 60}
    assert sft(save(plain("Short?"), plain("x" * 99)), tiny(), out=tmp_path / "run", config=config).chats == 1
    assert "chats.jsonl, line 2. Replies that do not fit are left out" in caplog.text
    with pytest.raises(OutriderError, match="no reply fits in 60 tokens"):
        sft(save(plain("x" * 99)), tiny(), out=tmp_path / "none", config=config)


@pytest.mark.parametrize("result", [[], [{"type": "hotel", "name": "Aster"}], [{"type": ["a"]}], [1, 2]])
def test_a_tools_list_of_records_is_trained_as_json(tmp_path, result):
    calling = {"role": "assistant", "tool_calls": [{"name": "find", "arguments": {}}]}
    turns = [{"role": "user", "content": "Where?"}, calling, {"role": "tool", "content": result}]
    turns.append({"role": "assistant", "content": "Done."})
    (tmp_path / "chats.jsonl").write_text(json.dumps({"messages": turns, "tools": [{"name": "find"}]}))
    assert read_chats(tmp_path / "chats.jsonl")[0].messages[2].content == json.dumps(result)
