"""The rows of a user's data set, from JSON, CSV or Parquet. An empty cell is left out of its row."""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from datetime import date, time
from decimal import Decimal
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from outrider.core.errors import OutriderError, explain
from outrider.corpus import json_rows
from outrider.corpus.questions.columns import plain_name
from outrider.corpus.questions.tables import DELIMITERS, TITLE_ROWS, Row, check_number, csv_lines, list_in

SUFFIXES = (".jsonl", ".jsonl.gz", ".json", ".json.gz", ".parquet", ".csv", ".csv.gz", ".tsv", ".tsv.gz")
MAX_ROWS = 1_000_000
_WORKBOOKS = (".xlsx", ".xls", ".xlsb", ".ods", ".numbers")


def read_table(path: Path, columns: Sequence[str], lists: Sequence[str] = ()) -> Iterator[Row]:
    """Yield each row after its place. `columns` are names by which to find the header of a CSV file.

    A caller that gives none needs values with types, which CSV lacks. A CSV cell is text, but for
    the lists of texts in the columns `lists`.
    """
    suffix = Path(path.name.lower().removesuffix(".gz")).suffix
    if suffix in _WORKBOOKS:
        raise OutriderError(f"{path} is a workbook: save it as CSV")
    if _starts_with(path, b"PAR1"):
        rows = _parquet_rows(path)
    elif _starts_with(path, b"version https://git-lfs"):
        raise OutriderError(f"{path} is only a pointer to its data: run `git lfs pull`")
    elif suffix in (".csv", ".tsv") and not (text := json_rows.read_text(path)).lstrip().startswith(
        ("{", "[{")
    ):
        if not columns:
            raise OutriderError(f"{path} is CSV, and these rows need types: save it as JSON Lines or Parquet")
        rows = _csv_rows(text, path, columns, lists)
    else:
        rows = json_rows.read_rows(path)
    count = 0
    for count, row in enumerate(rows, start=1):
        if count > MAX_ROWS:
            raise OutriderError(f"{path} has over {MAX_ROWS:,} rows: keep fewer")
        yield row
    if not count:
        raise OutriderError(f"{path} has no rows")


def _starts_with(path: Path, start: bytes) -> bool:
    # A pipe can be read only once.
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(start)) == start
    return False


def _csv_rows(text: str, path: Path, columns: Sequence[str], lists: Sequence[str]) -> Iterator[Row]:
    """The header is the first row that names most columns, under any delimiter. Titles may precede it."""
    wanted, first = set(map(plain_name, columns)), text.split("\n", TITLE_ROWS)[:TITLE_ROWS]

    def named(cells: Sequence[str]) -> int:
        return len(wanted.intersection(map(plain_name, cells)))

    def fit(delimiter: str) -> tuple[int, int]:
        return max((named(cells), len(cells)) for cells in (line.split(delimiter) for line in first))

    delimiter = max(DELIMITERS, key=fit)
    lines = [line for line in csv_lines(text, path, delimiter) if "".join(line[1]).strip()]
    if not lines:
        return
    top, header = max(lines[:TITLE_ROWS], key=lambda line: named(line[1]))
    if not named(header):
        raise OutriderError(
            f"{path} has no column headed {columns[0]!r}: add a header row, or rename a column"
        )
    names = ["id" if cell.strip().lower() == "id" else cell.strip() for cell in header]
    if twice := [name for name, count in Counter(filter(None, names)).items() if count > 1]:
        raise OutriderError(f"{path}, row {top}: {twice[0]!r} is given twice: keep one")
    last = max(at for at, name in enumerate(names) if name)
    for number, cells in lines:
        place = f"{path}, row {number}"
        # In a cell of several lines, indentation may be code's.
        filled = {at: cell if "\n" in cell else cell.strip() for at, cell in enumerate(cells) if cell.strip()}
        if number <= top or filled == {at: name for at, name in enumerate(names) if name}:
            continue
        if max(filled) > last:
            raise OutriderError(f"{place}: it has more cells than the header: put text in double quotes")
        # pandas numbers its rows in a column with no header.
        row: dict[str, Any] = {names[at]: cell for at, cell in filled.items() if names[at]}
        for name in row:
            if plain_name(name) in wanted:
                check_number(row[name], delimiter, place, "save the file with commas between cells")
            if name.lower() in lists and (items := list_in(row[name].strip())) is not None:
                row[name] = items
        if row:
            yield place, row


def _parquet_rows(path: Path) -> Iterator[Row]:
    if find_spec("pyarrow") is None:
        raise OutriderError(
            f"{path} is Parquet, which needs pyarrow: run `pip install '.[parquet]'` in a clone"
        )
    arrow, number, size = import_module("pyarrow"), 0, 0
    try:
        with import_module("pyarrow.parquet").ParquetFile(path) as file:
            names = [name for name in file.schema_arrow.names if not name.startswith("__index_level_")]
            for batch in file.iter_batches(1024, columns=names):
                if (size := size + batch.nbytes) > json_rows.MAX_BYTES:
                    raise OutriderError(f"{path} holds over {json_rows.MAX_BYTES:,} bytes: keep fewer rows")
                # Widened directly, a 32-bit 0.1 would be 0.10000000149.
                cells = [
                    (each.cast("string").cast("double") if each.type == "float" else each).to_pylist()
                    for each in batch.columns
                ]
                for values in zip(*cells, strict=True):
                    place = f"{path}, row {(number := number + 1)}"
                    pairs = zip(names, values, strict=True)
                    row = {name: _plain(value, f"{place}: {name!r}") for name, value in pairs}
                    yield place, {name: value for name, value in row.items() if value is not None}
    except (arrow.ArrowException, OSError) as error:
        raise OutriderError(f"cannot read {path} as Parquet ({explain(error)}): copy it again") from None


def _plain(value: Any, where: str) -> Any:
    """Give a value as JSON would hold it."""
    match value:
        case float() if math.isnan(value):
            return None
        case None | str() | int() | float():
            return value
        case dict():
            return {key: _plain(each, where) for key, each in value.items()}
        case list() | tuple():
            return [_plain(each, where) for each in value]
        case date() | time():
            return value.isoformat()
        case Decimal():
            return f"{value:f}"
    raise OutriderError(f"{where} holds {type(value).__name__}, and not text or numbers: drop that column")
