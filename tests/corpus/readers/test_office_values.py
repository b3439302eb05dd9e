"""Values keep their rows, units and neighbours, and ordinary sheets are not taken for test questions."""

import datetime
import io

import docx
import openpyxl
import pptx
import pytest
from docx.oxml import parse_xml
from docx.oxml.ns import nsdecls
from openpyxl.formatting.rule import FormulaRule
from openpyxl.styles import Font, PatternFill
from pptx.dml.color import RGBColor
from pptx.enum.dml import MSO_THEME_COLOR

from outrider.corpus.indexing.splitter import split
from outrider.corpus.readers.content import HIDDEN_TEXT, TEST_QUESTIONS, UnreadableError, decode
from outrider.corpus.readers.number_formats import shown_value

from .test_as_shown import open_document, read, rtf, run, shown, word


def saved(document):
    document.save(data := io.BytesIO())
    return data.getvalue()


@pytest.mark.parametrize(
    "note", ["sales team", "Works from home. Needs approval for all travel and for every purchase of tools"]
)
def test_no_passage_ends_inside_a_row(note):
    rows = [f"user{n} | {note} | {n * 37}" for n in range(200)]
    pieces = split(read(".tsv", "\n".join(["user | note | limit", *rows]).replace(" | ", "\t")).blocks)
    assert [line for piece in pieces for line in piece.text.split("\n")][1:] == rows


@pytest.mark.parametrize(
    ("value", "style", "text"),
    [
        (5, '"$"#,##0"k"', "$5k"),
        (12.5, '"$"0.00" per hour"', "$12.50 per hour"),
        (-1200, '"R$" #,##0;("R$" #,##0)', "-R$ 1,200"),
        (1200, r"[$CHF-807]\ #,##0", "CHF 1,200"),
        (0.075, '0.0%" a year"', "7.5% a year"),
        (-5, '0" CR";0" DR"', "5 DR"),
        (1, '"Yes";;"No"', "Yes"),
        (0, '"Yes";;"No"', "No"),
        (0, '_($* #,##0.00_);_($* (#,##0.00);_($* "-"??_);_(@_)', "$0.00"),
        (23456789, "000-00-0000", "023-45-6789"),
        (5551234567, "[<=9999999]###-####;(###) ###-####", "(555) 123-4567"),
        (1234567, "[<=9999999]###-####;(###) ###-####", "123-4567"),
        (1500000, '0.0,,"M"', "1500000"),
        (1.5, "# ?/?", "1.5"),
        (0.5, "?/8", "0.5"),
        (12000, "0.00E+00", "12000"),
        (12.5, "@", "12.5"),
        (datetime.timedelta(minutes=-90), "[h]:mm", "-1:30"),
        (datetime.timedelta(minutes=95), "[mm]", "95"),
        (datetime.time(0, 1, 5, 300000), "mm:ss.0", "00:01:05.300"),
    ],
)
def test_a_cell_keeps_its_units_and_its_sign(value, style, text):
    assert shown_value(value, style) == text


@pytest.mark.parametrize(
    ("suffix", "data", "text"),
    [
        (".html", '<div style="display:flex"><span>Qty 1</span><span>200 g</span></div>', "Qty 1 200 g"),
        (
            ".html",
            "<style>i{display:inline-block}</style><i>12</i><i>30</i>. <i>O</i><b>il</b>",
            "12 30. Oil",
        ),
        (".md", "A box of 2*3*4 or 2*n*m is *not* un*real*", "A box of 2*3*4 or 2*n*m is not unreal"),
        (
            ".md",
            "1. Oil\n1. Gas\n1. Tar\n\nThen\n\n4. Rye\n7. Oat",
            "1. Oil 2. Gas 3. Tar Then 4. Rye 7. Oat",
        ),
        (
            ".csv",
            "Question,Response,Evidence\nLogs?,Yes,SIEM",
            "Question | Response | Evidence\nLogs? | Yes | SIEM",
        ),
        (".csv", "Input,Expected result\n-1,Error", "Input | Expected result\n-1 | Error"),
        (
            ".html",
            "<header><nav>Home</nav><b>Logo</b></header>Oil<footer><nav>Top</nav><p>VAT 12</p></footer>",
            "Oil VAT 12",
        ),
        (
            ".xml",
            '<all><add key="wait" value="30"/><colspec a="1" b="2"/><b>Oil</b></all>',
            'add key="wait" value="30" Oil',
        ),
        (
            ".rst",
            ".. confval:: wait\n   :default: 30\n   :noindex:\n\n   See a_ or b_.",
            "wait default: 30 See a_ or b_.",
        ),
        (".rst", ".. code-block:: ini\n   :caption: prod.ini\n\n   a = 1", "prod.ini\na = 1"),
    ],
    ids=range(10),
)
def test_the_text_is_what_shows(suffix, data, text):
    assert (shown(suffix, data), read(suffix, data).warnings) == (text, ())


