"""HTML and XML."""

import pytest

from outrider.corpus.readers.content import TRACKED_CHANGES, UnreadableError
from outrider.corpus.readers.html import read_html
from outrider.corpus.readers.xml import read_xml


def outline(content):
    return [f"# {block.text}" if block.heading_level else block.text for block in content.blocks]


def test_html_reads_as_it_shows():
    content = read_html(
        b"<title>Lamps</title><style>p {}</style><nav>Home</nav>"
        b"<h1>The <i>Lamp</i> Book</h1><script>x</script>"
        b"<p>Use <del>bad</del><ins>good</ins>\n\n oil<!-- no --> &amp; w<b>ick</b>s.<br>Daily.<p hidden>No"
        b"<ol start=3 type=a><li><p>Trim<li>Light</ol><table><tr><td>Oil<td>4</table>"
        b"<h2>7.</h2><p>Rest.</p><pre>One\n\nTwo</pre>"
    )
    assert (content.title, content.warnings) == ("Lamps", (TRACKED_CHANGES,))
    assert outline(content) == [
        *("# The Lamp Book", "Use good oil & wicks.\nDaily.", "c. Trim", "d. Light", "Oil | 4"),
        *("7. Rest.", "One\n\nTwo"),
    ]


@pytest.mark.parametrize(
    ("head", "encoding"), [("", "utf-8"), ("", "utf-16"), ('<meta charset="windows-1252">', "cp1252")]
)
def test_html_is_read_in_its_encoding(head, encoding):
    assert outline(read_html(f"{head}<p>The “café”".encode(encoding))) == ["The “café”"]


def test_a_heading_inside_a_clause_does_not_end_it():
    html = b"<p>7.1 Oil.<h3>Wicks</h3><p>7.2 Cotton.<h2>7.3 Lens</h2><h3>Costs</h3><p>8. None."
    assert outline(read_html(html)) == ["7.1 Oil.", "Wicks", "7.2 Cotton.", "7.3 Lens", "# Costs", "8. None."]


def test_akoma_ntoso_keeps_numbers_headings_and_notes():
    content = read_xml(
        b'<akomaNtoso xmlns="http://docs.oasis-open.org/legaldocml/ns/akn/3.0"><judgment><meta><FRBRWork>'
        b'<FRBRname value="Ada v Bo"/></FRBRWork><hash>abc</hash></meta><judgmentBody><toc><p>Facts</p></toc>'
        b"<level><num>A.</num><heading>Facts</heading><paragraph><num>1.</num><content><p>The <b>l</b>amp"
        b'<authorialNote marker="4"><p>A brass one.</p></authorialNote> fell.</p></content>'
        b"</paragraph></level></judgmentBody></judgment></akomaNtoso>"
    )
    assert content.title == "Ada v Bo"
    assert outline(content) == ["# A. Facts", "1. The lamp[^4] fell.", "# Notes", "[^4] A brass one."]


def test_other_xml_is_read_by_where_its_text_lies():
    xml = (
        b'<!DOCTYPE a [<!ENTITY o "oil">]><a><title>Lamps</title><b>Use <c>good</c> &o;.</b><b>Rest.</b></a>'
    )
    assert outline(read_xml(xml)) == ["# Lamps", "Use good oil.", "Rest."]


def test_entities_neither_grow_without_bound_nor_read_files(tmp_path):
    (tmp_path / "other.txt").write_text("other")
    growing = '<!ENTITY e0 "oil">' + "".join(f'<!ENTITY e{n + 1} "{f"&e{n};" * 10}">' for n in range(9))
    for entities in (growing, f'<!ENTITY e9 SYSTEM "{(tmp_path / "other.txt").as_uri()}">'):
        with pytest.raises(UnreadableError, match="XML"):
            read_xml(f"<!DOCTYPE a [{entities}]><a>Text &e9;</a>".encode())


def test_unclosed_tags_are_read_or_refused_but_never_cut_short(index_files):
    index, report = index_files({"a.html": "<font><p>Oil. " * 400, "b.html": "<div>Oil. " * 5000})
    assert index.read("d1").count("Oil") == 400
    assert [(s.path, "nested" in s.reason) for s in report.skipped] == [("b.html", True)]


def test_a_slow_file_costs_only_itself(index_files, monkeypatch):
    monkeypatch.setattr("outrider.corpus.readers.isolation.MAX_SECONDS", 1)
    index, report = index_files({"a.html": "<p>Oil.", "b.html": "<p>Oil." * 2_800_000, "c.html": "<p>Wick."})
    assert [document.name for document in index.documents()] == ["a.html", "c.html"]
    assert [(s.path, s.reason) for s in report.skipped] == [("b.html", "reading it took more than 1 seconds")]


def test_a_manual_loses_its_navigation_and_each_setting_is_a_section(index_files):
    words = "It is read when the server starts, and can be changed later for one session alone."
    page = f"""<div class="navheader"><a href="a">Prev</a> <a href="b">Next</a></div><h1>Settings</h1>
        <div class="toc"><a href="#m">Contents</a></div><div class="tip"><h3>Tip</h3><p>{words}</p></div>
        <dl><dt id="a">sort_room</dt><dd>{words}</dd><dt id="b">log_room</dt><dd>{words}</dd></dl>
        <h1>Terms</h1><dl><dt id="c">page</dt><dd>{words}</dd></dl><p>Other words follow.</p>
        <div class="toc"><a href="#m">Here</a><p>This one is a wrapper of the text. {words}</p></div>"""
    index, _ = index_files({"manual.html": page})
    sections = [passage.section for passage in index.passages("d1")]
    assert sections[-3:] == ["Settings > sort_room", "Settings > log_room", "Terms"]
    assert not any(word in index.read("d1") for word in ("Prev", "Contents"))
    assert "wrapper" in index.read("d1")
