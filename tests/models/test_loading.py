"""Reading a model from its name or folder."""

import base64
import json
import shutil

import pytest
import safetensors.torch
import torch
from support.templates import FOLDER
from transformers import AutoConfig
from transformers.integrations.mistral import tokenizer as mistral

from outrider import Message, OutriderError
from outrider.models.loading import ModelInfo
from outrider.models.model import LanguageModel

SPECIALS = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", "[TOOL_CALLS]", "<pad>"]


@pytest.fixture
def folder(tmp_path):
    """Mistral's own tokenizer file. mistral-common needs an older NumPy, so only its presence is imitated."""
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
def test_a_tekken_file_loads_beside_mistral_common(folder, monkeypatch, has_converted):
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


def test_what_is_not_a_model_is_refused_in_one_line(tiny, tmp_path):
    (tmp_path / "empty").mkdir()
    damaged = shutil.copytree(tiny(), tmp_path / "damaged")
    (damaged / "model.safetensors").write_bytes(b"cut off")
    pickled = shutil.copytree(tiny(), tmp_path / "pickled")
    torch.save(safetensors.torch.load_file(tiny() / "model.safetensors"), pickled / "pytorch_model.bin")
    (pickled / "model.safetensors").unlink()
    for source in tmp_path / "missing", tmp_path / "empty", damaged, pickled:
        with pytest.raises(OutriderError, match=f"can't load the model '{source}'") as caught:
            LanguageModel(source)
        assert "\n" not in str(caught.value)