def test_only_a_workbooks_sheet_of_test_questions_is_left_out():
    book = openpyxl.Workbook()
    book.active.append(["Oil"])
    tests = book.create_sheet("Tests")
    tests.append(["Question", "Expected answer"])
    tests.append(["Who?", "Ada"])
    assert (shown(".xlsx", saved(book)), read(".xlsx", saved(book)).warnings) == (
        "Sheet Oil",
        (TEST_QUESTIONS,),
    )


def test_white_type_shows_only_on_a_colour():
    book = openpyxl.Workbook()
    book.active.title = "Oil"
    book.active["A1"], book.active["A2"] = "Tar", "Gas"
    book.active["A1"].font = book.active["A2"].font = Font(color="FFFFFF")
    book.active["A2"].fill = PatternFill("solid", "000080")
    files = {
        ".xlsx": saved(book),
        ".rtf": rtf(
            r"{\colortbl;\red255\green255\blue255;\red0\green0\blue99;}Oil {\cf1 Tar}{\cf1\chcbpat2 Gas}"
        ),
        ".odt": open_document(
            '<p>Oil <span style-name="a">Tar</span><span style-name="b">Gas</span></p>',
            a='color="#ffffff"',
            b='color="#ffffff" background-color="#000080"',
        ),
    }
    for suffix, data in files.items():
        assert (shown(suffix, data), read(suffix, data).warnings) == ("Oil Gas", (HIDDEN_TEXT,))


WHITE, NAVY = RGBColor(255, 255, 255), RGBColor(0, 0, 128)


def write_in(frame, text, colour=WHITE):
    frame.text = text
    frame.paragraphs[0].runs[0].font.color.rgb = colour


def fill(holder, colour=NAVY):
    holder.fill.solid()
    holder.fill.fore_color.rgb = colour


