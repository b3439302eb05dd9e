"""Each format's text is what a person sees or can unfold, or else the file is reported."""

import datetime
import io
import random
import struct
from email.message import EmailMessage
from zipfile import ZipFile

import openpyxl
import pptx
import pytest
from openpyxl.cell.rich_text import CellRichText, TextBlock
from openpyxl.cell.text import InlineFont
from pptx.chart.data import CategoryChartData
from pptx.enum.chart import XL_CHART_TYPE

from outrider.corpus.indexing.splitter import LONGEST_PASSAGE, split
from outrider.corpus.readers import FORMATS, read_format
from outrider.corpus.readers.content import (
    COMMENTS,
    EMBEDDED,
    HIDDEN_TEXT,
    INCLUDES,
    STRUCK_TEXT,
    TRACKED_CHANGES,
    UNKNOWN_SIGNS,
    UnreadableError,
)
from outrider.corpus.readers.text import read_text
from outrider.corpus.readers.xlsx import UNCOMPUTED

CROPS = "Field | Crop | Tonnes\nNorth | Barley | 12\nNorth | Flax | 7\nTotal | | 19"
SETTINGS = "# slow = on\nfast = on\n  limit = 2"


def zipped(parts):
    with ZipFile(data := io.BytesIO(), "w") as archive:
        for name, text in parts.items():
            archive.writestr(name, text)
    return data.getvalue()


def word(body, **parts):
    """Each part is linked under its own name."""
    links = "".join(f'<Relationship Id="{name}" Target="{name.replace("_", ".")}"/>' for name in parts)
    files = {f"word/{name.replace('_', '.')}": text for name, text in parts.items()}
    files["word/_rels/document.xml.rels"] = f"<Relationships>{links}</Relationships>"
    return zipped({"word/document.xml": f"<document><body>{body}</body></document>", **files})


def run(text, settings=""):
    return f"<r><rPr>{settings}</rPr><t>{text}</t></r>"


def cell(text, settings=""):
    return f"<tc><tcPr>{settings}</tcPr><p>{run(text)}</p></tc>"


def open_document(body, kind="text", **styles):
    listed = "".join(f'<style name="{name}"><properties {each}/></style>' for name, each in styles.items())
    return zipped(
        {"content.xml": f"<content><styles>{listed}</styles><body><{kind}>{body}</{kind}></body></content>"}
    )


def rtf(body):
    fonts = r"{\fonttbl{\f0 Times;}{\f1\fcharset2 Symbol;}{\f2 Courier New;}{\f3\fcharset204 Arial;}}"
    return rf"{{\rtf1\ansi\ansicpg1252{fonts}{body}}}"


def read(suffix, data):
    return read_format(FORMATS[suffix], data.encode() if isinstance(data, str) else data)


def shown(suffix, data):
    return " ".join(piece.text for piece in split(read(suffix, data).blocks))


def by_format(cases):
    return pytest.mark.parametrize(("suffix", "data"), cases, ids=[case[0] for case in cases])


RAISED, LOWERED = '<vertAlign val="superscript"/>', '<vertAlign val="subscript"/>'


@by_format(
    [
        (".html", "10<sup>6</sup> of H<sub>2</sub>O on the 1<sup>st</sup>, 2<sup>n</sup>"),
        (
            ".htm",
            "<style>b{vertical-align:super} i{font-size:8pt;position:relative;top:2pt}</style>"
            "10<b>6</b> of H<i>2</i>O on the 1<b>st</b>, 2<b>n</b>",
        ),
        (".md", "10<sup>6</sup> of H<sub>2</sub>O on the 1st, 2<sup>n</sup>"),
        (".rst", r"10\ :sup:`6` of H\ :sub:`2`\ O on the 1st, 2\ :sup:`n`"),
        (".adoc", "10^6^ of H~2~O on the 1^st^, 2^n^"),
        (".xml", "<p>10<superscript>6</superscript> of H<sub>2</sub>O on the 1st, 2<sup>n</sup></p>"),
        (".rtf", rtf(r"10{\super 6} of H\sub 2\nosupersub O on the 1st, 2{\up6 n}")),
        (
            ".docx",
            word(
                f"<p>{run('10')}{run('6', RAISED)}{run(' of H')}{run('2', LOWERED)}"
                f"{run('O on the 1st, 2')}{run('n', RAISED)}</p>"
            ),
        ),
        (
            ".odt",
            open_document(
                '<p>10<span style-name="u">6</span> of H<span style-name="d">2</span>O on the 1st, '
                '2<span style-name="u">n</span></p>',
                u='text-position="super 58%"',
                d='text-position="-33% 58%"',
            ),
        ),
    ]
)
def test_raised_and_lowered_figures_keep_their_places(suffix, data):
    assert shown(suffix, data) == "10⁶ of H₂O on the 1st, 2^n"


