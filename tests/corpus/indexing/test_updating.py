"""Indexing again loses nothing that was not deleted, and keeps nothing that was."""

import os
import random
import shutil
import stat
from dataclasses import replace
from pathlib import Path

import pytest
from support.in_process import invoke

from outrider import OutriderError
from outrider.corpus import Index, build_index
from outrider.corpus.indexing import build
from outrider.corpus.retrieval.following import Following
from outrider.storage import write_atomically


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(**folders):
    for folder, files in folders.items():
        for name, text in files.items():
            Path(folder, name).parent.mkdir(parents=True, exist_ok=True)
            Path(folder, name).write_text(text)


def index(*paths, out="index", **options):
    build_index(paths, out, semantic=False, **options)
    with Index(out) as opened:
        return {document.path: opened.read(document.id) for document in opened.documents()}


def as_an_earlier_release_left_it():
    next(Path("index").glob("*/origins.json")).unlink()


THREE = {"a.txt": "Oil.", "b.txt": "Gas.", "2024/c.txt": "Coal."}


def test_other_documents_stay_unless_they_are_replaced():
    write(docs=THREE, new={"new.txt": "Peat."})
    index("docs")
    shutil.rmtree("docs")
    assert index("new/new.txt") == THREE | {"new.txt": "Peat."}
    assert "holds 1 document" in invoke("index", "new", "--out", "index", "--replace", "--no-semantic")
    with pytest.raises(OutriderError, match="one of them"):
        index("new", add=True, replace=True)


@pytest.mark.parametrize("add", [False, True])
@pytest.mark.parametrize("is_gone", [False, True])
def test_two_files_of_one_name_both_stay(add, is_gone):
    write(acme={"NDA.txt": "Five years.", "terms.txt": "Usual."})
    write(zeta={"NDA.txt": "Two years.", "terms.txt": "Usual."})
    index("acme")
    if is_gone:
        shutil.rmtree("acme")
    for _ in range(2):
        found = index("zeta", add=add)
        assert (found["acme/NDA.txt"], found["zeta/NDA.txt"]) == ("Five years.", "Two years.")


def test_files_of_one_name_in_one_command_get_paths_of_their_own():
    write(a={"x/NDA.txt": "One."}, b={"x/NDA.txt": "Two."})
    assert index("a/x/NDA.txt", "b/x/NDA.txt") == {"a/x/NDA.txt": "One.", "b/x/NDA.txt": "Two."}


@pytest.mark.parametrize("given", ["c/2024/c.txt", "c/2024", "c", "link/2024/c.txt"])
@pytest.mark.parametrize("is_old", [False, True])
def test_an_amended_file_replaces_its_old_version(given, is_old):
    write(c=THREE)
    Path("link").symlink_to("c")
    index("c")
    if is_old:
        as_an_earlier_release_left_it()
    write(c={"2024/c.txt": "Coke."})
    assert index(given) == THREE | {"2024/c.txt": "Coke."}


@pytest.mark.parametrize("move", ["nothing", "index", "both", "old"])
def test_deleted_files_go_wherever_things_have_moved(move):
    write(project={f"docs/{name}": text for name, text in THREE.items()}, other={"z.txt": "Wood."})
    docs, out = Path("project/docs"), Path("index" if move == "old" else "project/index")
    index(docs, out=out)
    if move == "old":
        as_an_earlier_release_left_it()
    elif move == "both":
        home = Path("project").rename("elsewhere")
        docs, out = home / "docs", home / "index"
    out = out.rename("moved") if move == "index" else out
    assert len(index("other", out=out)) == 4
    (docs / "b.txt").unlink()
    assert index(docs, out=out) == {"a.txt": "Oil.", "2024/c.txt": "Coal.", "z.txt": "Wood."}


@pytest.mark.parametrize("new", ["moved/docs", "papers"])
@pytest.mark.parametrize("change", ["one", "all"])
def test_a_folder_that_was_moved_and_amended_keeps_no_stale_version(new, change):
    write(docs=THREE, other={"z.txt": "Wood."})
    index("docs")
    index("other")
    os.renames("docs", new)
    files = THREE | {"a.txt": "Tar."} if change == "one" else dict.fromkeys(THREE, "Peat.")
    write(**{new: {name: text for name, text in files.items() if text != THREE[name]}})
    if change == "one":
        Path(new, "b.txt").unlink()
        del files["b.txt"]
    assert build_index([new], "index", semantic=False).warnings == []
    assert index(new) == files | {"z.txt": "Wood."}


