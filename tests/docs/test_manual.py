"""What holds for every page of the manual. This also checks the commands that need a GPU or a cluster."""

import re
import tomllib
from functools import cache
from importlib.metadata import entry_points
from itertools import takewhile

import pytest
import typer.main
from support import reference
from support.manual import PAGES, ROOT, blocks, commands

from outrider.cli.main import app
from outrider.core.options import option_types, resolve_options
from outrider.rollouts.identity import share_options
from outrider.search.config import LearnConfig

COMMANDS = typer.main.get_command(app).commands
ENVIRONMENTS = entry_points(group="outrider.environments")
every_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def prose(page):
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL | re.MULTILINE)


@cache
def anchors(page):
    """As GitHub makes them."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def pairs(words, flag):
    return dict(words[at + 1].split("=", 1) for at, word in enumerate(words) if word == flag)


@every_page
def test_every_link_and_anchor_resolves(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", re.sub(r"`[^`\n]*`", "", prose(page))):
        path, _, anchor = link.partition("#")
        target = (page.parent / path).resolve() if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert broken == []


@every_page
def test_every_command_has_the_flags_settings_and_options_shown(page):
    shell = "".join(blocks(page, "(?:sh|console)"))
    launched = [words[words.index("outrider") + 1 :] for words in commands(shell, "torchrun")]
    for name, *words in commands(shell) + launched:
        flags = {flag for each in COMMANDS[name].params for flag in (*each.opts, *each.secondary_opts)}
        assert {word for word in words if re.fullmatch(r"--?[a-z][a-z-]*", word)} <= flags | {"--help"}
        settings = LearnConfig.load(pairs(words, "--set"))
        assert name == "learn" or "tuning" not in settings.model_fields_set
        if name in ("train", "eval", "audit") and words[0] in ENVIRONMENTS.names:
            names = [*takewhile(ENVIRONMENTS.names.__contains__, words)]
            for each, options in zip(names, share_options(names, pairs(words, "-o")), strict=True):
                resolve_options(ENVIRONMENTS[each].load(), options)


@every_page
def test_every_config_loads(page):
    for block in blocks(page, "toml"):
        table = tomllib.loads(block)
        # One with `project` is part of a package's pyproject.toml.
        assert "project" in table or LearnConfig.load(table).model_fields_set


def test_the_generated_reference_is_current():
    stale = [
        path.name for path, text in reference.pages().items() if path.read_text(encoding="utf-8") != text
    ]
    assert not stale, f"Run `{reference.REFRESH}`"


@pytest.mark.parametrize("name", sorted(ENVIRONMENTS.names))
def test_every_option_has_a_docstring_or_is_in_a_guide(name):
    cls = ENVIRONMENTS[name].load()
    meanings = reference.attribute_docs(cls)
    own = [reference.GUIDES.get(name, name), "sandbox", *["evidence"] * (name == "search")]
    guides = "".join((ROOT / f"docs/guides/{page}.md").read_text(encoding="utf-8") for page in own)
    explained = set(re.findall(r"(?:`|-o )(\w+)", guides))
    assert [option for option in option_types(cls) if not meanings[option] and option not in explained] == []
