import shutil

import pypdfium2
import pytest
from fpdf import FPDF

from outrider import OutriderError
from outrider.corpus.readers.content import HIDDEN_TEXT, SCANNED, STRUCK_TEXT, UnreadableError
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
    body, _, margins = index.read("d1").partition("Page headers and footers ")
    assert "Confidential" not in body and "Page" not in body and margins == "Lamp Lease - Confidential"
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


def stamped(image, *pages):
    """Put the same image behind each page's text."""
    pdf = FPDF(unit="pt", format="letter")
    for page in pages:
        pdf.add_page()
        pdf.image(image, 0, 0, pdf.w, pdf.h)
        for x, y, text, size in page:
            pdf.set_font("helvetica", size=size)
            pdf.text(x, y, text)
    return bytes(pdf.output())


@needs_tesseract
@pytest.mark.parametrize(("y", "pages"), [(720, 1), (400, 2)], ids=["in the margin", "repeated"])
def test_a_long_stamp_does_not_hide_a_scan(y, pages, index_files):
    stamps = [lines(*[f"Envelope {n}. {FILLER}"] * 3, y=y, size=7) for n in range(pages)]
    data = stamped(scan(lines("The foghorn sounds twice in thick weather.")), *stamps)
    _, report = index_files({"a.txt": "Oil.", "b.pdf": data})
    assert [(skipped.path, skipped.reason) for skipped in report.skipped] == [("b.pdf", SCANNED)]
    assert "The foghorn sounds twice" in index_files({}, ocr=True)[0].read("d2")


def test_text_over_a_picture_is_no_scan():
    content = read_pdf(stamped(scan([]), lines(FILLER, FILLER, FILLER, y=300)))
    assert (content.warnings, " ".join(b.text for b in content.blocks)) == ((), " ".join([FILLER] * 3))


def test_text_typed_in_a_viewer_fills_its_blank():
    pdf = FPDF(unit="pt", format="letter")
    pdf.add_page()
    pdf.set_font("helvetica", size=9)
    pdf.text(72, 100, "The fee is")
    pdf.text(185, 100, "a month.")
    pdf.free_text_annotation("USD 7,500", x=120, y=90, w=60, h=14)
    pdf.text_annotation(300, 300, "A comment")
    assert [b.text for b in read_pdf(bytes(pdf.output())).blocks] == ["The fee is USD 7,500 a month."]


@pytest.mark.parametrize("top", [39, 84])
@pytest.mark.parametrize("title", ["STATEMENT OF WORK", "ORDER FORM {}"])
def test_forms_keep_the_lines_that_they_share(title, top):
    forms = [
        [title.format(n), "Payment: net 45 days", "Law: Ohio", f"We clean {site}.", "Seats:", "250"]
        for n, site in enumerate(["Leeds", "York"], start=1)
    ]
    pages = [[(72, top + 28 * at, text) for at, text in enumerate(form)] for form in forms]
    assert " ".join(texts(*pages)) == " ".join(forms[0] + forms[1])


def test_a_bare_number_goes_only_if_it_counts_the_pages():
    assert " ".join(texts(lines("Seats:", "250", y=39))) == "Seats: 250"
    assert " ".join(texts([*lines("Seats:", "1"), (300, 760, "1")])) == "Seats: 1"
    pages = [[*lines(text), (300, y, number)] for text, y, number in [("Oil.", 400, "7"), ("Gas.", 600, "8")]]
    assert texts(*pages) == ["Oil.", "Gas."]


def test_a_header_in_small_print_may_sit_low():
    bodies = [FILLER.replace("keeper", who) for who in ("mate", "cook")]
    assert texts(*([(72, 147, "Per Curiam", 9), *lines(body, y=165)] for body in bodies)) == [
        *bodies,
        "Page headers and footers",
        "Per Curiam",
    ]


@pytest.mark.parametrize(
    "xs", [(72, 200, 350), (72, 310, 460), (30, 170, 315)], ids=["left", "right", "centred"]
)
def test_a_row_keeps_its_empty_cells(xs):
    head = [(72, 100, "Item"), (200, 100, "Setup fee"), (350, 100, "Monthly fee")]
    rows = [(xs[0], 120, "Gold"), (xs[2], 120, "$900"), (xs[0], 140, "Tin"), (xs[1], 140, "$100")]
    assert texts(head + rows) == ["Item | Setup fee | Monthly fee", "Gold |  | $900", "Tin | $100 |"]


def test_a_cell_of_two_lines_does_not_end_its_table():
    head = [(72, 100, "Level"), (200, 100, "Quota"), (350, 100, "Discount")]
    assert texts([*head, (200, 120, "over"), (72, 130, "III"), (350, 130, "25%")])[-1] == "III | over | 25%"


