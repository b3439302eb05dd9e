import io
from zipfile import ZIP_DEFLATED, ZipFile

import docx
import pytest
from PIL import Image

from outrider.corpus.readers import markup
from outrider.corpus.readers.content import LARGE_PICTURE, STRUCK_TEXT, TRACKED_CHANGES, UnreadableError
from outrider.corpus.readers.docx import read_docx

W = 'xmlns="http://schemas.openxmlformats.org/wordprocessingml/2006/main"'
LEVELS = [("decimal", "%1."), ("decimal", "%1.%2"), ("lowerLetter", "(%3)"), ("lowerRoman", "(%4)")]
NUMBERING = (
    '<abstractNum abstractNumId="0">'
    + "".join(
        f'<lvl ilvl="{at}"><start val="1"/><numFmt val="{style}"/><lvlText val="{text}"/></lvl>'
        for at, (style, text) in enumerate(LEVELS)
    )
    + '</abstractNum><num numId="1"><abstractNumId val="0"/></num><num numId="2"><abstractNumId val="0"/>'
    '<lvlOverride ilvl="0"><startOverride val="1"/></lvlOverride></num>'
)


def make_docx(body, **parts):
    data = io.BytesIO()
    with ZipFile(data, "w", ZIP_DEFLATED) as file:
        for name, inside in {"document": f"<body>{body}</body>", **parts}.items():
            file.writestr(f"word/{name}.xml", f"<{name} {W}>{inside}</{name}>")
    return data.getvalue()


def run(text):
    return f"<r><t>{text}</t></r>"


def item(text, level, list_id=1, more=""):
    return f'<p><pPr><numPr><ilvl val="{level}"/><numId val="{list_id}"/></numPr>{more}</pPr>{run(text)}</p>'


def texts(data):
    return [block.text for block in read_docx(data).blocks]


def test_headings_lists_and_tables_are_kept_and_the_header_comes_last():
    document = docx.Document()
    document.sections[0].header.paragraphs[0].text = "Confidential"
    document.add_heading("Lamp Lease", 0)
    document.add_heading("Duties", 2)
    document.add_paragraph("Trim", "List Number")
    document.add_paragraph("Light", "List Number")
    document.add_paragraph("Rest", "List Bullet")
    cells = document.add_table(1, 2).rows[0].cells
    cells[0].text, cells[1].text = "Oil", "4 coins"
    document.save(data := io.BytesIO())
    content = read_docx(data.getvalue())
    assert (content.title, content.warnings) == ("Lamp Lease", ())
    assert [b.text for b in content.blocks] == [
        "Lamp Lease",
        "Duties",
        "1. Trim",
        "2. Light",
        "Rest",
        "Oil | 4 coins",
        "Page headers and footers",
        "Confidential",
    ]
    assert [b.text for b in content.blocks if b.heading_level] == ["Duties", "Page headers and footers"]


def test_automatic_numbers_count_and_restart_as_in_word():
    body = "".join(item("x", level) for level in [0, 1, 2, 3, 3, 2, 1, 2, 0, 1])
    body += item("x", 0, list_id=0) + item("x", 0, list_id=2) + item("x", 0, list_id=2)
    labels = [text.removesuffix("x").strip() for text in texts(make_docx(body, numbering=NUMBERING))]
    assert labels == ["1.", "1.1", "(a)", "(i)", "(ii)", "(b)", "1.2", "(a)", "2.", "2.1", "", "1.", "2."]


def test_tracked_changes_read_as_accepted_with_a_warning(index_files):
    body = (
        f"<p>{run('Rent is ')}<del><r><delText>four</delText></r></del><ins>{run('five')}</ins></p>"
        + item("", 0, more="<rPr><del/></rPr>")
        + item("Pets", 0)
        + f"<p><moveFrom>{run('Moved')}</moveFrom></p><p><moveTo>{run('Moved')}</moveTo></p>"
        + f"<tbl><tr><trPr><del/></trPr><tc><p>{run('Gone')}</p></tc></tr></tbl>"
    )
    index, report = index_files({"a.docx": make_docx(body, numbering=NUMBERING), "~$a.docx": b"lock"})
    assert index.read("d1") == "Rent is five 1. Pets Moved"
    assert ([(w.path, w.reason) for w in report.warnings], report.skipped) == (
        [("a.docx", TRACKED_CHANGES)],
        [],
    )


