"""Options of a chat template, from the flag to the prompts, and on to whatever uses the run."""

import pytest
from support.in_process import invoke
from support.models import save_tiny_model
from support.playing import Echo
from support.serving import serving
from support.templates import real_tokenizer
from transformers import AutoTokenizer

from outrider import OutriderError, Task
from outrider.models.chat.template import ChatFormat
from outrider.models.loading import ModelInfo
from outrider.runs.store import Run

OFF, NO_THOUGHT = {"enable_thinking": False}, "assistant\n<think>\n\n</think>\n\n"
SMALL = ["--set", "warm_start.demonstrations=2", "--set", "dev.tasks=0", "--steps", 0]


class Seven(Echo):
    def tasks(self, split):
        return [Task(id=split, prompt=f"Say it for {split}.")]

    def demonstrate(self):
        yield "7"


SEVEN = f"{__file__}:Seven"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_tiny_model(tmp_path_factory.mktemp("qwen3"), "qwen3", real_tokenizer("qwen3"))


def first_prompt(model, out, *flags):
    invoke("eval", SEVEN, "--model", model, "--out", out, "--limit", 1, "--max-turns", 1,
           "--max-reply-tokens", 2, *flags)  # fmt: skip
    [episode] = Run(out).episodes()
    ids = [id for span in episode.spans if not span.sampled for id in span.ids]
    return real_tokenizer("qwen3").decode(ids)


def test_an_evaluation_takes_options_and_does_not_resume_with_others(model, tmp_path):
    assert first_prompt(model, tmp_path / "on").endswith("assistant\n")
    assert first_prompt(model, tmp_path / "off", "--template", "enable_thinking=False").endswith(NO_THOUGHT)
    with pytest.raises(OutriderError, match="holds another run"):
        first_prompt(model, tmp_path / "off")


@pytest.mark.parametrize("full", ["false", "true"])
def test_a_run_and_its_export_keep_the_options(model, tmp_path, full):
    run, export = tmp_path / "run", tmp_path / "export"
    train = ["train", SEVEN, "--model", model, "--out", run, "--set", f"full={full}", *SMALL]
    invoke(*train, "--template", "enable_thinking=false")
    with pytest.raises(OutriderError, match="enable_thinking"):
        invoke(*train)
    assert first_prompt(run, tmp_path / "kept").endswith(NO_THOUGHT)
    assert ModelInfo(str(run), template={"enable_thinking": True}).format.options == {"enable_thinking": True}

    invoke("export", run, "--out", export)
    assert ModelInfo(str(export)).format.options == OFF
    plain, question = AutoTokenizer.from_pretrained(export), [{"role": "user", "content": "Go."}]
    assert plain.apply_chat_template(question, add_generation_prompt=True, tokenize=False).endswith(
        NO_THOUGHT
    )


def test_a_service_takes_options_and_reports_them(model, tmp_path):
    with serving(
        tmp_path, Echo, model=str(model), settings={"template": {"enable_thinking": "false"}}
    ) as served:
        assert served.client.policy().template == OFF


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen3", {"enable_thinkin": False}, "did you mean 'enable_thinking'"),
        ("qwen3", {"tools": []}, "no option 'tools'"),
        ("smollm2", OFF, "no option 'enable_thinking': there are none"),
        ("mistral_medium_3_5", {"reasoning_effort": "low"}, 'must be either "none" or "high"'),
    ],
)
def test_an_option_that_the_template_does_not_take_is_refused(name, options, message):
    with pytest.raises(OutriderError, match=message):
        ChatFormat(real_tokenizer(name), options=options)
