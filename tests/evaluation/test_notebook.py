"""Results and progress in a real Jupyter kernel, whose event loop is running."""

import os
from pathlib import Path

import pytest
from bs4 import BeautifulSoup
from hypothesis import given
from hypothesis import strategies as st
from jupyter_client.manager import start_new_kernel
from support.manual import QUICK, example

from outrider.core.display import Shown, Table

MARKUP = "<img src=x> $1 & $2"
SETUP = f"""
import asyncio, sys
sys.path.append({str(Path(__file__).parents[1])!r})
import outrider
from support.playing import Echo

class Topical(Echo):
    def tasks(self, split):
        return [outrider.Task(id=split + name, prompt=split + name, topic={MARKUP!r}) for name in "abc"]

right, wrong = outrider.ScriptedPolicy(["7"]), outrider.ScriptedPolicy(["8"])
assert asyncio.get_running_loop()
"""


@pytest.fixture(scope="module")
def cell(tmp_path_factory):
    """Run code, and return the page that its result draws, and each drawing of its progress."""
    folder = tmp_path_factory.mktemp("notebook")
    manager, kernel = start_new_kernel(
        startup_timeout=300, cwd=folder, env=os.environ | {"IPYTHONDIR": str(folder / "ipython")}
    )

    def run(code):
        messages = []
        reply = kernel.execute_interactive(code, timeout=300, output_hook=messages.append)["content"]
        assert reply["status"] == "ok", "\n".join(reply["traceback"])

        def pages(*kinds):
            drawn = (each["content"]["data"]["text/html"] for each in messages if each["msg_type"] in kinds)
            return [BeautifulSoup(page, "lxml") for page in drawn]

        assert len(pages("display_data")) <= 1
        return next(iter(pages("execute_result")), None), pages("display_data", "update_display_data")

    try:
        run(SETUP)
        yield run
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)


def rows(page):
    return [[cell.text for cell in row] for row in page.find_all("tr")]


def test_an_evaluation_shows_a_bar_that_goes_away_and_then_its_tables(cell):
    page, bars = cell('outrider.evaluate(Topical, right, "right")')
    assert [MARKUP, "3", "100.0%", "43.9 to 100.0"] in rows(page) and not page.img
    assert (bars[0].progress["max"], bars[0].text.strip(), bars[-1].text) == ("3", "Evaluating: 0/3", "")
    assert cell('outrider.evaluate(Topical, wrong, "wrong", samples=8, progress=print)')[1] == []

    page, _ = cell('outrider.compare("wrong", "right")')
    assert rows(page)[:3] == [["Run", "Success"], ["wrong", "0.0%"], ["right", "100.0%"]]
    cell('outrider.evaluate(Topical, outrider.ScriptedPolicy(["I don\'t know."]), "shy", samples=8)')
    assert rows(cell('outrider.diagnose("shy")')[0])[0] == ["Trouble", "Evidence", "Advice"]
    assert cell('outrider.diagnose("right")')[0].text == "No trouble was found."


def test_an_audit_is_a_table_of_checks(cell):
    page, bars = cell("outrider.audit(Topical, limit=2)")
    assert rows(page)[0] == ["Result", "Check", "Finding"] and "Cheats" in bars[0].text


def test_a_training_shows_its_steps_and_its_checks_on_dev(cell, tiny):
    config = QUICK | {"budget.steps": 2, "dev.tasks": 2, "limits.max_turns": 1}
    page, bars = cell(f"outrider.train(Topical, {str(tiny())!r}, out='run', config={config})")
    assert [row[0][:6] for row in rows(page)] == ["Check ", "Step 0", "Step 2"]
    assert any("RL" in each.text for each in bars) and bars[-1].text == ""


def test_the_guides_example(cell):
    page, _ = cell(example("notebooks.md").replace('"HuggingFaceTB/SmolLM2-135M-Instruct"', "wrong"))
    assert "4 scored" in page.text


@given(st.text(st.sampled_from("<>&\"'/ab; ="), min_size=1))
def test_any_text_stays_text(text):
    class Result(Shown):
        def blocks(self):
            return [f"[{text}]", Table([f"[{text}]"], [[f"[{text}]"]])]

    page = BeautifulSoup(Result()._repr_html_(), "html.parser")
    assert [each.name for each in page.find_all()] == [
        "div",
        "p",
        "table",
        "thead",
        "tr",
        "th",
        "tbody",
        "tr",
        "td",
    ]
    assert page.text == f"[{text}]" * 3
