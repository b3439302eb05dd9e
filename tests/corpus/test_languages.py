import pytest

from outrider.corpus.questions import Question
from outrider.corpus.questions.evidence import EvidenceLocator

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
