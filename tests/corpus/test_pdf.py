import shutil

import pypdfium2
import pytest
from fpdf import FPDF

from outrider import OutriderError
from outrider.corpus.readers.pdf import read_pdf

needs_tesseract = pytest.mark.skipif(not shutil.which("tesseract"), reason="Tesseract is not installed")
FILLER = "The keeper shall trim every wick and polish every lens before dusk on each day."


def make_pdf(*pages, password=None):
    """A page is an image, or a list of (x, y, text) with an optional size."""
    pdf = FPDF(unit="pt", format="letter")
    if password:
        pdf.set_encryption(owner_password=password, user_password=password)
    for page in pages:
        pdf.add_page()
        if not isinstance(page, list):
            pdf.image(page, 0, 0, pdf.w, pdf.h)
            continue
        for x, y, text, *size in page:
            pdf.set_font("helvetica", size=size[0] if size else 11)
            pdf.text(x, y, text)
    return bytes(pdf.output())


def lines(*texts, x=72, y=100, size=11):
    return [(x, y + 14 * at, text, size) for at, text in enumerate(texts)]


def scan(page):
    return pypdfium2.PdfDocument(make_pdf(page))[0].render(scale=2, grayscale=True).to_pil()


def texts(*pages):
    return [block.text for block in read_pdf(make_pdf(*pages)).blocks]


def test_clauses_keep_their_pages_and_lose_running_lines(index_files):
    pages = [
        [
            (72, 40, "Lamp Lease - Confidential"),
            *lines(
                f"{number}. {caption}.", FILLER.replace("keeper", caption), f"It costs {7 * number} coins."
            ),
            (280, 750, f"Page {number} of 3"),
        ]
        for number, caption in enumerate(["Rent", "Repairs", "Notices"], start=1)
    ]
    index, _ = index_files({"lease.pdf": make_pdf(*pages)})
    assert [(p.section, p.page) for p in index.passages("d1")] == [
        ("1. Rent", 1),
        ("2. Repairs", 2),
        ("3. Notices", 3),
    ]
    assert "Confidential" not in index.read("d1") and "Page" not in index.read("d1")
    [hit] = index.keyword_search("repairs", k=1)
    assert (hit.document, hit.section, hit.page) == ("lease.pdf", "2. Repairs", 2)


def test_broken_words_are_mended_even_across_pages():
    first = lines(
        "A state-law claim lies in the juris-", "diction of a state-", "law court, by non-", "English pro-"
    )
    assert " ".join(texts(first, lines("cedure alone."))) == (
        "A state-law claim lies in the jurisdiction of a state-law court, by non-English procedure alone."
    )


def test_a_footnote_does_not_interrupt_its_sentence():
    first = [*lines(FILLER, "The oil is kept in"), *lines("1 See the oil book.", y=700, size=8)]
    blocks = read_pdf(make_pdf(first, lines("the cellar."))).blocks
    assert "kept in the cellar." in " ".join(block.text for block in blocks)
    assert [(b.text, b.page) for b in blocks[-2:]] == [("Notes", 1), ("[^1] See the oil book.", 1)]


def test_large_type_is_a_heading_and_a_citation_is_no_clause(index_files):
    body = lines(f"{FILLER} Tr. at 2. The", f"lamp was lit. {FILLER}", f"Tr. at 3. {FILLER}", y=130)
    index, _ = index_files({"a.pdf": make_pdf([(72, 100, "The facts", 16), *body])})
    assert {passage.section for passage in index.passages("d1")} == {"The facts"}


def test_numbers_drawn_apart_join_their_lines_and_cells_stay_apart():
    page = [(72, 100, "1."), (72, 130, "2."), (110, 100, "Rent"), (110, 130, "Prices")]
    assert texts([*page, (72, 160, "Oil"), (300, 160, "4 coins")]) == [
        "1. Rent",
        "2. Prices",
        "Oil | 4 coins",
    ]


def test_columns_are_read_one_after_the_other():
    left, right = ([f"the {side} column has its line {n}" for n in "abcd"] for side in ("left", "right"))
    assert " ".join(texts([*lines(*left), *lines(*right, x=320)])) == " ".join(left + right)


def test_a_turned_page_is_read_and_a_watermark_is_not():
    pdf = FPDF(unit="pt")
    pdf.add_page()
    pdf.set_font("helvetica", size=11)
    with pdf.rotation(90, 300, 400):
        pdf.text(100, 300, "the lamp is lit")
        pdf.text(100, 314, "at dusk")
    with pdf.rotation(45, 300, 400):
        pdf.text(300, 400, "DRAFT")
    assert [block.text for block in read_pdf(bytes(pdf.output())).blocks] == ["the lamp is lit at dusk"]


def test_bad_files_are_skipped_by_name(index_files):
    good = make_pdf(lines(FILLER))
    files = {"a.pdf": good[:200], "b.pdf": make_pdf(lines(FILLER), password="x"), "c.pdf": make_pdf([])}
    _, report = index_files(files | {"d.pdf": make_pdf(scan(lines(FILLER))), "e.PDF": good})
    assert report.documents == 1
    for skipped, cause in zip(report.skipped, ["damaged", "encrypted", "no text", "use --ocr"], strict=True):
        assert cause in skipped.reason


@needs_tesseract
def test_scans_are_reported_until_ocr_reads_them(index_files):
    mixed = make_pdf(lines(FILLER), scan(lines("The foghorn sounds twice in thick weather.")))
    index_files({"mixed.pdf": mixed, "typed.pdf": make_pdf(lines(FILLER))})
    _, report = index_files({})
    [warning] = report.warnings
    assert warning.path == "mixed.pdf" and "(page 2)" in warning.reason and "--ocr" in warning.reason
    index, report = index_files({}, ocr=True)
    assert [(d.id, d.name) for d in index.documents()] == [("d2", "typed.pdf"), ("d3", "mixed.pdf")]
    assert "The foghorn sounds twice" in index.read("d3")
    assert index_files({})[0].fingerprint == index.fingerprint


def test_ocr_without_tesseract_says_what_to_install(index_files, monkeypatch):
    monkeypatch.setenv("PATH", "")
    with pytest.raises(OutriderError, match="tesseract-ocr"):
        index_files({"a.txt": "Oil."}, ocr=True)