@by_format(
    [
        (".html", "shall <s>not </s>sublet"),
        (".htm", "<style>.old{text-decoration:line-through red}</style>shall <b class=old>not</b> sublet"),
        (".md", "shall ~~not~~ sublet"),
        (".mdx", "shall <span style={{textDecoration: 'line-through'}}>not</span> sublet"),
        (".rst", ".. role:: strike\n\nshall :strike:`not` sublet"),
        (".adoc", "shall [.line-through]#not# sublet"),
        (".rtf", rtf(r"shall \strike not \strike0 sublet")),
        (
            ".odt",
            open_document(
                '<p>shall <span style-name="s">not</span> sublet</p>', s='text-line-through-style="solid"'
            ),
        ),
        (
            ".docx",
            word(
                f'<p><pPr><pStyle val="s"/></pPr>{run("not")}</p><p>{run("shall sublet")}</p>',
                styles_xml='<styles><style styleId="s"><rPr><strike/></rPr></style></styles>',
            ),
        ),
    ]
)
def test_struck_text_is_left_out_and_reported(suffix, data):
    assert (shown(suffix, data), read(suffix, data).warnings) == ("shall sublet", (STRUCK_TEXT,))


@by_format(
    [
        (".md", "Rent is <del>$900</del><ins>$1,200</ins>"),
        (".rtf", rtf(r"Rent is {\deleted $900}{\revised $1,200}")),
        (
            ".odt",
            open_document(
                "<tracked-changes><deletion><p>$900</p></deletion></tracked-changes>"
                "<p>Rent is <change/>$1,200</p>"
            ),
        ),
    ]
)
def test_tracked_changes_read_as_accepted(suffix, data):
    assert (shown(suffix, data), read(suffix, data).warnings) == ("Rent is $1,200", (TRACKED_CHANGES,))


@by_format(
    [
        (
            ".html",
            "<style>p.x, #y {display:none} @media print {p {display:none}} .z {visibility:hidden}</style>"
            "<p>Oil is cheap.<p class=x>No<p id=y style='color:red'>No<p class=z>No"
            "<p style='position:absolute;left:-9999px'>No<p style='font-size:0'>No<p style='color:#fff'>No",
        ),
        (".htm", "<style>p{display:none} p.on{display:block}</style><p class=on>Oil is cheap.<p>No"),
        (".mdx", "import A from './a';\n\n{/* No */}\n<Box>\n    Oil is cheap.\n</Box>\n"),
        (".rst", ".. No\n\nOil is cheap.\n\n.. toctree::\n\n   no\n"),
        (".adoc", ":what: Oil\n// No\n{what} is cheap.\n\n////\nNo\n////\nifdef::other[]\nNo\nendif::[]\n"),
        (".rtf", rtf(r"{\info{\author No}}{\*\generator No}Oil is {\v no }cheap.")),
        (".odt", open_document('<p>Oil is <span style-name="h">no </span>cheap.</p>', h='display="none"')),
        (
            ".docx",
            word(
                "<p>"
                + run("Oil is cheap.")
                + run("No", '<rStyle val="h"/>')
                + run("No", '<color val="FFFFFF"/>')
                + "</p>",
                styles_xml='<styles><style styleId="h"><rPr><vanish/></rPr></style></styles>',
            ),
        ),
    ]
)
def test_hidden_text_is_left_out(suffix, data):
    assert shown(suffix, data) == "Oil is cheap."


@by_format(
    [
        (".html", '50 <font face="Symbol">m</font>g at <span style="font-family:Symbol">-</span>20'),
        (".rtf", rtf(r"50 {\f1 m}g at {\f1\u-4051\'2d}20")),
        (
            ".docx",
            word(
                f'<p>{run("50 ")}<r><sym font="Symbol" char="F06D"/></r>{run("g at ")}'
                + run("-", '<rFonts ascii="Symbol"/>')
                + f"{run('20')}</p>"
            ),
        ),
        (
            ".odt",
            open_document(
                '<p>50 <span style-name="s">m</span>g at <span style-name="s">\uf02d</span>20</p>',
                s='font-family="Symbol"',
            ),
        ),
    ]
)
def test_a_symbol_font_gives_its_signs(suffix, data):
    assert shown(suffix, data) == "50 μg at −20"


