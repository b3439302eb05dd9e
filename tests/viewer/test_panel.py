"""A third party's panel, found by its entry point."""

import pytest
from markupsafe import Markup

from outrider import Environment, Reward, ScriptedPolicy, Task, evaluate
from outrider.viewer.report import write_report

# The viewer's guide shows this one.
GUESS_PANEL = """
from markupsafe import Markup

from outrider.viewer import Annotation, Panel


class GuessPanel(Panel):
    def annotate(self, run, rollout, in_report):
        episode = rollout.episode
        if episode.reward is None:
            return Annotation()
        distance = episode.reward.metrics["distance"]
        card = Markup('<section class="card pad"><h3>Last guess</h3>{}</section>')
        return Annotation(why=[f"It was off by {distance:g}."], aside=card.format(episode.answer))
"""
BOARD_PANEL = """
from pathlib import Path

from fastapi import APIRouter

from outrider.viewer import Annotation, Panel, Tab


class BoardPanel(Panel):
    folder = Path(__file__).parent

    def claims(self, run):
        return run.manifest.identity.environment == "Guess"

    def annotate(self, run, rollout, in_report):
        return Annotation(caption="<b>no markup</b>", mark_up=str.upper)

    def split_prompt(self, text):
        return text.partition(" Hint: ")[::2]

    def overview(self, run, in_report):
        return f"Board for {'a report' if in_report else 'a page'}"

    def tabs(self, run):
        return [Tab("Board", f"/runs/{run.slug}/board")]

    def home(self):
        return "All boards"

    def routes(self):
        router = APIRouter()

        @router.get("/runs/{slug}/board")
        def board(slug: str):
            return self.viewer.page("boards/board.html", run=self.viewer.run(slug))

        return router
"""
EPISODE = "?phase=eval&at=0&id=one"


class Guess(Environment):
    def tasks(self, split):
        return [Task(id="one", prompt="Guess my number. Hint: it is odd.")]

    def score(self, episode):
        return Reward(value=0, metrics={"distance": 3})


@pytest.fixture
def run(tmp_path, markup):
    evaluate(Guess, ScriptedPolicy([f"four {markup}"]), tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Lay out a distribution as pip would."""

    def install(entry_points, files):
        metadata = {
            "mine-1.dist-info/METADATA": "Name: mine\nVersion: 1\n",
            "mine-1.dist-info/entry_points.txt": f"[outrider.panels]\n{entry_points}\n",
        }
        for name, text in (metadata | files).items():
            (path := tmp_path / "site" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_text(text)
        monkeypatch.syspath_prepend(tmp_path / "site")

    return install


def test_a_panel_adds_to_its_own_environments_episodes_and_no_others(install, run, made, viewing, markup):
    install("Guess = guess_panel:GuessPanel", {"guess_panel.py": GUESS_PANEL})
    with viewing(run, made / "runs/training") as http:
        page = http.settled(f"/runs/run/episode{EPISODE}").text
        assert "Last guess" not in http.settled("/runs/training/episode?phase=rl&at=1&id=equal").text
    for text in page, write_report(run).read_text():
        assert "Why it failed.</strong> It was off by 3.</p>" in text
        assert f"<h3>Last guess</h3>four {Markup.escape(markup)}</section>" in text


def test_a_panel_brings_its_own_pages_and_style_and_its_plain_text_is_escaped(install, run, viewing):
    files = {
        "boards/__init__.py": BOARD_PANEL,
        "boards/templates/board.html": '{% extends "base.html" %}{% block main %}A grid{% endblock %}',
        "boards/static/panel.css": ".board { color: red; }",
    }
    install("boards = boards:BoardPanel", files)
    with viewing(run) as http:
        for path, shown in [
            ("/", "All boards"),
            ("/runs/run", "Board for a page"),
            ("/runs/run", 'href="/runs/run/board"'),
            ("/runs/run/board", "A grid"),
            ("/runs/run/board", 'href="/static/boards/panel.css"'),
            ("/static/boards/panel.css", ".board {"),
            ("/runs/run/episodes", ">Guess my number.</a>"),
            (f"/runs/run/episode{EPISODE}", 'opening">IT IS ODD.<'),
            (f"/runs/run/episode{EPISODE}", "FOUR &#34;&#39;&gt;&lt;IMG"),
            (f"/runs/run/group{EPISODE}", "&lt;b&gt;no markup"),
            ("/runs/run/report.html", "Board for a report"),
            ("/runs/run/report.html", ".board {"),
        ]:
            assert shown in http.settled(path).text, path


def test_a_broken_panel_is_named_and_the_run_is_still_shown(install, run, caplog):
    install("Guess = nowhere_at_all:Panel\nodd = pathlib:Path", {})
    assert "did not count this as a success" in write_report(run).read_text()
    missing, odd = caplog.messages
    assert "'Guess' is left out" in missing and "nowhere_at_all" in missing
    assert "'odd' is left out" in odd and "not a subclass" in odd
