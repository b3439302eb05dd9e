"""Mistral's own tokenizer file. mistral-common needs an older NumPy, so only its presence is imitated."""

import base64
import json

import pytest
from support.templates import FOLDER
from transformers import AutoConfig
from transformers.integrations.mistral import tokenizer as mistral

from outrider import Message, OutriderError
from outrider.models.blueprint import ModelInfo

SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "<pad>"]


@pytest.fixture
def folder(tmp_path):
    sizes = {"default_vocab_size": 256 + len(SPECIALS), "default_num_special_tokens": len(SPECIALS)}
    tekken = {
        "config": {"pattern": r"\S+|\s", "num_vocab_tokens": 256, "version": "v3", **sizes},
        "vocab": [{"rank": n, "token_bytes": base64.b64encode(bytes([n])).decode()} for n in range(256)],
        "special_tokens": [
            {"rank": n, "token_str": text, "is_control": True} for n, text in enumerate(SPECIALS)
        ],
    }
    (tmp_path / "tekken.json").write_text(json.dumps(tekken))
    AutoConfig.for_model("mistral").save_pretrained(tmp_path)
    return tmp_path


@pytest.mark.parametrize("has_converted", [False, True])
def test_it_loads_beside_mistral_common(folder, monkeypatch, has_converted):
    (folder / "chat_template.jinja").write_bytes((FOLDER / "mistral_nemo.jinja").read_bytes())
    if has_converted:
        mistral.convert_tekken_tokenizer(str(folder / "tekken.json")).save_pretrained(folder)
    monkeypatch.setattr(mistral, "is_mistral_common_available", lambda: True)
    format = ModelInfo(str(folder)).format
    ids = format.encode(format.render([Message(role="user", content="a")], []))
    assert (ids, format.end_id) == ([1, 3, len(SPECIALS) + ord("a"), 4], 2)


def test_with_no_template_the_message_says_what_writes_one(folder, monkeypatch):
    monkeypatch.setattr(mistral, "is_mistral_common_available", lambda: False)
    with pytest.raises(OutriderError, match="install mistral-common"):
        ModelInfo(str(folder))