FEES = [
    ["Service", "What it covers", "Fee", "Notice"],
    ["Basic support", "Answers by e-mail within two working days, on weekdays only", "$400", "30 days"],
    [
        "Premium support with a Named Engineer",
        "Telephone answers",
        "$1,900",
        "Ninety days to the Head Office",
    ],
    ["Audit", "One visit a year, with a written report to the Board of Directors in March", "", "None"],
    ["Backup", "Nightly", "$90", "7 days"],
]
RISKS = [
    ["Risk that was identified", "Control that is in place"],
    [
        "The supplier fails to deliver the parts, and the line has to stop",
        "Two suppliers are kept at all times",
    ],
    ["A fire breaks out in the paint shop", "Sprinklers are tested monthly. The night guard walks the floor"],
]


@pytest.mark.parametrize("table", [FEES, RISKS], ids=["fees", "risks"])
@pytest.mark.parametrize("v_align", ["TOP", "MIDDLE", "BOTTOM"])
@pytest.mark.parametrize(("text_align", "borders"), [("LEFT", "NONE"), ("JUSTIFY", "HORIZONTAL_LINES")])
def test_a_table_with_no_grid_keeps_each_wrapped_cell_in_its_row(table, v_align, text_align, borders):
    pdf = FPDF(unit="pt")
    pdf.add_page()
    pdf.set_font("helvetica", size=10)
    pdf.cell(0, 30, FILLER, new_x="LMARGIN", new_y="NEXT")
    with pdf.table(
        table, borders_layout=borders, v_align=v_align, text_align=text_align, line_height=12, width=420
    ):
        pass
    pdf.cell(0, 30, FILLER)
    blocks = read_pdf(bytes(pdf.output())).blocks
    assert [block.text for block in blocks] == [FILLER, *map(" | ".join, table), FILLER]
    assert blocks[-2].columns == " | ".join(table[0])


@pytest.mark.parametrize("padding", [0, 6])
def test_a_table_may_be_drawn_a_line_at_a_time(padding):
    rows = [
        [("Plan", "Cover", "Fee")],
        [("Gold", "Fire, flood and theft of mach-", "$900"), ("", "inery on the site", "")],
        [("Tin for small", "Fire only, at the", "$100"), ("firms", "head office", "")],
        [("Lead", "None", "$5")],
    ]
    placed = [(padding * at, line) for at, row in enumerate(rows) for line in row]
    page = [
        (x, 100 + 14 * at + gap, text)
        for at, (gap, line) in enumerate(placed)
        for x, text in zip((72, 200, 400), line, strict=True)
        if text
    ]
    assert texts(page)[1:] == [
        "Gold | Fire, flood and theft of machinery on the site | $900",
        "Tin for small firms | Fire only, at the head office | $100",
        "Lead | None | $5",
    ]


def test_clauses_with_hanging_numbers_are_no_table():
    first, second = lines("The keeper shall trim", "every wick.", x=110), lines("Oil is free.", x=110, y=134)
    page = [(72, 100, "1.1"), *first, (72, 134, "1.2"), *second]
    assert texts(page) == ["1.1 The keeper shall trim every wick.", "1.2 Oil is free."]


HEBREW = "/Encoding << /Differences [97 /afii57664 /afii57665 /afii57666 /afii57667] >>"
FONTS = {
    "H": "/Subtype /Type1 /BaseFont /Helvetica",
    "C": "/Subtype /Type1 /BaseFont /Courier",
    "S": "/Subtype /Type1 /BaseFont /Symbol",
    "R": f"/Subtype /Type1 /BaseFont /Helvetica {HEBREW}",
    "N": "/Subtype /Type0 /BaseFont /Cut /Encoding /Identity-H /DescendantFonts [<< /Subtype /CIDFontType2"
    " /BaseFont /Cut /CIDSystemInfo << /Registry (Adobe) /Ordering (Identity) /Supplement 0 >> >>]",
}


