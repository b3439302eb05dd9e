"""The page for colleagues in Chromium, by keyboard, on a bare index."""

import pytest
from support.browser import ask_on, needs_chromium, open_tab
from support.leases import write_leases
from support.serving import serving

from outrider.corpus import build_index
from outrider.corpus.questions import read_questions

expect = pytest.importorskip("playwright.sync_api").expect
pytestmark = needs_chromium
TOKEN = "a-token-for-colleagues"
MARKUP = "<img src=x onerror=alert(1)><b>bold</b>"
LAW = "Which country's laws govern the lease of Quillon Ferries?"


@pytest.fixture(scope="module")
def service(tmp_path_factory):
    folder = tmp_path_factory.mktemp("page")
    first = write_leases(folder / "documents") / "harbour.txt"
    first.write_text(f"{first.read_text().rstrip()} {MARKUP}")
    build_index([folder / "documents"], index := folder / "leases", semantic=False)
    with serving(folder / "state", str(index), model=None, settings={"ask_token": TOKEN}) as service:
        service.feedback = folder / "state/feedback/leases"
        yield service


@pytest.fixture(scope="module")
def tab(service):
    with open_tab() as tab:
        yield tab


@pytest.fixture
def page(tab, service):
    """Fails on an error in a script, and on any request but to the service."""
    faults = []
    listeners = {
        "pageerror": lambda error: faults.append(str(error)),
        "request": lambda request: (
            request.url.removeprefix("blob:").startswith(f"{service.url}/") or faults.append(request.url)
        ),
    }
    for event, listener in listeners.items():
        tab.on(event, listener)
    tab.goto(f"{service.url}/#token={TOKEN}")
    expect(tab.get_by_role("textbox", name="Question")).to_be_focused()
    yield tab
    tab.evaluate("localStorage.clear(), sessionStorage.clear()")
    tab.goto("about:blank")
    for event, listener in listeners.items():
        tab.remove_listener(event, listener)
    assert faults == []


def test_it_takes_the_token_out_of_the_address_and_asks_for_one_that_it_lacks(page, service):
    assert page.url == f"{service.url}/"
    page.evaluate("localStorage.clear()")
    page.reload()
    for typed in "wröng", TOKEN:
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.insert_text(typed)
        page.keyboard.press("Enter")
        if typed != TOKEN:
            expect(page.get_by_role("alert")).to_have_text("That token is not the right one.")
    expect(page.get_by_role("textbox", name="Question")).to_be_focused()


def test_an_answer_shows_its_quote_as_text_fits_a_phone_and_outlasts_a_reload(page):
    ask_on(page, LAW)
    ask_on(page, MARKUP)
    page.reload()
    expect(page.locator(".question")).to_have_text([LAW, MARKUP])
    first = page.locator(".exchange").first
    expect(first.locator(".answer, mark")).to_have_text(["Norway"] * 2)
    expect(first.locator("figure")).to_contain_text(f"heard in its courts. {MARKUP}harbour.txt")
    page.set_viewport_size({"width": 340, "height": 640})
    assert page.evaluate("[document.documentElement.scrollWidth - innerWidth, document.images.length]") == [
        0,
        0,
    ]
    page.set_viewport_size({"width": 1280, "height": 800})
    page.get_by_role("button", name="New conversation").press("Enter")
    page.reload()
    expect(page.locator("#welcome")).to_be_visible()


def test_a_refused_question_says_why_and_can_be_asked_again_within_another_file(page):
    within = page.get_by_label("Only within")
    within.fill("attic")
    page.get_by_role("textbox", name="Question").focus()
    expect(ask_on(page, "Which country's laws govern it?").get_by_role("alert")).to_contain_text(
        "no file or id"
    )
    within.fill("STU")
    expect(page.locator("#files option")).to_have_count(1)
    within.fill(page.locator("#files option").get_attribute("value"))
    page.get_by_role("button", name="Ask again").press("Enter")
    expect(page.locator(".answer")).to_have_text(["Iceland"])


def test_an_answer_is_marked_and_corrected_by_keyboard(page, service):
    def rows():
        return [(each.answer, each.documents) for each in read_questions(service.feedback)]

    exchange = ask_on(page, LAW)
    for key in "Shift+Tab", "Shift+Tab", "Enter":
        page.keyboard.press(key)
    expect(exchange.get_by_role("button", name="Yes", pressed=True)).to_be_focused()
    assert rows() == [("Norway", ("harbour.txt",))]
    for key in "Tab", "Enter":
        page.keyboard.press(key)
    expect(exchange.get_by_label("The right answer")).to_be_focused()
    page.keyboard.insert_text("the laws of Norway")
    exchange.get_by_label("Its words").fill("not in it")
    exchange.get_by_label("The right answer").press("Enter")
    expect(exchange.get_by_role("alert")).to_contain_text("quote the document exactly")
    exchange.get_by_label("Its words").fill("")
    exchange.get_by_label("The right answer").press("Enter")
    expect(exchange.get_by_role("status")).to_contain_text("Your correction is saved")
    assert rows() == [("the laws of Norway", ("harbour.txt",))]
    page.keyboard.press("/")
    expect(page.get_by_role("textbox", name="Question")).to_be_focused()


def test_a_list_and_a_question_to_every_document_give_tables(page):
    listed = ask_on(page, "Which leases are governed by the laws of Iceland?")
    expect(listed.get_by_role("rowheader")).to_have_text(["studio.txt"])
    listed.locator("td summary").press("Enter")
    expect(listed.locator("mark")).to_be_visible()
    page.get_by_label("Ask of every document").check()
    page.keyboard.press("/")
    table = ask_on(page, "Which country's laws govern it?")
    expect(table.locator("td summary")).to_have_text(["Norway", "Portugal", "Iceland"])
    with page.expect_download() as download:
        table.get_by_role("button", name="Download CSV").press("Enter")
    assert download.value.path().read_bytes().startswith(b"\xef\xbb\xbfdocument,answer,")
