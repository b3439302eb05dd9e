"""Real files, found through OUTRIDER_DATA."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from outrider.corpus import Index, build_index

DATA = Path(os.environ.get("OUTRIDER_DATA", "../shared/data"))
pytestmark = pytest.mark.skipif(
    not (DATA / "legal-formats").is_dir(), reason="OUTRIDER_DATA has no legal-formats"
)


def test_the_memorandum_reads_alike_in_three_formats():
    command = [sys.executable, Path(__file__).parents[3] / "benchmarks/retrieval.py", "formats", "--json"]
    figures = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert figures["skipped"] == 0
    assert figures["same_numbered_sections"] and min(figures["numbered_sections"]) >= 13
    assert figures["least_share_of_words_in_common"] >= 0.95


def test_an_opinion_has_its_parts_pages_and_notes(tmp_path):
    build_index([DATA / "legal-formats/scotus-mims-v-arrow.pdf"], tmp_path, semantic=False)
    with Index(tmp_path) as index:
        pages = {passage.section: passage.page for passage in reversed(index.passages("d1"))}
        text = index.read("d1")
    assert (pages["Syllabus"], pages["Opinion of the Court > I > B"], len(pages)) == (1, 9, 9)
    assert "Cite as" not in text.partition("Page headers and footers")[0] and text.count("[^") == 15