def test_text_on_a_slide_shows_only_against_what_is_behind_it():
    deck, inch = pptx.Presentation(), 914_400
    plain, dark = (deck.slides.add_slide(deck.slide_layouts[6]) for _ in range(2))

    def box(row, slide=plain):
        return slide.shapes.add_textbox(0, row * inch, inch, inch // 2)

    write_in(box(0).text_frame, "No")
    box(0).text_frame.text = "No"
    plain.shapes[-1].text_frame.paragraphs[0].runs[0].font.color.theme_color = MSO_THEME_COLOR.BACKGROUND_1
    fill(filled := box(1))
    write_in(filled.text_frame, "Oil")
    write_in(box(1).text_frame, "Gas")
    drawn, emptied = (plain.shapes.add_shape(1, 0, row * inch, inch, inch // 2) for row in (2, 3))
    drawn.text, emptied.text = "Tar", "No"
    emptied.fill.background()
    cells = plain.shapes.add_table(1, 3, 0, 4 * inch, inch, inch // 2).table.rows[0].cells
    for cell, text in zip(cells, ("Rye", "No", "Oat"), strict=True):
        write_in(cell.text_frame, text)
    fill(cells[1], WHITE)
    fill(dark.background)
    write_in(box(0, dark).text_frame, "Flax")
    write_in(box(1, dark).text_frame, "No", NAVY)
    assert shown(".pptx", saved(deck)) == "Slide 1 Oil Gas Tar\nRye | Oat\nSlide 2 Flax"
    assert read(".pptx", saved(deck)).warnings == (HIDDEN_TEXT,)


def test_white_type_in_a_table_leaves_an_empty_cell():
    white, row = '<color val="FFFFFF"/>', ["Oil", "No", "Gas"]
    shadings = '<shd val="clear" fill="auto"/>', '<shd val="clear" fill="000080"/>'
    in_word = "".join(
        f"<tc><tcPr>{shading}</tcPr><p>{run(text, white)}</p></tc>"
        for text, shading in zip(row[1:], shadings, strict=True)
    )
    in_odf = (
        '<table name="Oil"><table-column/>'
        '<table-column number-columns-repeated="2" default-cell-style-name="w"/>'
        "<table-row><table-cell><p>Oil</p></table-cell><table-cell><p>No</p></table-cell>"
        '<table-cell style-name="c"><p>Gas</p></table-cell></table-row></table>'
    )
    styles = {"w": 'color="#ffffff"', "c": 'color="#ffffff" background-color="#000080"'}
    book = openpyxl.Workbook()
    book.active.append(row)
    book.active.append(["Tar", "Rye", "Oat"])
    book.active["B1"].font = book.active["C1"].font = Font(color="FFFFFF")
    book.active["B1"].fill = PatternFill("solid", "FFFFFF")
    book.active.conditional_formatting.add("C1:C9", FormulaRule(["TRUE"], fill=PatternFill(bgColor="000080")))
    files = {
        ".docx": word(f"<tbl><tr><tc><p>{run('Oil')}</p></tc>{in_word}</tr></tbl>"),
        ".odt": open_document(in_odf, **styles),
        ".ods": open_document(in_odf, "spreadsheet", **styles),
        ".xlsx": saved(book),
        ".html": "<table><tr style='color:white'><td style='color:red'>Oil"
        "<td><b>No</b><td bgcolor=navy>Gas</table>",
        ".rtf": rtf(
            r"{\colortbl;\red255\green255\blue255;\red0\green0\blue99;}\trowd\cellx1\cellx2\clcbpat2\cellx3"
            r"\intbl Oil\cell\cf1 No\cell Gas\cell\row"
        ),
    }
    for suffix, data in files.items():
        content = read(suffix, data)
        rows = [block.text for block in content.blocks if "|" in block.text]
        assert (rows[0].replace("|  |", "|"), content.warnings) == ("Oil | Gas", (HIDDEN_TEXT,)), suffix
        assert suffix != ".xlsx" or rows == ["Oil |  | Gas", "Tar | Rye | Oat"]


def test_white_type_stays_in_the_header_that_a_word_tables_style_shades():
    document = docx.Document()
    table = document.add_table(2, 1, "Light List")
    for cell, text in zip(table.columns[0].cells, ("Oil", "No"), strict=True):
        cell.paragraphs[0].add_run(text).font.color.rgb = docx.shared.RGBColor(255, 255, 255)
    assert shown(".docx", saved(document)) == "Oil"


def test_white_type_on_an_opendocument_slide_shows_only_over_a_colour():
    def frame(y, text, style="w"):
        place = f'x="0in" y="{y}in" width="2in" height="1in"'
        return f'<frame style-name="{style}" {place}><text-box><p>{text}</p></text-box></frame>'

    slides = "<master-page><theme/></master-page>"
    slides += f"<page>{frame(0, 'No')}{frame(2, 'Oil', 'c')}{frame(2.5, 'Gas')}</page>"
    slides += f'<page style-name="c">{frame(0, "Tar")}</page>'
    styles = {"w": 'color="#ffffff" fill="none"', "c": 'color="#ffffff" fill="solid" fill-color="#000080"'}
    assert shown(".odp", open_document(slides, "presentation", **styles)) == "Slide 1 Oil Gas Slide 2 Tar"


def test_a_draft_beside_the_slide_is_left_out():
    deck = pptx.Presentation()
    slide = deck.slides.add_slide(deck.slide_layouts[5])
    slide.shapes.title.text = "Oil"
    for left, text in ((-5000, "Tar"), (-500, "Gas")):
        slide.shapes.add_textbox(left, 0, 1000, 1000).text_frame.text = text
    assert (shown(".pptx", saved(deck)), read(".pptx", saved(deck)).warnings) == ("Oil Gas", (HIDDEN_TEXT,))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("Najemca zapłaci czynsz.", "cp1250"),
        ("Najemnik plača najemnino do petega dne v mesecu.", "cp1250"),
        ("Račun se plaća u roku od osam dana.", "cp1250"),
        ("The rent is paid monthly. " * 400 + "Notices go to Jiří Čech.", "cp1250"),
        ("Nuomininkas moka nuomą kiekvieną mėnesį.", "cp1257"),
        ("Le loyer est payé à l'échéance.", "mac-roman"),
        ("Le loyer est payé à l'échéance.", "cp850"),
        ("Nájemné se platí měsíčně.", "cp1250"),
        ("A bérlő fizeti a díjat.", "cp1250"),
        ("Chiria şi garanţia se achită lunar.", "cp1250"),
        ("Kiracı kirayı her ay ödemek zorundadır ve yazılı bildirir.", "cp1254"),
    ],
)
def test_another_latin_code_page_is_reported(text, encoding):
    with pytest.raises(UnreadableError, match="save it as UTF-8"):
        decode(text.encode(encoding))


@pytest.mark.parametrize(
    "text",
    [
        "5 m³/h, 3 m³ a year¹ and ¾ cup. ¿Qué? Nº 5, 1ª. Le cœur, l'œil, l'œuvre et la fête. Così lunedì. "
        "Søren på øen. Informações, põe, préaviso, é opções. Größe für Äpfel. Það er alþingi, nýr. Õun, või.",
        "Item,Dose\r\nB12,50 µg\r\nD,25 µg",
        "§ 12 – ½ of £4",
        "Name\r\nFrançois\r\nÉlodie\r\nZoë\r\nBjörk\r\nPeña",
        "Møller-Mærsk",
        "naïve résumé",
    ],
)
def test_western_text_is_not(text):
    assert decode(text.encode("cp1252")) == text


def test_a_field_within_a_fields_instruction_is_not_shown():
    document = docx.Document()
    paragraph = document.add_paragraph("The fee is ")
    for step in "begin", "begin", "separate", "7", "end", "separate", "500", "end":
        inner = f"<w:t>{step}</w:t>" if step.isdigit() else f'<w:fldChar w:fldCharType="{step}"/>'
        paragraph._p.append(parse_xml(f"<w:r {nsdecls('w')}>{inner}</w:r>"))
    assert [block.text for block in read(".docx", saved(document)).blocks] == ["The fee is 500"]
