"""Foreign requests, odd addresses, paths that lead elsewhere, and damaged runs."""

import json
import os
import shutil
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing

import httpx
import pytest

from outrider import OutriderError
from outrider.runs.store import RUN, Run
from outrider.viewer.report import write_report
from outrider.viewer.state import Viewer

EPISODE = "/runs/training/episode?phase=rl&at=1&id=mixed"


@pytest.fixture(scope="module")
def http(made, viewing):
    with viewing(made / "runs") as http:
        yield http


def test_a_foreign_host_or_origin_is_refused_and_every_answer_has_the_policy(http):
    for name, value in [
        ("Host", "evil.example"),
        ("Host", "localhost.evil.example"),
        ("Host", "evil.example@localhost"),
        ("Origin", "http://evil.example"),
        ("Origin", "http://127.0.0.1:1"),
        ("Origin", "null"),
    ]:
        for method in "GET", "POST":
            reply = http.request(method, "/runs/training", headers={name: value})
            assert (reply.status_code, name in reply.text) == (403, True)
    assert http.get("/", headers={"Host": "localhost:9", "Origin": "http://localhost:9"}).status_code == 200
    assert http.post("/runs/training/ask", content=iter([b"question=a"])).status_code == 413
    for path in "/", "/nowhere", "/static/viewer.js", "/runs/training/report.html":
        policy = http.get(path).headers["content-security-policy"]
        assert policy.startswith("default-src 'none'") and "unsafe" not in policy


def test_an_odd_address_gets_a_page_that_says_why(http):
    for path, status, words in [
        ("/runs/nope", 404, "no such run"),
        ("/runs/..%2F..%2Fmodel", 404, "Not Found"),
        ("/static/..%2Fapp.py", 404, "Not Found"),
        ("/static/%2Fetc%2Fhostname", 404, "Not Found"),
        ("/questions/..%2Fasked.jsonl/1", 404, "Not Found"),
        ("/runs/training/ask", 404, "no trained search agent"),
        ("/runs/training/episodes?step=many", 422, "step: Input should be a valid integer"),
        (f"/runs/training/episodes?step={10**30}", 422, "step: Input should be less"),
        ("/runs/training/episodes?order=id;drop", 422, "order: Input should be"),
        (f"/runs/training/episodes?page={10**30}&phase=%00", 200, "no episodes here"),
        ("/runs/training/episode?phase=rl&at=9&id=mixed", 404, "no such episode"),
        (f"{EPISODE}&page=2&run=1&entry=1&outcome=error", 200, "The list"),
        ("/runs/training/document?id=d1", 200, "no documents"),
        ("/compare?first=weak&second=training", 200, "hold different tasks"),
    ]:
        reply = http.settled(path)
        assert (reply.status_code, words in reply.text) == (status, True), path


def test_paths_in_a_manifest_are_read_only_if_they_were_given(http, made, viewing):
    path = "/runs/strong/episode?phase=eval&at=0&id=q1"
    text = http.settled(path).text
    assert "start the viewer with --index" in text and 'class="passage' not in text
    with viewing(made / "runs", indexes=[made / "index"]) as with_index:
        text = with_index.settled(path).text
        assert 'class="passage' in text and "--questions" in text and "Reference answer" not in text
        assert with_index.settled("/runs/strong/document?id=d99").status_code == 404


def test_links_out_of_a_run_are_not_followed(made, viewing, tmp_path):
    run = shutil.copytree(made / "runs/strong", tmp_path / "run")
    manifest = json.loads((run / "run.json").read_bytes()) | {"paths": {"index": ["index"]}}
    (run / "run.json").write_text(json.dumps(manifest))
    (run / "index").symlink_to(made / "index")
    (run / "questions").symlink_to(made)
    (run / "evaluations").mkdir()
    (run / "evaluations/other").symlink_to(made / "runs/weak")
    with viewing(run) as http:
        assert "start the viewer with --index" in http.settled("/runs/run/document?id=d1").text
        home = http.get("/").text
        assert "other" not in home and "Questions to review" not in home
        (run / "episodes.sqlite").unlink()
        (run / "episodes.sqlite").symlink_to(made / "runs/weak/episodes.sqlite")
        assert "0 of 0 episodes" in http.settled("/runs/run/episodes").text