def test_footnotes_come_last_and_field_codes_never():
    body = f'<p>{run("Oil")}<r><footnoteReference id="7"/><instrText>PAGE</instrText></r>{run(" burns.")}</p>'
    notes = f'<footnote id="7"><p>{run("Whale oil.")}</p></footnote>'
    assert texts(make_docx(body, footnotes=notes)) == ["Oil[^1] burns.", "Notes", "[^1] Whale oil."]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"\xd0\xcf\x11\xe0 and so on", "encrypted"),
        (make_docx("<p/>")[:60], "damaged"),
        (make_docx("<p>"), "damaged"),
        (make_docx("<p/>" * 1000), "expands"),
    ],
    ids=["encrypted", "cut short", "bad XML", "too large"],
)
def test_a_bad_file_gets_its_reason(data, cause, monkeypatch):
    monkeypatch.setattr(markup, "MAX_PART_BYTES", 1000)
    with pytest.raises(UnreadableError, match=cause):
        read_docx(data)


def styled(text, properties):
    return f"<r><rPr>{properties}</rPr><t>{text}</t></r>"


@pytest.mark.parametrize("strike", ["<strike/>", '<dstrike val="1"/>', '<rStyle val="Cut"/>'])
def test_struck_text_reads_as_deleted_with_a_warning(strike):
    body = "<p>" + run("The cap is ") + styled("$1,000", strike) + styled("$5,000", '<strike val="0"/>')
    content = read_docx(make_docx(body + "</p>", styles='<style styleId="Cut"><rPr><strike/></rPr></style>'))
    assert (content.blocks[0].text, content.warnings) == ("The cap is $5,000", (STRUCK_TEXT,))


@pytest.mark.parametrize(
    ("inside", "shown"),
    [
        ('<sym font="Wingdings" char="F0FE"/>', "☒"),
        ('<sym font="Wingdings" char="F0A8"/>', "☐"),
        ('<sym font="Wingdings 2" char="0052"/>', "☒"),
        ('<rPr><rFonts ascii="Wingdings"/></rPr><t>\uf0fe</t>', "☒"),
        ('<fldChar><ffData><checkBox><default val="1"/></checkBox></ffData></fldChar>', "☒"),
        ('<fldChar><ffData><checkBox><default val="0"/><checked/></checkBox></ffData></fldChar>', "☒"),
        (
            '<fldChar><ffData><checkBox><default val="1"/><checked val="0"/></checkBox></ffData></fldChar>',
            "☐",
        ),
    ],
)
def test_a_check_box_shows_its_state(inside, shown):
    assert texts(make_docx(f"<p><r>{inside}</r>{run(' Yes')}</p>")) == [f"{shown} Yes"]


def test_a_raised_figure_does_not_join_its_number():
    raised = '<vertAlign val="superscript"/>'
    body = f"<p>{run('10')}{styled('2', raised)}{run(' on the 1')}{styled('st', raised)}</p>"
    assert texts(make_docx(body)) == ["10² on the 1st"]


@pytest.mark.parametrize(("inches", "warnings"), [(1, ()), (6, (LARGE_PICTURE,))])
def test_a_large_picture_gets_a_warning_and_a_logo_none(inches, warnings):
    Image.new("L", (8, 8)).save(picture := io.BytesIO(), "PNG")
    document = docx.Document()
    document.add_paragraph("Signed copy below.")
    document.add_picture(picture, width=914_400 * inches)
    document.save(data := io.BytesIO())
    assert read_docx(data.getvalue()).warnings == warnings
    old_style = (
        f'<r><pict><shape style="width:{inches}in;height:{72 * inches}pt"><imagedata/></shape></pict></r>'
    )
    assert read_docx(make_docx(f"<p>{run('Signed.')}{old_style}</p>")).warnings == warnings