@by_format(
    [
        (
            ".html",
            "3<math><mfrac><mn>1</mn><mn>2</mn></mfrac><mo>+</mo><msqrt><msup><mi>x</mi><mn>3</mn></msup>"
            "<mo>-</mo><mn>1</mn></msqrt></math>",
        ),
        (
            ".docx",
            word(
                f"<p>{run('3')}<oMath><f><num>{run('1')}</num><den>{run('2')}</den></f>{run('+')}<rad><deg/>"
                f"<e><sSup><e>{run('x')}</e><sup>{run('3')}</sup></sSup>{run('-1')}</e></rad></oMath></p>"
            ),
        ),
        (
            ".rtf",
            rtf(
                r"3{\mmath{\*\moMath{\mf{\mnum{\mr 1}}{\mden{\mr 2}}}{\mr +}"
                r"{\mrad{\mdeg}{\me{\msSup{\me{\mr x}}"
                r"{\msup{\mr 3}}}{\mr -1}}}}{\mmathPict{\pict 00ff}}}"
            ),
        ),
    ]
)
def test_an_equation_keeps_its_value(suffix, data):
    assert shown(suffix, data) == "3 1/2 +√(x³-1)"


@by_format(
    [
        (
            ".html",
            "<table><tr><th>Field<th>Crop<th>Tonnes<tr><td rowspan=2>North<td>Barley<td>12"
            "<tr><td>Flax<td>7<tr><td colspan=2>Total<td>19</table>",
        ),
        (".adoc", "|===\n|Field |Crop |Tonnes\n\n.2+|North\n|Barley\n|12\n|Flax |7\n2+|Total |19\n|==="),
        (
            ".docx",
            word(
                f"<tbl><tr>{cell('Field')}{cell('Crop')}{cell('Tonnes')}</tr><tr>"
                + cell("North", '<vMerge val="restart"/>')
                + f"{cell('Barley')}{cell('12')}</tr>"
                f"<tr>{cell('', '<vMerge/>')}{cell('Flax')}{cell('7')}</tr><tr>"
                + cell("Total", '<gridSpan val="2"/>')
                + f"{cell('19')}</tr></tbl>"
            ),
        ),
        (
            ".rtf",
            rtf(
                r"\trowd\cellx1\cellx2\cellx3\intbl Field\cell Crop\cell Tonnes"
                r"\cell\row North\cell Barley\cell 12\cell\row"
                r"\trowd\clvmrg\cellx1\cellx2\cellx3\cell Flax\cell 7"
                r"\cell\row\trowd\cellx2\cellx3 Total\cell 19\cell\row"
            ),
        ),
        (
            ".csv",
            "Field;Crop;Tonnes\r\nNorth;Barley;12\r\nNorth;Flax;7\r\n;;\r\nTotal;;19\r\n".encode("utf-8-sig"),
        ),
        (".tsv", "Field\tCrop\tTonnes\nNorth\tBarley\t12\nNorth\tFlax\t7\nTotal\t\t19\n".encode("utf-16")),
    ]
)
def test_each_value_stays_under_its_column(suffix, data):
    assert shown(suffix, data) == CROPS


@by_format(
    [
        (".html", "Use:<pre><span># slow = on</span><br>fast = on\n  limit = 2</pre>Done."),
        (".md", f"Use:\n```ini\n{SETTINGS}\n```\nDone."),
        (
            ".rst",
            "Use:\n\n.. code-block:: ini\n   :linenos:\n"
            "\n   # slow = on\n   fast = on\n     limit = 2\n\nDone.",
        ),
        (".adoc", f"Use:\n\n[source]\n----\n{SETTINGS}\n----\nDone."),
        (".txt", f"Use:\n\n{SETTINGS}\n\nDone.".replace("\n", "\r\n")),
        (".eml", f"\nUse:\n\n{SETTINGS}\n\nDone."),
        (".rtf", rtf(r"Use:\par{\f2 # slow = on\par fast = on\par   limit = 2\par}Done.")),
        (
            ".docx",
            word(
                f"<p>{run('Use:')}</p>"
                + "".join(
                    "<p>" + run(line, '<rFonts ascii="Consolas"/>') + "</p>" for line in SETTINGS.split("\n")
                )
                + f"<p>{run('Done.')}</p>"
            ),
        ),
    ]
)
def test_code_keeps_its_lines(suffix, data):
    assert shown(suffix, data) == f"Use:\n{SETTINGS}\nDone."