def execute(run, script):
    with closing(sqlite3.connect(run / "episodes.sqlite")) as database:
        database.executescript(script)


def cut(run, start, end=None):
    """Zero a part of the database, or with no end, drop the rest."""
    data = (run / "episodes.sqlite").read_bytes()
    start, stop = (int(len(data) * share) // 4096 * 4096 for share in (start, end or 0))
    (run / "episodes.sqlite").write_bytes(data[:start] + (bytes(stop - start) + data[stop:] if end else b""))


def kill_a_writer(run):
    script = """import os, sqlite3
database = sqlite3.connect("episodes.sqlite")
database.execute("PRAGMA cache_size = 1")
database.execute("CREATE TABLE more (text)")
database.executemany("INSERT INTO more VALUES (?)", [("x" * 9999,)] * 50)
os._exit(0)"""
    subprocess.run([sys.executable, "-Sc", script], cwd=run, check=True)


def mangle_manifest(run):
    manifest = json.loads((run / "run.json").read_bytes()) | {"identity": 7, "config": {"rl": {"kl": "x"}}}
    (run / "run.json").write_text(json.dumps(manifest))


BAD_ROWS = """UPDATE episodes SET episode = substr(episode, 1, 99) WHERE step = 3 AND task_id = 'mixed';
UPDATE episodes SET episode = replace(episode, '"parent":0', '"parent":9') WHERE step = 3;
UPDATE metrics SET metrics = '[' WHERE step = 1;
UPDATE metrics SET metrics = '{"reward": NaN}' WHERE step = 2"""
DAMAGES = {
    "half a manifest": (lambda run: (run / "run.json").write_text('{"for'), "settings are missing", [25]),
    "odd fields": (mangle_manifest, "damaged &#39;identity&#39;", [25]),
    "half a report": (lambda run: (run / "report.json").write_text("{"), "report.json is damaged", [25]),
    "bad rows": (lambda run: execute(run, BAD_ROWS), "read, and are left out: 6.", [19]),
    "a lost end": (lambda run: cut(run, 0.7), "Some episodes are lost", range(6, 25)),
    "a hole": (lambda run: cut(run, 0.5, 0.55), "Some episodes are lost", range(18, 25)),
    "a killed writer": (kill_a_writer, "A write was cut short", [25]),
    "not a database": (lambda run: (run / "episodes.sqlite").write_text("x" * 999), "not a database", [0]),
    "no bytes": (lambda run: (run / "episodes.sqlite").write_text(""), "episodes.sqlite is empty", [0]),
    "no database": (lambda run: (run / "episodes.sqlite").unlink(), "has no episodes.sqlite", [0]),
}


def test_a_damaged_run_opens_as_far_as_it_can_says_what_is_missing_and_is_left_alone(made, viewing, tmp_path):
    for number, (damage, _, _) in enumerate(DAMAGES.values()):
        damage(shutil.copytree(made / "runs/training", tmp_path / f"run{number}"))
    before = {path: path.read_bytes() for path in tmp_path.glob("*/*")}
    with viewing(tmp_path) as http:
        for number, (name, (_, said, counts)) in enumerate(DAMAGES.items()):
            run = f"/runs/run{number}"
            listed = http.settled(f"{run}/episodes").text
            assert said in listed and listed.count("data-row") in counts, name
            for path in run, f"{run}/report.html":
                assert said in http.settled(path).text, name
            if counts != [0]:
                assert "Refunded." in http.settled(EPISODE.replace("/runs/training", run)).text, name
        assert http.get("/").text.count(">damaged<") == len(DAMAGES)
    assert before == {path: path.read_bytes() for path in tmp_path.glob("*/*")}


def test_a_damaged_row_is_named_by_the_store(made, tmp_path):
    execute(run := shutil.copytree(made / "runs/training", tmp_path / "run"), BAD_ROWS)
    with pytest.raises(OutriderError, match=r"an episode of 'mixed' \(rl, step 3\) is damaged"):
        list(Run(run).episodes("rl"))
    with pytest.raises(OutriderError, match="a row of the rl metrics is damaged"):
        Run(run).metrics()


def test_a_run_that_is_preparing_is_not_damaged_and_one_that_resumed_is_not_finished(made, tmp_path):
    RUN.write(tmp_path / "preparing", {"kind": "learn", "identity": {}})
    shutil.copytree(made / "runs/strong", tmp_path / "resumed")
    with Viewer([tmp_path]) as viewer:
        preparing, resumed = viewer.runs["preparing"], viewer.runs["resumed"]
        assert (preparing.problems, resumed.is_finished) == ([], True)
        with RUN.lock(resumed.folder):
            assert not resumed.is_finished


def test_a_run_that_has_moved_finds_its_questions_and_says_if_its_index_changed(made, viewing, tmp_path):
    run = shutil.copytree(made / "runs/strong", tmp_path / "far/away/run")
    questions = shutil.copy(made / "asked.jsonl", tmp_path / "renamed.jsonl")
    (tmp_path / "other.jsonl").write_text('{"id": "q1", "question": "What else?", "answer": "Mars"}')
    given = {"indexes": [made / "index"], "questions": [tmp_path / "other.jsonl", questions]}
    with viewing(run, **given) as http:
        report = http.get("/runs/run/report.html").text
        assert "<mark>laws of" in report and "Mars" not in report and "index has changed" not in report
    manifest = json.loads((run / "run.json").read_bytes())
    manifest["paths"]["index"] = [str(made / "index")]
    manifest["identity"] |= {"fingerprints": {"index": "old"}, "options": {"url": "key=secret", "hits": 7}}
    (run / "run.json").write_text(json.dumps(manifest))
    report = write_report(run, paths={"index": given["indexes"], "questions": given["questions"]}).read_text()
    assert "index has changed" in report and "options.hits" in report and "secret" not in report


def test_mistakes_in_the_arguments_are_named(made):
    for attempt, words in [
        (lambda: Viewer([made / "nowhere"]), "does not exist"),
        (lambda: Viewer([made / "leases"]), "holds no run"),
        (lambda: Viewer([made / "runs"], {"index": [made / "leases"]}), "not an outrider index"),
        (lambda: write_report(made / "runs", made / "report.html"), "a report is of one run"),
        (lambda: write_report(made / "runs/weak", made / "runs/weak/run.json"), "ends in .html"),
    ]:
        with pytest.raises(OutriderError, match=words):
            attempt()


def test_the_command_serves_without_torch_and_ends_quietly_at_ctrl_c(made):
    script = """import signal, sys
from outrider.cli.view import command
signal.signal(signal.SIGINT, signal.default_int_handler)
command([__import__("pathlib").Path(sys.argv[1])], port=0)
print({"torch", "transformers"} & set(sys.modules))"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script, made], **pipes) as process:
        try:
            address = process.stdout.readline().split()[4]
            assert address.startswith("http://127.0.0.1:")
            for path in (
                "/runs/runs-strong/report.html",
                EPISODE.replace("training/episode", "runs-training/tokens"),
            ):
                assert (
                    httpx.get(address + path, timeout=120, verify=False, trust_env=False).status_code == 200
                )
        finally:
            process.send_signal(signal.SIGINT)
        assert process.communicate(timeout=120) == ("set()\n", "")


@pytest.mark.skipif(os.geteuid(), reason="only root can open a socket as another account")
def test_another_account_is_refused(made, viewing):
    with viewing(made / "runs/weak") as http:
        os.seteuid(65534)
        try:
            others = socket.socket()
        finally:
            os.seteuid(0)
        with others:
            others.connect(("127.0.0.1", http.base_url.port))
            others.sendall(b"GET /runs/weak HTTP/1.0\r\nHost: 127.0.0.1\r\n\r\n")
            reply = others.makefile().read()
        assert reply.startswith("HTTP/1.1 403") and reply.endswith("only the account that started it.")
        assert http.get("/runs/weak").status_code == 200
