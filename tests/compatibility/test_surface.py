"""What users may depend on is recorded in `surface.txt`, and listed in the reference."""

import re
import tomllib
from pathlib import Path

import pytest
from support.surface import PUBLIC, REFRESH, describe, listed, recorded

from outrider.cli.main import COMMANDS
from outrider.core.episode import Stop
from outrider.rollouts.limits import Limits

ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module")
def surface():
    return describe()


def test_nothing_public_is_removed_or_changed(surface):
    assert recorded()
    lost = recorded() - surface
    assert not lost, f"Users may depend on these, so put them back:\n{listed(lost)}"


def test_all_that_is_public_is_recorded(surface):
    added = surface - recorded()
    assert not added, f"To keep these for good, run `{REFRESH}`:\n{listed(added)}"


def test_the_reference_names_every_part():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    source = "".join(file.read_text(encoding="utf-8") for file in (ROOT / "src").rglob("*.py"))
    parts = {
        *COMMANDS,
        *" ".join(PUBLIC.values()).split(),
        *Limits.model_fields,
        *(stop.value for stop in Stop),
        *project["entry-points"]["outrider.environments"],
        *project["optional-dependencies"],
        *re.findall(r'"(OUTRIDER_[A-Z_]+)"', source),
        *(f"{name}.json" for name in re.findall(r'FolderFormat\("(\w+)"', source)),
    }
    pages = [*(ROOT / "docs/reference").glob("*.md"), ROOT / "docs/guides/evaluation.md"]
    reference = "".join(page.read_text(encoding="utf-8") for page in pages).replace("`limits.", "`")
    assert parts - set(re.findall(r"`([\w.-]+)", reference)) == set()
