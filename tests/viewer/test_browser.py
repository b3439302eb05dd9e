"""Every page in Chromium. They share one module, since Playwright keeps an event loop running while open."""

import json
import re
import shutil
import sqlite3
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from itertools import product
from pathlib import Path

import pytest
from support.browser import needs_chromium, open_tab
from support.chat_server import chat_server, completion
from support.in_process import invoke
from support.playing import call

from outrider import ScriptedPolicy, evaluate, read_episodes, train
from outrider.corpus import build_index
from outrider.corpus.questions import read_questions
from outrider.runs.store import RUN, Run
from outrider.viewer.report import write_report

api = pytest.importorskip("playwright.sync_api")
pytestmark = needs_chromium
expect = api.expect
MIXED = "phase=rl&at=2&id=mixed&sample=0"
GROUNDS = {"dark": "19, 21, 24", "light": "246, 246, 244"}
OVERFLOW = "document.documentElement.scrollWidth - innerWidth"


@pytest.fixture(scope="module")
def tab():
    with open_tab() as tab:
        yield tab


@pytest.fixture(scope="module")
def folder(made, tmp_path_factory):
    return shutil.copytree(made, tmp_path_factory.mktemp("browsed") / "made")


@pytest.fixture(scope="module")
def site(folder, viewing):
    with viewing(folder / "runs", indexes=[folder / "index"], questions=[folder / "asked.jsonl"]) as http:
        yield str(http.base_url)


