"""A process that answers queries, one JSON line each. It is run as a script, and imports none of outrider.

DuckDB's own interrupt and memory limit do not reach inside every function, so the limits are the kernel's.
"""

import csv
import io
import json
import os
import resource
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import duckdb
import psutil

_MEMORY_BYTES, _TICK = 1 << 30, 0.05
# In this order: once files are shut off, the directory for spilling can't be changed.
_SETTINGS = """
SET memory_limit = '256MB';
SET temp_directory = '';
SET autoinstall_known_extensions = false;
SET autoload_known_extensions = false;
SET python_enable_replacements = false;
SET enable_external_access = false;
SET lock_configuration = true;
"""


def answer(database: duckdb.DuckDBPyConnection, query: str, most_chars: int) -> str:
    """Return the rows as CSV, stopping once they pass `most_chars`."""
    # DuckDB puts a CREATE of its own, which has no text, before a PIVOT.
    statements = database.extract_statements(query)
    kinds = [each.type for each in statements if each.query or each.type != duckdb.StatementType.CREATE]
    if kinds != [duckdb.StatementType.SELECT]:
        raise ValueError("the database is read-only: send one SELECT statement")
    cursor, text = database.execute(query), io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(column[0] for column in cursor.description)
    header = text.tell()
    while text.tell() <= most_chars + 1 and (row := cursor.fetchone()):
        writer.writerow(round(value, 6) if isinstance(value, float) else value for value in row)
    return text.getvalue()[:-1] + ("\n(no rows)" if text.tell() == header else "")


@contextmanager
def time_limit(seconds: float) -> Iterator[Callable[[], float]]:
    """Count the time that a query computes or sleeps, and not the time that it waits for a busy machine.

    Nothing handles the signal, so it ends the process whatever the query is doing.
    """
    done, began, asleep = threading.Event(), time.process_time(), 0.0

    def spent() -> float:
        return asleep + time.process_time() - began

    def count_sleep() -> None:
        nonlocal asleep
        while not done.wait(_TICK):
            asleep += _TICK * (psutil.Process().status() == psutil.STATUS_SLEEPING)
            if spent() > seconds:
                signal.raise_signal(signal.SIGPROF)

    (counter := threading.Thread(target=count_sleep)).start()
    signal.setitimer(signal.ITIMER_PROF, seconds)  # The thread can't run while DuckDB holds the GIL.
    try:
        yield spent
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        done.set()
        counter.join()


def main() -> None:
    # A query can turn on DuckDB's logging to standard output, so replies go out through a copy of it.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    for limit, most in (
        (resource.RLIMIT_FSIZE, 0),
        (resource.RLIMIT_CORE, 0),
        (resource.RLIMIT_DATA, _MEMORY_BYTES),
    ):
        if sys.platform == "linux" or limit != resource.RLIMIT_DATA:
            resource.setrlimit(limit, (most, most))
    for line in sys.stdin:
        path, query, seconds, most_chars = json.loads(line)
        with duckdb.connect(path, read_only=True, config={"threads": 1}) as database:
            database.execute(_SETTINGS)
            print("opened", file=replies, flush=True)
            with time_limit(seconds) as spent:
                try:
                    failed, text = False, answer(database, query, most_chars)
                except Exception as error:
                    failed, text = True, str(error) or "the query ran out of memory"
        if len(text) > most_chars:
            text = f"{text[:most_chars]}\n(cut at {most_chars} characters)"
        print(json.dumps([failed, text, spent()]), file=replies, flush=True)


if __name__ == "__main__":
    main()
