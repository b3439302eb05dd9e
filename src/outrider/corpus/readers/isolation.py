"""Parsing in a second process, so that a file that hangs or crashes its parser costs only itself."""

import os
import shutil
import signal
import subprocess
import sys
from dataclasses import replace
from multiprocessing import Pipe
from multiprocessing.connection import Connection
from typing import Any

from pydantic import TypeAdapter

from outrider.core.errors import OutriderError
from outrider.corpus.readers import FORMATS, read_format
from outrider.corpus.readers.content import Content, UnreadableError
from outrider.corpus.readers.text import guess_title

MAX_SECONDS = 120.0
_CANNOT_START = 3
"""How the process ends when a reader's library is missing."""
# Blaming each file would remove them all from the index.
_BROKEN = "the file readers can't start: install outrider again"
_REPLY: TypeAdapter[Content | str] = TypeAdapter(Content | str)
"""A file's content, or the reason why it has none."""

_MAX_MEMORY_BYTES = 3 * 2**30


class IsolatedReader:
    """Starts its process when first needed, and again after a file has ended it."""

    def __init__(self, ocr: bool = False) -> None:
        self._ocr = ocr
        self._worker: tuple[subprocess.Popen[bytes], Connection] | None = None

    def read(self, format: str, data: bytes) -> Content:
        process, connection = self._worker = self._worker or self._start()
        try:
            connection.send_bytes(format.encode())
            connection.send_bytes(data)
            reply = _REPLY.validate_json(connection.recv_bytes())
        except (EOFError, OSError):
            timed_out = process.wait() == -signal.SIGALRM
            self.close()
            if process.returncode == _CANNOT_START:
                raise OutriderError(_BROKEN) from None
            reply = (
                f"reading it took more than {MAX_SECONDS:g} seconds" if timed_out else "it crashed its parser"
            )
        if isinstance(reply, str):
            raise UnreadableError(reply)
        return reply

    def close(self) -> None:
        if self._worker:
            process, connection = self._worker
            process.kill()
            process.wait()
            connection.close()
            self._worker = None

    def _start(self) -> tuple[subprocess.Popen[bytes], Connection]:
        # `multiprocessing` would run the caller's script again, or fork its threads.
        ours, theirs = Pipe()
        arguments = map(str, [theirs.fileno(), MAX_SECONDS, self._ocr])
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-c", f"import {__name__} as m; m.serve()", *arguments],
                pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"OMP_NUM_THREADS": "1", "OMP_THREAD_LIMIT": "1"},
            )
        try:
            ours.recv_bytes()
        except EOFError:
            process.wait()
            raise OutriderError(_BROKEN) from None
        return process, ours


def serve() -> None:
    """Be the second process. It ends itself when a file takes too long."""
    import resource

    connection, seconds, ocr = Connection(int(sys.argv[1])), float(sys.argv[2]), sys.argv[3] == "True"
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (_MAX_MEMORY_BYTES, _MAX_MEMORY_BYTES))
    sys.setrecursionlimit(10_000)  # Old pages nest a tag for each paragraph, by never closing it.

    def recognise_afresh(page: Any, number: int) -> object:
        from outrider.corpus.readers.pdf import read_scan

        signal.setitimer(signal.ITIMER_REAL, seconds)
        return read_scan(page, number)

    connection.send_bytes(b"ready")
    while True:
        reader, data = connection.recv_bytes().decode(), connection.recv_bytes()
        options = {"recognise": recognise_afresh} if ocr and reader == FORMATS[".pdf"] else {}
        # With no handler, the signal ends the process even inside a library's loop, and with no parent.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        reply: Content | str
        try:
            reply = _titled(read_format(reader, data, **options))
        except UnreadableError as error:
            reply = str(error)
        except ImportError:
            sys.exit(_CANNOT_START)
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send_bytes(_REPLY.dump_json(reply))


def ocr_languages() -> str:
    return os.environ.get("OUTRIDER_OCR_LANGUAGES", "eng")


def check_tesseract() -> None:
    if not shutil.which("tesseract"):
        raise OutriderError(
            "--ocr needs Tesseract: install it (apt install tesseract-ocr), or leave out --ocr"
        )


def _titled(content: Content) -> Content:
    opening = "".join(f"{block.text}\n\n" for block in content.blocks[:20] if block.columns is None)
    return replace(content, title=content.title.strip() or guess_title(opening))