def test_a_copy_under_the_same_name_stands_for_a_folder_that_is_gone():
    write(docs=THREE)
    index("docs")
    write(disk={f"docs/{name}": text for name, text in (THREE | {"a.txt": "Tar."}).items()})
    shutil.rmtree("docs")
    assert index("disk/docs") == THREE | {"a.txt": "Tar."}


@pytest.mark.parametrize(
    ("choice", "texts"), [("add", ["Five years.", "Two years."]), ("replace", ["Two years."])]
)
def test_a_namesake_with_no_file_in_common_needs_the_users_word(choice, texts):
    write(acme={"docs/NDA.txt": "Five years."})
    index("acme/docs")
    shutil.rmtree("acme")
    write(zeta={"docs/NDA.txt": "Two years."})
    with pytest.raises(OutriderError, match=r"--replace .* --add"):
        index("zeta/docs")
    assert [*index("zeta/docs", **{choice: True}).values()] == [*index("zeta/docs").values()] == texts


def test_another_clients_folder_of_the_same_name_and_forms_replaces_nothing():
    forms = {f"legal/form{number}.txt": f"Form {number}." for number in range(4)}
    write(acme=forms | {"legal/NDA.txt": "Five years."}, zeta=forms | {"legal/NDA.txt": "Two years."})
    index("acme/legal")
    shutil.rmtree("acme")
    with pytest.raises(OutriderError, match=r"--replace .* --add"):
        index("zeta/legal")
    index("zeta/legal", add=True)
    assert sorted(index("zeta/legal").values()) == ["Five years.", *forms.values(), "Two years."]


@pytest.mark.parametrize("resuming", [False, True])
def test_a_folder_that_may_be_another_costs_no_document(resuming):
    forms = {f"form{number}.txt": f"Form {number}." for number in range(4)}
    rows = '{{"id": "a", "text": "Alike."}}\n{{"id": "b", "text": "{}"}}\n'.format
    write(acme=forms | {"NDA.txt": "Five years.", "lease.txt": "Oil.", "rows.jsonl": rows("Ada.")})
    index("acme")
    shutil.rmtree("acme")
    write(zeta=forms | {"NDA.txt": "Two years.", "rows.jsonl": rows("Bo.")})
    with pytest.raises(OutriderError, match=r"'NDA\.txt' was indexed in .*acme"):
        index("zeta", resuming=resuming)
    index("zeta", add=True)
    index("zeta", resuming=resuming)
    with Index("index") as opened:
        texts = sorted(opened.read(document.id) for document in opened.documents())
    assert texts == ["Ada.", "Alike.", "Bo.", "Five years.", *forms.values(), "Oil.", "Two years."]


def test_a_renamed_folder_keeps_its_ids_and_is_then_followed():
    write(docs=THREE)
    index("docs")
    Path("docs").rename("papers")
    assert build_index(["papers"], "index", semantic=False).warnings == []
    Path("papers/b.txt").unlink()
    index("papers")
    with Index("index") as opened:
        assert {each.path: each.id for each in opened.documents()} == {"2024/c.txt": "d1", "a.txt": "d2"}


@pytest.mark.parametrize("add", [False, True])
def test_a_name_whose_letter_case_changed_is_the_same_file(monkeypatch, add):
    write(docs={"nda.txt": "Five years.", "fee.txt": "Ten."})
    index("docs")
    # As on a file system that ignores case: the old names still open the files, and are not listed.
    for name in "nda.txt", "fee.txt":
        Path("docs", name.upper()).hardlink_to(Path("docs", name))
    listing = Path.iterdir
    monkeypatch.setattr(
        Path, "iterdir", lambda folder: (p for p in listing(folder) if p.name not in ("nda.txt", "fee.txt"))
    )
    write(docs={"FEE.TXT": "Six."})
    assert build_index(["docs"], "index", semantic=False, add=add).documents == 2
    assert index("docs", add=add) == {"NDA.TXT": "Five years.", "FEE.TXT": "Six."}


def test_two_files_whose_names_differ_only_in_case_both_stay():
    write(docs={"nda.txt": "Five years.", "NDA.txt": "Two years."})
    index("docs/nda.txt")
    assert index("docs/NDA.txt") == {"nda.txt": "Five years.", "NDA.txt": "Two years."}


def test_a_folder_may_be_emptied_but_not_the_index():
    write(a={"a.txt": "Oil."}, b={"b.txt": "Gas."})
    index("a", "b")
    for name in "a/a.txt", "b/b.txt":
        Path(name).unlink()
    assert index("a") == {"b/b.txt": "Gas."}
    with pytest.raises(OutriderError, match="no readable document"):
        index("b")