@pytest.fixture
def page(tab, site):
    """Fails on anything in the console, any dialog, and any request but to the test's own addresses."""
    faults, tab.own = [], [f"{site}/", "data:", "about:"]
    tab.may_lose_server = False
    listeners = {
        "console": lambda message: faults.append(message.text),
        "pageerror": lambda error: faults.append(str(error)),
        "dialog": lambda dialog: (faults.append("a script ran"), dialog.dismiss()),
        "request": lambda request: request.url.startswith(tuple(tab.own)) or faults.append(request.url),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.set_viewport_size({"width": 1280, "height": 800})
    yield tab
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert [fault for fault in faults if not (tab.may_lose_server and "net::ERR_" in fault)] == []


def go(page, key):
    with page.expect_navigation():
        page.keyboard.press(key)


def aside(work, *arguments, **options):
    """Playwright's event loop has this thread."""
    with ThreadPoolExecutor(1) as other:
        return other.submit(work, *arguments, **options).result()


def check_each_look(page, shown):
    for width, (scheme, ground) in product([360, 1280], GROUNDS.items()):
        page.set_viewport_size({"width": width, "height": 800})
        page.emulate_media(color_scheme=scheme)
        expect(page.locator("main")).to_contain_text(shown)
        facts = f"[{OVERFLOW}, getComputedStyle(document.body).backgroundColor, document.images.length]"
        assert page.evaluate(facts) == [0, f"rgb({ground})", 0], (page.url, width)


def test_every_page_shows_markup_as_text_and_fits_wide_and_narrow_light_and_dark(page, site, markup):
    pages = {
        "/": "training",
        "/runs/training": markup,
        "/runs/training/episodes": markup,
        f"/runs/training/episode?{MIXED}": markup,
        f"/runs/training/tokens?{MIXED}": markup,
        f"/runs/training/group?{MIXED}": markup,
        "/runs/strong/episode?phase=eval&at=0&id=q1": markup,
        "/runs/strong/document?id=d1&task=q1": markup,
        "/compare?first=weak&second=strong": "points",
        "/questions/asked-jsonl": "Quillon Ferries",
        "/questions/asked-jsonl/1": markup,
        "/questions/asked-jsonl/1/document?id=d1": markup,
    }
    for path, shown in pages.items():
        page.goto(site + path)
        check_each_look(page, shown)


def test_a_wrong_address_gets_a_page_too(tab, site):
    """Chromium itself notes the status in the console, so this has no `page`."""
    assert tab.goto(site + "/runs/nope").status == 404
    check_each_look(tab, "no such run")


def test_the_keyboard_alone_leads_from_the_runs_to_a_group_and_its_tokens(page, site):
    page.goto(site + "/")
    for key in "jj":
        page.keyboard.press(key)
    go(page, "Enter")
    expect(page.locator("h1")).to_have_text("training")
    go(page, "e")
    page.keyboard.press("/")
    page.keyboard.type("lot2 mixed")
    go(page, "Enter")
    expect(page.locator(".count")).to_contain_text("3 of 25 episodes")
    page.keyboard.press("j")
    go(page, "Enter")
    expect(page.locator(".signature")).to_contain_text('refund(order="lot2"')
    expect(page.locator(".call .change")).to_contain_text('table "refunds"')
    expect(page.locator(".break")).to_contain_text("a new branch starts")
    go(page, "j")
    expect(page.locator("[data-key=u]")).to_have_text("2 of 3")
    go(page, "3")
    expect(page.locator(".advantage")).to_have_text(["+2.00", "−1.00", "−1.00"])
    go(page, "2")
    expect(page.locator(".tokens .trained")).to_have_text(["call é", "Done."])
    expect(page.locator(".branch h3").last).to_contain_text("starts from a rewritten context")
    go(page, "u")
    expect(page.locator("[name=text]")).to_have_value("lot2 mixed")
    page.keyboard.press("?")
    expect(page.locator("#keys")).to_be_visible()


def test_two_runs_lead_to_the_passage_that_one_missed(page, site):
    page.goto(site + "/compare?second=strong")
    page.select_option("[name=first]", "weak")
    page.click("text=Compare >> nth=-1")
    expect(page.locator(".tile.first b")).to_have_text("+33.3 points")
    first, second = (page.locator(".paired").nth(side).locator("td:first-child") for side in (0, 1))
    expect(first).to_contain_text(["Zéphyr"])
    expect(second).to_contain_text(["Quillon", "Brambleworth"])
    page.locator(".paired").last.locator("a").first.click()
    missed = page.locator(".excerpt", has=page.locator("mark"))
    expect(missed.locator("mark")).to_have_text("laws of Norway")
    expect(page.locator(".passage.cited.holds")).to_have_count(0)
    missed.locator("h3 a").click()
    expect(page.locator("h1")).to_have_text("harbour.txt")
    expect(page.locator("mark")).to_have_text("laws of Norway")


def test_a_running_training_draws_its_new_steps_without_a_reload(page, site, folder):
    page.goto(site + "/runs/training")
    expect(page.locator(".diagnosis")).to_contain_text(["sampler"], ignore_case=True)
    entropy = page.locator(".chart", has_text="Entropy")
    expect(entropy.locator("circle")).to_have_count(4)
    Run(folder / "runs/training").add("rl", 5, [], {"entropy": 0.125})
    expect(entropy.locator("circle")).to_have_count(5)
    expect(entropy.locator(".num")).to_have_text("0.125")


def test_questions_are_accepted_mended_and_dropped_by_key_into_a_new_file(page, site, folder):
    before = (folder / "asked.jsonl").read_bytes()
    page.goto(site + "/questions/asked-jsonl/1")
    go(page, "a")
    page.keyboard.press("m")
    page.keyboard.press("Control+a")
    page.keyboard.type("Whose law does Brambleworth Cider rent under?")
    page.fill("[name=evidence]", "the laws of Mars")
    go(page, "Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("'the laws of Mars' is not in orchard.txt")
    page.fill("[name=evidence]", "the laws of Portugal")
    go(page, "Control+Enter")
    go(page, "d")
    expect(page.locator("tbody .outcome")).to_have_text(["accepted", "mended", "dropped"])
    accepted, mended = read_questions(folder / "asked-reviewed/questions.jsonl")
    assert (accepted.id, accepted.generated, mended.id, mended.generated) == ("q1", False, "q2", False)
    assert mended.question == "Whose law does Brambleworth Cider rent under?"
    assert mended.evidence == ("the laws of Portugal",)
    assert (folder / "asked.jsonl").read_bytes() == before


def test_what_is_typed_into_a_question_is_saved_by_accept_and_not_left_unawares(tab, made, viewing, tmp_path):
    asked = Path(shutil.copy(made / "asked.jsonl", tmp_path))
    with viewing(indexes=[made / "index"], questions=[asked]) as http:
        tab.goto(f"{http.base_url}/questions/asked-jsonl/1")
        tab.click(".mend summary")
        tab.fill("[name=question]", "Whose law?")
        tab.fill("[name=evidence]", "the laws of Mars")
        tab.click("[value=accepted]")
        expect(tab.get_by_role("alert")).to_contain_text("Mars")
        tab.fill("[name=evidence]", "the laws of Norway")
        tab.keyboard.press("Escape")
        tab.once("dialog", lambda dialog: dialog.dismiss())
        with tab.expect_event("dialog"):
            tab.keyboard.press("j")
        go(tab, "a")
        expect(tab.locator("h1")).to_contain_text("q2")
        tab.goto("about:blank")
    assert read_questions(tmp_path / "asked-reviewed/questions.jsonl")[0].question == "Whose law?"


def test_a_question_leads_to_its_whole_document_with_the_evidence_marked(page, site):
    page.goto(site + "/questions/asked-jsonl/1")
    quote = page.locator(".excerpt mark").first.inner_text()
    page.locator(".excerpt h3 a").first.click()
    expect(page.locator(".document mark").first).to_have_text(quote)


def test_a_code_block_keeps_its_lines(page, viewing, tmp_path):
    (tmp_path / "manual.md").write_text("# Memory\n\n```\n# the default\nwork_mem = 4MB\n```\n")
    build_index([tmp_path / "manual.md"], tmp_path / "index", semantic=False)
    row = {"question": "How much?", "answer": "4MB", "document": "manual.md", "evidence": "work_mem = 4MB"}
    (tmp_path / "q.jsonl").write_text(json.dumps(row))
    with viewing(indexes=[tmp_path / "index"], questions=[tmp_path / "q.jsonl"]) as http:
        page.own.append(f"{http.base_url}/")
        page.goto(f"{http.base_url}/questions/q-jsonl/1")
        assert "# the default\nwork_mem = 4MB" in page.locator(".passage.holds").inner_text()


def test_a_long_file_name_does_not_break_the_word_beside_it(page, site):
    page.goto(site + "/runs/strong/episode?phase=eval&at=0&id=q1")
    lines = """heading => {
        heading.querySelector("a").textContent = "Agreement_".repeat(20);
        const word = new Range();
        word.selectNode(heading.firstChild);
        return word.getClientRects().length;
    }"""
    assert page.locator(".excerpt h3").first.evaluate(lines) == 1


def test_four_rollouts_stand_side_by_side_on_a_laptop(page, site):
    page.goto(f"{site}/runs/training/group?{MIXED}")
    rows = """group => {
        group.append(group.firstElementChild.cloneNode(true));
        return [group.children.length, new Set([...group.children].map(card => card.offsetTop)).size];
    }"""
    assert page.locator(".group").evaluate(rows) == [4, 1]


def test_the_report_is_one_file_that_needs_nothing_else(page, folder, tmp_path, markup):
    given = {"index": [folder / "index"], "questions": [folder / "asked.jsonl"]}
    search = write_report(folder / "runs/strong", tmp_path / "search.html", given)
    training = write_report(folder / "runs/training", tmp_path / "training.html")
    page.own[:1] = search.as_uri(), training.as_uri()
    page.goto(search.as_uri())
    expect(page.locator(".tile.first b")).to_have_text("66.7%")
    expect(page.locator(".example")).to_have_count(3)
    expect(page.locator(".example[open] .cited mark")).to_contain_text("laws of")
    page.goto(training.as_uri())
    expect(page.locator(".diagnosis").first).to_be_visible()
    check_each_look(page, markup)
    expect(page.locator(".card").first).to_have_css("border-radius", "8px")
    expect(page.locator("a, script, img")).to_have_count(0)
    assert str(folder.parent) not in search.read_text() + training.read_text()


def test_learn_leaves_a_report_and_its_agent_is_watched_as_it_searches(
    page, folder, tiny, viewing, tmp_path, monkeypatch, markup
):
    run, settings = tmp_path / "run", ("--set", "precision=fp32", "--set", "limits.max_reply_tokens=4")
    given = "--questions", folder / "asked.jsonl", "--no-generate", "--no-semantic", "--steps", 0
    settings += "-o", "assist=false", "--set", "tuning.ranker_tokens=0", "--set", "tuning.reader_tokens=0"
    arguments = "learn", folder / "leases", "--out", run, "--model", tiny(), *given, *settings
    assert str(run / "report.html") in aside(invoke, *arguments)
    verdict = json.loads((run / "report.json").read_bytes())["verdict"]
    page.own.append((run / "report.html").as_uri())
    page.goto(page.own[-1])
    check_each_look(page, verdict)
    page.set_viewport_size({"width": 360, "height": 800})
    page.locator(".ladder thead").evaluate("head => head.scrollIntoView({block: 'center'})")
    for column in "Success", "95% interval", "Kept system's gain", "Questions":
        expect(page.locator(".ladder th", has_text=column)).to_be_in_viewport(ratio=1)
    page.set_viewport_size({"width": 1280, "height": 800})

    may_answer = threading.Event()

    def search(messages):
        if messages[-1].role == "user":
            return call("keyword_search", query="Iceland")
        may_answer.wait(120)
        return f"Answer: Iceland {messages[-1].content.split()[0]}"

    # A tiny random model can't search, so once it has loaded, a script takes its seat.
    monkeypatch.setattr("outrider.inference.engine.Engine", lambda model, **_: ScriptedPolicy(search))
    Run(run).update_manifest(kept="agent")
    with viewing(run) as http:
        page.own.append(f"{http.base_url}/")
        page.goto(f"{http.base_url}/runs/run")
        expect(page.locator("#results")).to_contain_text(verdict)
        go(page, "q")
        page.fill("[name=question]", f"Whose law governs the studio? {markup}")
        go(page, "Enter")
        expect(page.locator(".result")).to_contain_text("laws of Iceland")
        expect(page.locator(".working")).to_have_text("Searching…")
        may_answer.set()
        expect(page.locator(".final")).to_have_text("Iceland")
        expect(page.locator(".excerpt h3 a")).to_have_text("studio.txt")
        check_each_look(page, markup)
        page.keyboard.type("here, or queer?")
        expect(page.locator("[name=question]")).to_have_value("here, or queer?")
        offered = page.locator("#files option").evaluate_all("options => options.map(each => each.value)")
        assert offered == ["harbour.txt", "orchard.txt", "studio.txt"]
        page.fill("[name=within]", "castle.txt")
        go(page, "Enter")
        expect(page.locator(".turn .notice")).to_contain_text("no file or id 'castle.txt'")
        expect(page.locator(".scope")).to_have_text("Only within castle.txt")
        expect(page.locator("[name=within]")).to_have_value("")
        page.click("text=ask it again")
        expect(page.locator("[name=question]")).to_have_value("here, or queer?")
        page.fill("[name=within]", "studio.txt")
        may_answer.clear()
        go(page, "Enter")
        expect(page.locator(".working")).to_have_text("Searching…")
        page.may_lose_server = True
    try:
        expect(page.locator("#lost")).to_contain_text("The viewer is not answering")
        expect(page.locator(".working")).to_have_text("No answer has come.")
    finally:
        may_answer.set()


@pytest.fixture
def reviewing(page, made, viewing, tmp_path):
    """The page is on the first of three questions, and `page.kept()` reads the review."""
    asked = Path(shutil.copy(made / "asked.jsonl", tmp_path))
    with viewing(indexes=[made / "index"], questions=[asked]) as http:
        page.own.append(f"{http.base_url}/")
        page.goto(f"{http.base_url}/questions/asked-jsonl/1")
        page.kept = lambda: read_questions(tmp_path / "asked-reviewed/questions.jsonl")
        yield http


def test_a_double_click_or_a_bounced_key_decides_one_question(page, reviewing):
    # However slow this machine is, the second press comes while the next question is new.
    page.add_init_script(f"""addEventListener("DOMContentLoaded", () => {{
        if (location.port != {reviewing.base_url.port}) return;
        document.getAnimations().forEach(each => each.pause());
    }})""")
    page.click("[value=dropped]")
    expect(page.locator(".decided")).to_contain_text("dropped Which law governs the lease of Quillon")
    box = page.locator("[value=dropped]").bounding_box()
    page.mouse.click(box["x"] + 9, box["y"] + 9)
    page.evaluate("document.getAnimations().forEach(each => each.finish())")
    page.mouse.move(box["x"] + 9, box["y"] + 9)
    page.mouse.down(click_count=2)
    page.mouse.up(click_count=2)
    go(page, "a")
    page.keyboard.press("a")
    go(page, "u")
    expect(page.locator("tbody .outcome")).to_have_text(["dropped", "accepted", "open"])


def test_drop_keeps_what_was_typed_and_going_back_shows_the_verdict(page, reviewing):
    page.click(".mend summary")
    page.keyboard.press("Control+a")
    page.keyboard.type("Whose law?")
    page.fill("[name=evidence]", "half a quo")
    page.click("[value=dropped]")
    expect(page.locator("h1")).to_have_text("q2 open")
    page.go_back()
    expect(page.locator("h1")).to_have_text("q1 dropped")
    expect(page.locator("[name=evidence]")).to_have_value("half a quo")
    page.fill("[name=evidence]", "laws of Norway")
    page.select_option("[name=kind]", "absent")
    go(page, "Control+Enter")
    expect(page.get_by_role("alert")).to_contain_text("the kind 'absent' has no answer")
    page.select_option("[name=kind]", "text")
    page.click("[value=accepted]")
    expect(page.locator("h1")).to_have_text("q2 open")
    page.go_back()
    expect(page.locator("h1")).to_have_text("q1 mended")
    assert (page.kept()[0].question, page.kept()[0].answer) == ("Whose law?", "Norway")


def test_what_was_typed_outlives_a_viewer_that_has_stopped(tab, made, viewing, tmp_path):
    asked = Path(shutil.copy(made / "asked.jsonl", tmp_path))
    with viewing(indexes=[made / "index"], questions=[asked]) as http:
        tab.goto(f"{http.base_url}/questions/asked-jsonl/1")
        tab.click(".mend summary")
        tab.fill("[name=question]", "Whose law?")
    tab.keyboard.press("Control+Enter")
    expect(tab.locator("#lost")).to_contain_text("Nothing was sent")
    with viewing(indexes=[made / "index"], questions=[asked], port=http.base_url.port):
        go(tab, "Control+Enter")
        tab.goto("about:blank")
    assert read_questions(tmp_path / "asked-reviewed/questions.jsonl")[0].question == "Whose law?"


def test_the_filters_show_what_the_list_uses_after_keys_escape_and_back(page, site):
    count, outcome = page.locator(".count"), page.locator("[name=outcome]")
    page.goto(site + "/runs/training/episodes")
    page.keyboard.press("/")
    page.keyboard.type("lot2")
    page.keyboard.press("Escape")
    expect(count).to_contain_text("6 of 25")
    expect(page.locator("[name=text]")).to_have_value("lot2")
    expect(outcome.locator("option")).to_have_text(["any", "error (0)", "failure (5)", "success (1)"])
    outcome.focus()
    page.keyboard.press("End")
    expect(count).to_contain_text("1 of 25")
    expect(outcome).to_have_value("success")
    expect(page.locator("[name=stop] option")).to_have_text(["any", "answered (1)", "score error (0)"])
    expect(page.locator("#phases a")).to_have_text(["RL 1", "Dev checks 0"])
    page.go_back()
    expect(count).to_contain_text("6 of 25")
    expect(outcome).to_have_value("")
    page.fill("[name=text]", "lot2 mixed")
    go(page, "Enter")
    page.go_back()
    expect(count).to_contain_text("6 of 25")
    expect(page.locator("[name=text]")).to_have_value("lot2")


def test_compare_shows_the_runs_that_it_pairs_after_back(page, site):
    page.goto(site + "/compare?first=weak&second=strong")
    page.select_option("[name=first]", "strong")
    expect(page.locator(".tile.first b")).to_have_text("0.0 points")
    page.go_back()
    expect(page.locator(".tile.first b")).to_have_text("+33.3 points")
    expect(page.locator("[name=first]")).to_have_value("weak")


def test_an_evaluation_that_is_still_going_says_so_and_fills_in(page, made, viewing, tmp_path):
    runs = shutil.copytree(made / "runs", tmp_path / "runs")
    going, last = Run(runs / "strong"), list(read_episodes(runs / "strong"))[-1]
    [summary] = going.metrics("eval")
    with closing(sqlite3.connect(going.folder / "episodes.sqlite")) as database:
        database.executescript("DELETE FROM metrics; DELETE FROM episodes WHERE task_id = 'q3'")
    with viewing(runs) as http:
        page.own.append(f"{http.base_url}/")
        with RUN.lock(going.folder):
            page.goto(f"{http.base_url}/runs/strong")
            expect(page.locator(".tile.first")).to_contain_text("test, so far 100.0%")
            page.goto(f"{http.base_url}/compare?first=weak&second=strong")
            expect(page.locator(".unfinished")).to_contain_text("It has played 2 of 3 episodes")
            going.add("eval", 0, [last], summary)
        expect(page.locator(".tile.first b")).to_have_text("+33.3 points")
        expect(page.locator(".unfinished")).to_have_count(0)
        page.goto("about:blank")


def test_each_search_baseline_shows_its_reference_its_evidence_and_why_it_failed(
    page, made, viewing, tmp_path
):
    def respond(body):
        shown = "".join(message["content"] for message in body["messages"][1:])
        if "tools" in body and body["messages"][-1]["role"] == "user":
            return completion(calls=[("read", '{"id": "d1"}')])
        animals, disputes = (re.search(rf"\[(d1:\S+)\][^\n]*{word}", shown) for word in ("parrot", "Norway"))
        return completion(f"Answer: Norway [{animals[1] if animals else 'd1:1'}, {disputes[1].upper()}]")

    answers = tmp_path / "answers.jsonl"
    answers.write_text(json.dumps({"id": "q1", "answer": "Peru", "quote": "governed by the laws of Norway"}))
    given = "-o", f"index={made / 'index'}", "-o", f"questions={made / 'asked.jsonl'}", "--limit", 1
    with chat_server(respond) as server:
        model = "--model", "acme/big-1", "--base-url", server.url
        ways = {"prompted": ("--as", "prompted", *model), "rag": ("--as", "rag", *model)}
        for name, way in (
            ways | {"pipeline": ("--as", "pipeline"), "answers": ("--answers", answers)}
        ).items():
            aside(invoke, "eval", "search", "--out", tmp_path / "runs" / name, *given, *way)
    too_late = (
        "Its answer is right, but it puts another id before the evidence: only the first citation counts."
    )
    whys = {
        "prompted": too_late,
        "rag": too_late,
        "answers": "“Peru”, does not match the reference, “Norway”",
    }
    with viewing(tmp_path / "runs", indexes=[made / "index"], questions=[made / "asked.jsonl"]) as http:
        page.own.append(f"{http.base_url}/")
        for name in "pipeline", "answers", "prompted", "rag":
            page.goto(f"{http.base_url}/runs/{name}/episodes")
            expect(page.locator("[data-row]")).to_have_text("Which law governs the lease of Quillon Ferries?")
            page.click("[data-row]")
            expect(page.locator("aside")).to_contain_text("Reference answer Norway")
            expect(page.locator(".passage.cited mark")).to_have_text("laws of Norway")
            expect(page.locator(".final a")).to_have_count(2 if name in ways else 1)
            expect(page.locator(".why")).to_contain_text([whys[name]] if name in whys else [])
        page.locator(".user a.evidence").click()
        expect(page.locator(".passage:target mark")).to_have_text("laws of Norway")
        go(page, "o")
        expect(page.locator("#heading")).to_contain_text("· acme/big-1 ·")
        page.goto("about:blank")


def test_a_game_trained_with_process_rewards_and_a_sum_say_why_they_failed(page, tiny, viewing, tmp_path):
    config = {
        "rl": {"process_rewards": True, "group_size": 2, "tasks_per_step": 1},
        "limits": {"max_reply_tokens": 3, "max_turns": 1},
        "warm_start": {"demonstrations": 0},
        "dev": {"tasks": 0},
        "budget": {"steps": 1},
        "precision": "fp32",
    }
    aside(train, "sokoban", model=tiny(), out=tmp_path / "game", config=config)
    aside(evaluate, "math", ScriptedPolicy([r"\boxed{-987654}"]), tmp_path / "sum", limit=1)
    with viewing(tmp_path) as http:
        page.own.append(f"{http.base_url}/")
        page.goto(f"{http.base_url}/runs/sum/episodes")
        page.click("[data-row]")
        expect(page.locator(".why")).to_have_text("Why it failed. Its final answer is not the right one.")
        page.goto(f"{http.base_url}/runs/game")
        check_each_look(page, "Oracle-aided")
        go(page, "e")
        page.locator("[data-row]").first.click()
        check_each_look(page, "It did not win the game.")
        expect(page.locator(".candidates")).to_contain_text("passed over: ")
        go(page, "2")
        expect(page.locator(".candidate .chip")).to_contain_text(["passed over", "played"])
        page.goto("about:blank")
