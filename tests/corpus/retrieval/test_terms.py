"""Keyword search finds what was typed, and not only its lookalikes."""

import pytest

from outrider.cli import search
from outrider.corpus import Index, build_index
from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import EvidenceLocator

# A query, the text that it must find first, and a shorter rival.
CASES = [
    ("§12.3(a)", "Under §12.3(a) the seller insures the goods.", "See §3.12(b)."),
    ("7.4", "By clause 7.4(b)(ii) the buyer pays the freight.", "See 4.7."),
    ("kx-200-14", "Part KX‑200‑14 is the belt of the dryer.", "KX-14-200."),
    ("ops.desk@harbour.example", "Report spills to ops.desk@harbour.example.", "harbour.desk@ops.example"),
    ("1250000", "The yard was insured for 1,250,000 crowns.", "1,000,250."),
    ("C++", "The crane's controller is written in C++.", "Vitamin C."),
    ("c#", "The billing service is written in C#.", "Plan C."),
    ("work_mem", "Each sort may use work_mem of memory.", "Work mem."),
    ("IT budget", "The IT budget pays for all the laptops.", "It is a budget."),
    ("schedule a", "Schedule A lists the ovens and the racks.", "Schedule B."),
    ("maintenance", "The tenant sees to the main\xadte\xadnance.", "The main one."),
    ("deposit", "A deposit¹ is due on signing.", "None is due."),
    ("106", "The hall seats 106 at its tables.", "10⁶."),
    ("парковка", "Арендатор оплачивает парковку.", "Парк."),
    ("إيجار", "يدفع المستأجر الإيجار", "يدفع"),
    ("보증금", "보증금은 돌려받습니다.", "계약"),
    (" ".join(f"a{n}" for n in range(99)) + " zebra", "A zebra grazes.", "A horse."),
]


@pytest.fixture(scope="module")
def index(tmp_path_factory):
    docs = tmp_path_factory.mktemp("docs")
    for at, text in enumerate(text for _, *texts in CASES for text in texts):
        (docs / f"note{at}.txt").write_text(text)
    build_index([docs], out := tmp_path_factory.mktemp("index"), semantic=False)
    with Index(out) as opened:
        yield opened


@pytest.mark.parametrize(("query", "text", "rival"), CASES, ids=[case[0][:12] for case in CASES])
def test_the_exact_match_comes_first(index, query, text, rival):
    assert index.keyword_search(query)[0].snippet == text


def test_a_line_break_in_a_name_or_in_code_forges_no_hit(index_files, capsys):
    index, _ = index_files({"a\nd9:9  b.md": "```\noil = 1\nd8:8  c.txt\n```"})
    search.command(index.path, "oil")
    assert capsys.readouterr().out == "d1:1  a d9:9  b.md\n    oil = 1\n    d8:8  c.txt\n"


PADDING = "双方应当按照诚实信用的原则履行各自的义务。" * 30
LEASE = f"第一条 租金\n{PADDING}承租人每月支付租金五千元。{PADDING}\n"
LEASE += f"第二条 争议\n{PADDING}争议提交北京仲裁委员会，不得养猫。"


def test_chinese_is_divided_and_found_by_any_word(index_files):
    index, _ = index_files({"a.txt": LEASE, "b.txt": "京城以北，员工委屈。"})
    assert {passage.section for passage in index.passages("d1")} == {"第一条 租金", "第二条 争议"}
    assert all(passage.text.endswith("。") for passage in index.passages("d1"))
    for query, shown in [("北京仲裁", "北京仲裁"), ("猫", "猫"), ("每月租金是多少？", "五千元")]:
        assert shown in index.keyword_search(query)[0].snippet


def test_a_chinese_quote_is_found_across_passages(index_files):
    index, _ = index_files({"a.txt": LEASE})
    first, second, *_ = index.passages("d1")
    question = Question("1", "?", "passage", "", ("a.txt",), (first.text[-300:] + second.text[:300],))
    assert {first.id, second.id} <= EvidenceLocator(index).locate(question)[0].passages


def test_accents_do_not_matter(index_files):
    index, _ = index_files({"a.txt": "La re\u0301siliation à Zürich, Hà Nội et Łódź.", "b.txt": "Oil."})
    for query in ("résiliation", "RESILIATION", "zurich", "noi", "lodz"):
        assert [hit.document for hit in index.keyword_search(query)] == ["a.txt"]


@pytest.mark.parametrize(
    ("text", "language", "query"),
    [
        (
            "Die Häuser werden von dem Vermieter an die Mieter übergeben, wenn sie fertig sind.",
            "german",
            "Haus",
        ),
        ("Les chevaux sont gardés dans la grange que le locataire loue pour un an.", "french", "cheval"),
        ("The houses are handed to the tenants when they are finished.", "english", "house"),
        ("x1 | y2 | 400 | pump | valve", "english", "pumps"),
        (LEASE, "other", "租金"),
    ],
)
def test_a_corpus_is_stemmed_in_its_own_language(index_files, text, language, query):
    index, _ = index_files({"a.txt": text})
    assert (index.language, index.keyword_search(query)[0].document) == (language, "a.txt")


def test_an_identifier_is_found_as_typed_and_by_its_parts(index_files):
    index, _ = index_files(
        {"a.txt": "Work needs mem, and mem needs work.", "b.txt": "Raise work_mem to sort."}
    )
    assert index.keyword_search("work_mem")[0].document == "b.txt"
    assert len(index.keyword_search("mem")) == 2
