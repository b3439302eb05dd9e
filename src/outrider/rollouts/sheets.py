"""One question's answers for every document, as a spreadsheet, and the notes from which that work resumes."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from pydantic import ValidationError

from outrider.core.answer import DocumentAnswer
from outrider.core.errors import OutriderError
from outrider.storage import write_atomically

_COLUMNS = ["document", "answer", "section", "page", "quote", "citation"]


def as_csv(answers: Sequence[DocumentAnswer]) -> bytes:
    # Every service imports this module, and most have no use for `corpus` and its libraries.
    from outrider.corpus.questions.tables import csv_bytes

    return csv_bytes(_table(answers), ",")


def as_xlsx(answers: Sequence[DocumentAnswer]) -> bytes:
    from outrider.corpus.questions.excel import excel_bytes

    return excel_bytes(_table(answers))


def check_sheet(path: Path) -> None:
    """Refuse before the work begins."""
    if path.suffix.lower() not in (".csv", ".xlsx"):
        raise OutriderError(f"{path} is no spreadsheet's name: end it in .csv or .xlsx")
    if path.exists():
        raise OutriderError(f"{path} exists: name another file, or delete it first")


def write_sheet(path: Path, answers: Sequence[DocumentAnswer]) -> None:
    write_atomically(path, as_csv(answers) if path.suffix.lower() == ".csv" else as_xlsx(answers))


@contextmanager
def resuming(
    sheet: Path, work: str
) -> Iterator[tuple[list[DocumentAnswer], Callable[[DocumentAnswer], object]]]:
    """Give the answers so far, and a way to note one more. The notes go once the block has ended well.

    `work` identifies the question, the documents and the system. The notes of other work are dropped.
    """
    path, done = sheet.with_name(f"{sheet.name}.progress"), []
    first, *lines = path.read_bytes().split(b"\n") if path.is_file() else [b""]
    for line in lines if first == work.encode() else ():
        with suppress(ValidationError):  # A kill may have cut the last line short.
            done.append(DocumentAnswer.model_validate_json(line))
    write_atomically(path, "".join(f"{line}\n" for line in [work, *(a.model_dump_json() for a in done)]))
    with path.open("ab", buffering=0) as notes:
        yield done, lambda answer: notes.write(f"{answer.model_dump_json()}\n".encode())
    path.unlink(missing_ok=True)


def _table(answers: Sequence[DocumentAnswer]) -> list[list[str]]:
    """A document that gave no answer has empty cells."""
    table = [_COLUMNS]
    for each in answers:
        cited = [[c.section, str(c.page or ""), c.quote, c.id] for c in each.citations]
        cells = ["\n".join(filter(None, column)) for column in zip(*cited or [[""] * 4], strict=True)]
        table.append([each.document, "" if each.abstained else each.answer, *cells])
    return table
