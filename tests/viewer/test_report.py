"""A report is made to be sent on."""

import pytest
from support.chat_server import chat_server, completion

from outrider import Endpoint, OutriderError, evaluate
from outrider.viewer.privacy import without_addresses
from outrider.viewer.report import write_report


def test_a_report_has_no_address_of_an_endpoint_that_failed(made, tmp_path):
    def respond(body):
        return completion("No.") if "Quillon" in str(body) else (400, {}, {"error": f"see {server.url}/help"})

    options = {"index": made / "index", "questions": made / "asked.jsonl"}
    with chat_server(respond) as server:
        evaluate("search", Endpoint("big-1", server.url), tmp_path / "run", options=options)
    report = write_report(tmp_path / "run").read_text()
    assert "answered 400" in report and "· big-1 ·" in report and "2 of 3 episodes ended in errors" in report
    assert "127.0.0.1" not in report and "/v1" not in report


def test_an_error_keeps_its_cause_and_loses_where_things_are():
    for error, sent in [
        ("https://a.corp/t/9f/v1 answered 401: no key.", "[address] answered 401: no key."),
        (
            "http://gpu7:80/v1 failed: no route to GPU7:80 (gpu7)",
            "[address] failed: no route to [address] ([address])",
        ),
        (
            "Cannot connect to host llm:443 [failed ('10.0.0.7', 443)]",
            "Cannot connect to host [address] [failed ('[address])]",
        ),
        ("can't open postgresql://me:pw@db/x.", "can't open [address]."),
        ("KeyError: 'a/b' (/home/ada/envs/shop.py:12)", "KeyError: 'a/b' (…/shop.py:12)"),
    ]:
        assert without_addresses(error) == sent


def test_a_report_replaces_only_a_report(made, tmp_path):
    (tmp_path / "index.html").write_text("<title>My site</title>")
    with pytest.raises(OutriderError, match="exists and is not an outrider report"):
        write_report(made / "runs/weak", tmp_path / "index.html")
    assert (tmp_path / "index.html").read_text() == "<title>My site</title>"
    for name in "weak", "strong":
        assert f"<h1>{name}</h1>" in write_report(made / "runs" / name, tmp_path / "report.html").read_text()