def test_long_code_is_cut_between_lines_and_opens_no_clause():
    lines = [f"{n}. Set value_{n} = {n}; # and so on" for n in range(1, 200)]
    pieces = split(read(".md", "```\n" + "\n".join(lines) + "\n```").blocks)
    assert [line for piece in pieces for line in piece.text.split("\n")] == lines
    assert all(not piece.section and len(piece.text) <= LONGEST_PASSAGE for piece in pieces)


def test_a_contract_typed_in_a_listing_is_prose():
    clauses = "\n\n".join(
        f"{n}. Rent. The tenant shall pay the rent\non each quarter day, in full, and in advance of it."
        for n in range(1, 9)
    )
    pieces = split(read(".html", f"<pre>{clauses}</pre>").blocks)
    assert (pieces[1].section, "\n" in pieces[1].text) == ("2. Rent", False)


def test_later_passages_of_a_table_name_its_columns():
    rows = "".join(f"Cottage {n},{400 + n},{900 - n}\n" for n in range(150))
    first, *later = split(read(".csv", f"Price list,,\n\nName,Rent,Deposit\n{rows}").blocks)
    assert first.text.startswith("Price list\nName | Rent | Deposit\nCottage 0 | 400 | 900\n")
    assert later and all(p.section == "Name | Rent | Deposit" and p.text.startswith("Cottage") for p in later)