def page(drawing, annotation=""):
    fonts = " ".join(f"/{name} << /Type /Font {font} >>" for name, font in FONTS.items())
    objects = [
        "<< /Type /Catalog /Pages 2 0 R >>",
        "<< /Type /Pages /Kids [3 0 R] /Count 1 >>",
        f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] /Contents 4 0 R /Annots [{annotation}]"
        f" /Resources << /Font << {fonts} >> >> >>",
        f"<< /Length {len(drawing)} >>\nstream\n{drawing}\nendstream",
    ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, start=1))
    return read_pdf(f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF".encode())


def at(x, y, text, font="H", size=10):
    return f"BT /{font} {size} Tf {x} {y} Td ({text}) Tj ET "


def rule(*ends):
    return "{} {} m {} {} l S ".format(*ends)


def row(y, *texts, xs=(75, 137, 166)):
    return "".join(at(x, y, text) for x, text in zip(xs, texts, strict=True) if text)


STOCK = row(680, "Brass hinges", "Units", "Price") + row(664, "Steel latches", "4000", "3.50")
GRID = "".join(rule(x, 692, x, 620) for x in (72, 134, 163, 200)) + "".join(
    rule(72, y, 200, y) for y in (692, 676, 620)
)
LEFT, RIGHT = (
    ("Hoses may be used only before seven in", "the morning."),
    ("Fires are banned from May until the", "end of June."),
)
CASES = {
    "raised": (
        "BT /H 10 Tf 72 700 Td (Of 10) Tj /H 6 Tf 4 Ts (6) Tj /H 10 Tf 0 Ts ( of H) Tj /H 6 Tf -1 Ts (2) Tj"
        " /H 10 Tf 0 Ts (O at $250) Tj /H 6 Tf 4 Ts (1) Tj ET",
        "Of 10⁶ of H₂O at $250¹",
    ),
    "symbol": (
        "BT /H 10 Tf 72 700 Td (At ) Tj /S 10 Tf (-) Tj /H 10 Tf (20) Tj"
        " /S 10 Tf (\\261) Tj /H 10 Tf (2) Tj ET",
        "At −20±2",
    ),
    "fraction": (
        at(72, 700, "Add 3")
        + at(100, 704.5, "1", size=7)
        + at(100, 696, "2", size=7)
        + rule(99.5, 702.5, 104.5, 702.5)
        + at(108, 700, "cups"),
        "Add 3 1/2 cups",
    ),
    "accents": ("BT /H 11 Tf 72 700 Td [(Gr) -83.5 (\\310) 416.5 (unwick)] TJ ET", "Grünwick"),
    "spaced": (
        "BT /H 16 Tf 72 700 Td [" + " -300 ".join(f"({c})" for c in "BILL OF SALE") + "] TJ ET",
        "BILL OF SALE",
    ),
    "right to left": (at(400, 700, "dc 450 ba", "R"), "אב 450 גד"),
    "ruled": (
        STOCK + rule(134, 692, 134, 660) + rule(163, 692, 163, 660),
        "Brass hinges | Units | Price/Steel latches | 4000 | 3.50",
    ),
    "aligned": (
        "".join(at(72, 700 - 14 * n, f"Lot {n}") + at(105, 700 - 14 * n, f"{n}00") for n in (1, 2, 3)),
        "Lot 1 | 100/Lot 2 | 200/Lot 3 | 300",
    ),
    "merged and wrapped": (
        row(680, "Field", "Crop", "Sacks")
        + row(664, "North", "Red", "12")
        + row(652, "acre", "oats", "")
        + row(630, "", "Flax", "7")
        + GRID
        + rule(134, 644, 200, 644),
        "Field | Crop | Sacks/North acre | Red oats | 12/North acre | Flax | 7",
    ),
    "short columns": (
        "".join(
            at(72, y, left) + at(320, y, right)
            for y, left, right in zip((700, 688), LEFT, RIGHT, strict=True)
        ),
        f"{' '.join(LEFT)}/{' '.join(RIGHT)}",
    ),
    "ticks": (
        "72 699 10 10 re S 73.5 704 m 76 701 l 81 708 l S 72 669 10 10 re S "
        + at(90, 700, "Flood")
        + at(90, 670, "Theft"),
        "☒ Flood ☐ Theft",
    ),
    "code": (
        at(72, 700, "# slow = on", "C") + at(84, 688, "fast = a | b", "C"),
        "# slow = on\n  fast = a | b",
    ),
    "underlined": (at(72, 700, "shall not sublet") + rule(95, 698.5, 109, 698.5), "shall not sublet"),
    "typed across a line": (at(150, 700, "Ada Lovelace") + rule(72, 703, 400, 703), "Ada Lovelace"),
    "white on black": ("60 680 300 60 re f 1 g " + at(72, 700, "Notice"), "Notice"),
}


@pytest.mark.parametrize("name", CASES)
def test_a_page_reads_as_it_shows(name):
    drawing, text = CASES[name]
    content = page(drawing)
    assert ("/".join(block.text for block in content.blocks), content.warnings) == (text, ())


SENTENCE = at(72, 700, "shall not sublet")
STRIKE = "<< /Subtype /StrikeOut /Rect [94 697 110 709] /QuadPoints [94 709 110 709 94 697 110 697] >>"


@pytest.mark.parametrize(
    ("drawing", "annotation", "warning"),
    [
        (SENTENCE, STRIKE, STRUCK_TEXT),
        (SENTENCE + rule(95, 703, 110, 703), "", STRUCK_TEXT),
        (SENTENCE + "94 697 16 12 re f", "", HIDDEN_TEXT),
        (at(72, 700, "shall sublet") + "1 g " + at(72, 600, "never"), "", HIDDEN_TEXT),
        (at(72, 700, "shall sublet") + "3 Tr " + at(72, 600, "never"), "", HIDDEN_TEXT),
    ],
    ids=["annotation", "stroke", "blacked out", "white", "invisible"],
)
def test_struck_and_hidden_words_are_left_out_and_reported(drawing, annotation, warning):
    content = page(drawing, annotation)
    assert ([block.text for block in content.blocks], content.warnings) == (["shall sublet"], (warning,))


def test_a_font_that_does_not_name_its_letters_is_reported():
    with pytest.raises(UnreadableError, match=SCANNED):
        page("BT /N 12 Tf 72 700 Td <0037004B0048000300570048005100440051005700030056004B0044004F004F> Tj ET")
