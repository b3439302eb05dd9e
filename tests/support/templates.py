"""The real chat templates in TRL's wheel, each with a tokenizer that has its control tokens."""

import re
from functools import cache
from importlib.metadata import distribution
from pathlib import Path

from support.models import byte_tokenizer

from outrider.models.chat.template import ChatFormat

# Importing TRL takes seconds.
FOLDER = Path(distribution("trl").locate_file("trl/chat_templates"))
# The others are TRL's own edits of these.
NAMES = sorted(file.stem for file in FOLDER.glob("*.jinja") if not file.stem.endswith("_training"))
_CONTROL = re.compile(
    r"<\|[^<>\s|]+\|?>|<[^<>\s|]+\|>|<｜[^<>｜]+｜>|\[/?[A-Z_]{4,}\]|<(?:start|end)_of_\w+>"
    r"|</?(?:think|tool_call|tool_response|arg_key|arg_value|assistant|function_calls)>"
)


def real_tokenizer(name, *more_controls):
    source = (FOLDER / f"{name}.jinja").read_text(encoding="utf-8")
    controls = sorted({"<s>", "</s>", *_CONTROL.findall(source), *more_controls})
    return byte_tokenizer(source, controls, [], bos_token="<s>", eos_token="</s>")


@cache
def real_format(name, **options):
    return ChatFormat(real_tokenizer(name), options=options)
