import pytest
from support.command import outrider, outrider_json, refusal
from support.leases import write_leases


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    (write_leases(folder / "docs") / "blank.txt").touch()
    report = outrider_json("index", "docs", "--out", "index", "--no-semantic", cwd=folder)
    skipped = [{"path": "blank.txt", "reason": "it has no text"}]
    assert report == {"documents": 3, "passages": 15, "skipped": skipped, "warnings": []}
    return folder


def test_search_then_read(folder):
    [hit] = outrider_json("search", "index", "crowns deposit", "--within", "d2", "-k", 1, cwd=folder)
    assert (hit["id"], hit["document"]) == ("d2:2:2", "orchard.txt")
    assert outrider_json("read", "index", hit["id"], cwd=folder) == {"id": hit["id"], "text": hit["snippet"]}


def test_plain_output(folder):
    assert outrider("index", "docs", "--out", "index", "--no-semantic", cwd=folder).stdout == (
        "Skipped blank.txt: it has no text\nindex holds 3 documents in 15 passages.\n"
    )
    assert outrider("search", "index", "Iceland", cwd=folder).stdout.startswith(
        "d3:4  studio.txt  (3. Disputes)\n"
    )


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("index missing --out new", "missing does not exist"),
        ("index docs --out docs", "docs is not empty"),
        ("search docs rent", "not an outrider index"),
        ("search index rent --semantic", "lacks vectors"),
        ("search index rent --hybrid", "lacks vectors"),
        ("read index d7", "no id 'd7'"),
    ],
)
def test_mistakes_get_one_line(folder, arguments, cause):
    assert cause in refusal(*arguments.split(), cwd=folder)


def test_search_shows_the_path_where_a_name_is_shared(index_files, tmp_path):
    index_files({"NDA.txt": "Five years.", "old/NDA.txt": "Two years.", "old/loan.txt": "Ten years."})
    hits = outrider_json("search", "index", "years", cwd=tmp_path)
    assert {hit["document"] for hit in hits} == {"./NDA.txt", "old/NDA.txt", "loan.txt"}