def test_an_older_index_keeps_what_a_new_file_may_not_replace():
    write(acme={"NDA.txt": "Five years."}, zeta={"NDA.txt": "Two years."})
    index("acme")
    as_an_earlier_release_left_it()
    [warning] = build_index(["zeta"], "index", semantic=False).warnings
    assert "--replace" in warning.reason
    assert index("zeta") == {"NDA.txt": "Five years.", "zeta/NDA.txt": "Two years."}


def test_only_changed_or_misread_files_are_read_and_renumbered(monkeypatch):
    write(docs=THREE | {"dose.txt": "Give 50 µg."})
    split = build.split
    with monkeypatch.context() as old:
        old.setattr(build, "split", lambda blocks: split(misread(blocks)))
        index("docs")
    as_an_earlier_release_left_it()
    assert index("docs", resuming=True)["dose.txt"] == "Give 50 g."
    assert index("docs")["dose.txt"] == "Give 50 µg."
    write(docs={"a.txt": "Tar."})
    parsed = []
    monkeypatch.setattr(build, "split", lambda blocks: parsed.append(blocks) or split(blocks))
    index("docs")
    with Index("index") as opened:
        assert ([document.id for document in opened.documents()], len(parsed)) == (
            ["d1", "d3", "d5", "d6"],
            1,
        )


def misread(blocks):
    return [replace(block, text=block.text.replace("µ", "")) for block in blocks]


@pytest.mark.parametrize("seed", range(3))
def test_any_series_of_changes_leaves_what_each_path_held_when_it_was_last_indexed(seed):
    dice, expected = random.Random(seed), {}
    write(top={"keep.txt": "Kept."})
    index("top/keep.txt")
    for step in range(12):
        for change in range(3):
            file = Path("top", dice.choice(["a", "b", "a/b"]), dice.choice(["x.txt", "y.txt"]))
            if file.exists() and dice.random() < 0.5:
                file.unlink()
            else:
                write(**{str(file.parent): {file.name: f"Text {step} {change}."}})
        files = sorted(Path("top").glob("*/**/*.txt"))
        given = dice.choice([Path("top"), *files, *(file.parent for file in files)])
        expected = {file: text for file, text in expected.items() if not file.is_relative_to(given)}
        expected |= {file: file.read_text() for file in files if file.is_relative_to(given)}
        assert sorted(index(given).values()) == sorted(["Kept.", *expected.values()])


def test_a_follower_moves_on_and_work_in_progress_keeps_its_edition():
    write(docs=THREE)
    index("docs")
    following = Following(Path("index"), lambda: Index("index"))
    with following.current() as before, following.current() as same:
        Path("docs/b.txt").unlink()
        index("docs")
        with following.current() as after:
            assert (same is before, len(before.documents()), len(after.documents())) == (True, 3, 2)
    shutil.rmtree("index")
    with pytest.raises(OutriderError, match="does not exist"), following.current():
        pass
    following.close()


def test_what_is_written_is_private_until_its_owner_shares_it():
    def mode(name):
        return stat.S_IMODE(Path(name).stat().st_mode)

    write(docs=THREE)
    Path("made").mkdir(0o755)
    for out in "index", "made":
        index("docs", out=out)
        assert mode(out) == 0o700
    write_atomically(Path("rows.jsonl"), "{}")
    assert mode("rows.jsonl") == 0o600
    for name in "index", "rows.jsonl":
        Path(name).chmod(0o750)
    index("docs")
    write_atomically(Path("rows.jsonl"), "{}")
    assert mode("index") == mode("rows.jsonl") == 0o750


@pytest.mark.parametrize("change", ["removed", "resumed", "one moved", "both moved"])
def test_a_folder_is_not_taken_for_another_that_holds_the_same_forms(change):
    forms = {"terms.txt": "Usual.", "privacy.txt": "Private."}
    write(**{"old/acme": forms | {"NDA.txt": "Five years."}, "old/zeta": forms | {"NDA.txt": "Two years."}})
    index("old/acme")
    before, given = index("old/zeta"), "old/zeta"
    if change == "removed":
        shutil.rmtree("old/acme")
    elif change.endswith("moved"):
        Path("old").rename("new")
        given = "new/zeta" if change == "one moved" else "new"
    assert list(index(given, resuming=change == "resumed").items()) == list(before.items())


@pytest.mark.parametrize("replace", [False, True])
def test_a_file_that_another_program_has_locked_stays(monkeypatch, replace):
    write(docs=THREE)
    index("docs")
    plain_open = Path.open

    def locking(path, *arguments, **options):
        if path.name == "b.txt":
            raise PermissionError(13, "Permission denied")
        return plain_open(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", locking)
    assert index("docs", replace=replace) == THREE