@pytest.mark.parametrize(
    ("suffix", "data", "text"),
    [
        (
            ".md",
            "Notify <Landlord Name> by <Date>.<br>Use <b>List<String></b>.",
            "Notify <Landlord Name> by <Date>. Use List<String>.",
        ),
        (
            ".md",
            "Pay $250[^a].\n\n[^a]: Tax is extra.\n\n- [x] Oil\n- [ ] Gas",
            "Pay $250[^a]. [^a] Tax is extra. ☒ Oil ☐ Gas",
        ),
        (".html", 'Pay $250<sup><a href="#n">1</a></sup> now', "Pay $250[^1] now"),
        (
            ".rtf",
            rtf(r"Pay \'a3250{\super\chftn{\footnote Tax.}} {\f3\'c4\'e0}{\header PW7}"),
            "Pay £250[^1] Да Notes [^1] Tax. Page headers and footers PW7",
        ),
        (
            ".html",
            "<h3><button aria-controls=a>Dogs?</button></h3><p id=a hidden>Yes.<p hidden>Wait",
            "Dogs? Yes.",
        ),
        (
            ".html",
            "<style>.a{display:none} .open .a{display:block}</style><div><b>Cats?</b><p class=a>No.</div>",
            "Cats? No.",
        ),
        (
            ".html",
            "<div class=cookie-banner>We use cookies.<button>OK</button>"
            "</div><p>Name <input value=Ada> <select><option>Mon"
            "<option selected>Sat</select> <input type=checkbox checked> Power<input type=hidden value=7>",
            "Name Ada Sat ☒ Power",
        ),
        (".html", "<p>£120 for the crèche’s hall".encode("cp1252"), "£120 for the crèche’s hall"),
        (".html", "<meta charset=iso-8859-1><p>“£1”".encode("cp1252"), "“£1”"),
        (".txt", "The café – €62".encode("cp1252"), "The café – €62"),
        (".txt", "The café – €62".encode("utf-16"), "The café – €62"),
        (".csv", 'sep=;\nItem;Price\n"Oil; fine";3,50\n', "Item | Price\nOil; fine | 3,50"),
        (".rst", "Fees\n\n===  ===\nOil  4\nLamps 9\n", "Fees\n===  ===\nOil  4\nLamps 9"),
        (".csv", "question,answer\nOpen?,Yes\n", "question | answer\nOpen? | Yes"),
        (
            ".rst",
            "See :ref:`the lamp <a>` and :func:`~a.go`.\n\n.. versionadded:: 2.1\n   Wicks.",
            "See the lamp and go. Added in version 2.1 Wicks.",
        ),
        (
            ".adoc",
            ". *One* snake_case_name\n.. https://a.example[Two]\n. C++ and C++",
            "1. One snake_case_name a. Two 2. C++ and C++",
        ),
        (
            ".ods",
            open_document(
                '<table name="Oil"><table-row><table-cell number-columns-repeated="2"><p>15%</p></table-cell>'
                '<table-cell number-columns-repeated="16000"/></table-row>'
                '<table-row number-rows-repeated="999999">'
                "<table-cell/></table-row></table>",
                "spreadsheet",
            ),
            "Oil\n15% | 15%",
        ),
        (
            ".odp",
            open_document(
                '<page><frame><p>Soon</p></frame><frame class="title"><p>Plans</p></frame></page>'
                '<page style-name="h"><frame><p>No</p></frame></page>',
                "presentation",
                h='visibility="hidden"',
            ),
            "Plans Soon",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) and value.startswith(".") and len(value) < 6 else "",
)
def test_a_file_reads_as_it_shows(suffix, data, text):
    assert shown(suffix, data) == text


def test_word_reads_its_embedded_parts_and_margins():
    def points(*texts):
        return "".join(f'<pt idx="{at}"><v>{text}</v></pt>' for at, text in enumerate(texts))

    data = word(
        '<altChunk id="a_html"/><p><r><relIds dm="d_xml"/><chart id="c_xml"/></r></p>'
        '<sectPr><footerReference type="default" id="f_xml"/>'
        '<headerReference type="first" id="h_xml"/></sectPr>',
        a_html="<p>The levy is 14.",
        d_xml=f'<m><pt modelId="0"/><pt modelId="2"><t><p>{run("Lift")}</p></t>'
        f'</pt><pt modelId="1"><t><p>{run("Smoke")}</p></t></pt>'
        '<cxn srcId="0" destId="2" srcOrd="1"/><cxn srcId="0" destId="1" srcOrd="0"/></m>',
        c_xml=f"<c><ser><tx>{points('Hives')}</tx><cat>{points('Wren')}</cat>"
        f"<val>{points(58)}</val></ser></c>",
        f_xml=f'<ftr><p>{run("PW7741, page ")}<fldSimple instr="PAGE">{run("1")}</fldSimple></p></ftr>',
        h_xml=f"<hdr><p>{run('Not in use')}</p></hdr>",
    )
    assert (
        shown(".docx", data)
        == "The levy is 14. Smoke Lift | Hives Wren | 58 Page headers and footers PW7741,"
    )


@pytest.mark.parametrize(
    ("suffix", "data", "warning"),
    [
        (".docx", word(f"<p>{run('Oil')}<r><OLEObject/></r></p>"), EMBEDDED),
        (".docx", word(f"<p>{run('Oil')}<r><commentReference/></r></p>"), COMMENTS),
        (".docx", word(f'<p>{run("Oil")}<r><sym font="Webdings" char="F021"/></r></p>'), UNKNOWN_SIGNS),
        (".rst", f"Oil\n\n.. include:: {__file__}\n", INCLUDES),
        (".adoc", f"Oil\n\ninclude::{__file__}[]\n", INCLUDES),
        (".html", "Oil<div style='display:none'>All the rest of the page</div>", HIDDEN_TEXT),
    ],
    ids=range(6),
)
def test_what_stays_unread_is_reported(suffix, data, warning):
    assert (shown(suffix, data).rstrip("\ufffd"), read(suffix, data).warnings) == ("Oil", (warning,))


@pytest.mark.parametrize(
    ("suffix", "data", "cause"),
    [
        (".txt", "Арендатор платит".encode("cp1251"), "save it as UTF-8"),
        (".txt", "café’s ".encode() + b"\xa3", "save it as UTF-8"),
        (".csv", 'a,b\n"open,1\nx,2\n', "row 2 is never closed"),
        (".csv", "Question,Answer,Evidence\nWho?,Ada,Ada did\n", "test questions"),
        (".md", "<div>" * 1500 + "Oil" + "</div>", "nested"),
        (".adoc", ":a: oil\n" + ":a: {a}{a}{a}{a}\n" * 40 + "{a}", "characters of text"),
        *(
            (suffix, b"PK not one", "damaged")
            for suffix in (".pptx", ".xlsx", ".odt", ".epub", ".rtf", ".msg")
        ),
    ],
    ids=range(12),
)
def test_a_bad_file_gets_its_reason(suffix, data, cause):
    with pytest.raises(UnreadableError, match=cause):
        read(suffix, data)


def test_a_workbook_reads_as_its_cells_show():
    book = openpyxl.Workbook()
    sheet = book.active
    volume = CellRichText("10", TextBlock(InlineFont(vertAlign="superscript"), "3"))
    for row in (
        ["Item", "Cost", "Due"],
        ["Oil", 0.15, datetime.date(2024, 3, 4)],
        [None, 9, volume],
        ["No", "=1"],
    ):
        sheet.append(row)
    sheet["B2"].number_format, sheet["B3"].font = "0%", openpyxl.styles.Font(strike=True)
    sheet.merge_cells("A2:A3")
    sheet.row_dimensions[4].hidden = True
    book.create_sheet("Old").append(["No"])
    book["Old"].sheet_state = "hidden"
    book.save(data := io.BytesIO())
    assert shown(".xlsx", data.getvalue()) == "Sheet\nItem | Cost | Due\nOil | 15% | 2024-03-04\nOil | | 10³"
    assert set(read(".xlsx", data.getvalue()).warnings) == {HIDDEN_TEXT, STRUCK_TEXT, UNCOMPUTED}


def test_slides_have_their_pages_charts_and_notes():
    deck = pptx.Presentation()
    hidden, slide = (deck.slides.add_slide(deck.slide_layouts[1]) for _ in range(2))
    hidden.shapes.title.text, slide.shapes.title.text = "No", "Plans"
    hidden.element.set("show", "0")
    for text, settings in [("10", {}), ("6", {"baseline": "30000"}), (" no", {"strike": "sngStrike"})]:
        added = slide.placeholders[1].text_frame.paragraphs[0].add_run()
        added.text = text
        added.font._element.attrib.update(settings)
    figures = CategoryChartData(number_format="0%")
    figures.categories = ["North"]
    figures.add_series("Share", [0.25])
    slide.shapes.add_chart(XL_CHART_TYPE.PIE, 0, 5_000_000, 9, 9, figures)
    slide.notes_slide.notes_text_frame.text = "Slowly."
    deck.save(data := io.BytesIO())
    [piece] = split(read(".pptx", data.getvalue()).blocks)
    assert (piece.section, piece.page) == ("Plans", 2)
    assert piece.text == "Plans 10⁶\n| Share\nNorth | 25%\nSpeaker's notes: Slowly."


def test_mail_has_its_headers_one_body_and_its_attachments():
    message = EmailMessage()
    message["From"], message["Subject"] = "ada@mill.example", "Crème"
    message.set_content("It costs £9 £18.")
    message.add_alternative("<p>It costs <s>£9</s> £18.", "html")
    message.add_attachment(b"Item,Cost\nRye,4\n", "text", "csv", filename="list.csv")
    message.add_attachment(b"PK", "application", "zip", filename="old.zip")
    text = "Crème\nFrom: ada@mill.example\nIt costs £18. Attachment: list.csv\nItem | Cost\nRye | 4"
    assert shown(".eml", bytes(message)) == text
    assert any("old.zip stays unread" in warning for warning in read(".eml", bytes(message)).warnings)
    box = "".join(f"From ada Mon Mar  4 09:00:00 2024\nSubject: {n}\n\n>From the mill.\n\n" for n in "AB")
    assert shown(".mbox", box) == "A From the mill. B From the mill."


def test_a_book_follows_its_spine_and_its_style_sheet():
    page = (
        '<html><head><title/><link rel="stylesheet" href="../s.css"/>'
        "</head><body><p>{}<i>No</i></p></body></html>"
    )
    book = {
        "META-INF/container.xml": '<container><rootfile full-path="b/book.opf"/></container>',
        "b/book.opf": '<package><item id="a" href="t/a%201.xhtml"/><item id="b" href="t/b.xhtml"/>'
        '<itemref idref="b"/><itemref idref="a"/></package>',
        "b/s.css": "i {display: none}",
        "b/t/a 1.xhtml": page.format("Last."),
        "b/t/b.xhtml": page.format("First."),
    }
    assert shown(".epub", zipped(book)) == "First. Last."


def test_a_folder_of_pages_reads_with_its_style_sheets_and_large_pictures(index_files, tmp_path):
    (tmp_path / "outside.css").write_text("p {display: none}")
    links = '<link rel="stylesheet" href="s.css?v=1"><link rel=stylesheet href="../outside.css">'
    index, _ = index_files(
        {
            "a.html": f"{links}<p>Oil is cheap.<i>No</i>",
            "b.html": f'<p>Before.<img src="data:image/png;base64,{"A" * 21_000_000}"><p>After.',
            "c.jsonl": '{"id": 1, "text": "Café."}\r\n{"id": 2, "text": "Tea."}\r\n'.encode("utf-16"),
            "s.css": "i {display: none} /* é </style> */",
        }
    )
    assert [index.read(each.id) for each in index.documents()] == [
        "Oil is cheap.",
        "Before. After.",
        "Café.",
        "Tea.",
    ]


PIECES = {
    ".rtf": [
        *"{}",
        *[
            r"\par",
            r"\cell",
            r"\row",
            r"\trowd",
            r"\cellx5",
            r"\clvmrg",
            r"\intbl",
            r"\u-3",
            r"\'e9",
            r"\bin2",
            r"\f1",
            r"\super",
            r"\footnote",
            r"\mmath",
            r"\*",
            r"\\",
        ],
        " x",
    ],
    ".adoc": [
        *"*_`#^~+|[]{}\n\n",
        "\n|===\n",
        "\n----\n",
        "\n====\n",
        "2+|",
        ". ",
        "a::",
        "ifdef::a[]\n",
        "x",
        " ",
    ],
    ".mdx": [*'<>{}`\n\n"', "<A ", "</A>", "```", ":::", "import ", "[^a]", "~~", "x", " "],
    ".csv": [*',;\t"\n\r', "x", "1"],
}


@pytest.mark.parametrize("suffix", PIECES)
def test_any_markup_is_read_or_refused_and_loses_no_opening_word(suffix):
    chance = random.Random(1)
    for _ in range(150):
        text = "Oil\n\n" + "".join(chance.choices(PIECES[suffix], k=30))
        try:
            assert "Oil" in shown(
                suffix, rtf(text.replace("\n\n", r"\par ", 1)) if suffix == ".rtf" else text
            ), text
        except UnreadableError as error:
            assert "never closed" in str(error)


def compound_file(streams):
    """Write the container of an Outlook message: a header, two tables, a directory, and small streams."""
    end = 0xFFFFFFFE

    def sector(numbers):
        return struct.pack(f"<{len(numbers)}I", *numbers).ljust(512, b"\xff")

    def entry(name, kind, right, child, start, size):
        name = f"{name}\0".encode("utf-16-le")
        return struct.pack("<64sHBBiii36xIQ", name, len(name), kind, 1, -1, right, child, start, size)

    header = struct.pack(
        "<8s16x5H10x8I",
        b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1",
        0x3E,
        3,
        0xFFFE,
        9,
        6,
        1,
        2,
        0,
        4096,
        1,
        1,
        end,
        0,
    )
    entries = [entry("Root Entry", 5, -1, 1, 3, 512)] + [
        entry(name, 2, at + 2 if at + 1 < len(streams) else -1, -1, at, len(data))
        for at, (name, data) in enumerate(streams.items())
    ]
    tables = sector([0xFFFFFFFD, end, end, end]) + sector([end] * len(streams))
    small = b"".join(data.ljust(64, b"\0") for data in streams.values())
    return header + sector([0])[:436] + tables + b"".join(entries) + small.ljust(512, b"\0")


def test_an_outlook_message_has_its_subject_and_body():
    texts = {0x0037: "Flour", 0x1000: "It costs £18."}
    listed = b"".join(struct.pack("<HHIQ", 0x1F, id, 6, 2 * len(text) + 2) for id, text in texts.items())
    streams = {f"__substg1.0_{id:04X}001F": text.encode("utf-16-le") for id, text in texts.items()}
    data = compound_file({"__properties_version1.0": bytes(32) + listed, **streams})
    assert shown(".msg", data) == "Flour It costs £18."


def test_a_headings_underline_in_plain_text_is_no_part_of_it():
    text = "3. Fees\r\n-------\r\nPay monthly.\r\n\r\nrent  12\r\n------------------\r\ntotal 12\r\n"
    [block] = read_text(text.encode()).blocks
    assert block.text.split()[:3] == ["3.", "Fees", "Pay"] and "-" * 18 in block.text
