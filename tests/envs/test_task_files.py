import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from outrider import OutriderError
from outrider.corpus import json_rows
from outrider.corpus.json_rows import read_rows


@given(
    st.lists(st.dictionaries(st.text(max_size=3), st.text(max_size=5), max_size=2), min_size=1, max_size=3)
)
def test_every_way_of_saving_rows_reads_alike(tmp_path_factory, rows):
    path = tmp_path_factory.getbasetemp() / "rows"
    lines = [json.dumps(row, ensure_ascii=False) for row in rows]
    for data in (
        "\n".join(lines).encode(),
        ("\r\n\r\n".join(lines) + "\r\n").encode("utf-8-sig"),
        "\r\n".join(lines).encode("utf-16"),
        gzip.compress("\r".join(lines).encode()),
        json.dumps(rows, indent=2).encode(),
        "\n".join(json.dumps(row, indent=2) for row in rows).encode(),
    ):
        path.write_bytes(data)
        assert [row for _, row in read_rows(path)] == rows


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b'{}\n\n{"a": 1\n{}', "rows, line 3: not JSON"),
        (b'{\n}\n"text"', "rows, line 3: not a JSON object"),
        (b"[{}, 5]", "rows, row 2: not a JSON object"),
        (b'{\n"a": 1,\n"b" 2\n}', "rows, line 3: not JSON"),
        (b"[{},\n{},\n{a}]", "rows, line 3: not JSON"),
        pytest.param(b"[" * 5000, "too deeply nested", id="deep"),
        (b" \n", "has no rows"),
        (b"\x81\x8d", "not UTF-8"),
        pytest.param(gzip.compress(b"{}")[:-5], "damaged gzip", id="cut"),
        pytest.param(gzip.compress(b" " * 10_001), "over 10,000 bytes", id="large"),
    ],
)
def test_a_bad_file_is_named_with_its_place(tmp_path, monkeypatch, data, message):
    monkeypatch.setattr(json_rows, "MAX_BYTES", 10_000)
    (tmp_path / "rows").write_bytes(data)
    with pytest.raises(OutriderError, match=message):
        list(read_rows(tmp_path / "rows"))
