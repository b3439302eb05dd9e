"""The process that parses the complex formats. It ends itself when a file takes too long."""

import resource
import signal
import sys
from dataclasses import replace
from multiprocessing.connection import Connection
from typing import Any

from outrider.core.errors import explain
from outrider.corpus.readers.content import MAX_TEXT_CHARACTERS, Content, UnreadableError
from outrider.corpus.readers.docx import read_docx
from outrider.corpus.readers.html import read_html
from outrider.corpus.readers.isolation import REPLY
from outrider.corpus.readers.ocr import recognise
from outrider.corpus.readers.pdf import read_pdf
from outrider.corpus.readers.pdf_lines import Line
from outrider.corpus.readers.text import guess_title
from outrider.corpus.readers.xml import read_xml

MAX_MEMORY_BYTES = 3 * 2**30


def serve(connection: Connection, seconds: float, ocr: bool) -> None:
    def recognise_afresh(page: Any, number: int) -> list[Line]:
        signal.setitimer(signal.ITIMER_REAL, seconds)
        return recognise(page, number)

    readers = {
        "pdf": lambda data: read_pdf(data, recognise_afresh if ocr else None),
        "docx": read_docx,
        "html": read_html,
        "xml": read_xml,
    }
    connection.send_bytes(b"ready")
    while True:
        reader, data = readers[connection.recv_bytes().decode()], connection.recv_bytes()
        # With no handler, the signal ends the process even inside a library's loop, and with no parent.
        signal.setitimer(signal.ITIMER_REAL, seconds)
        reply: Content | str
        try:
            reply = _titled(reader(data))
            if sum(len(block.text) for block in reply.blocks) > MAX_TEXT_CHARACTERS:
                reply = f"it has more than {MAX_TEXT_CHARACTERS:,} characters of text: split it"
        except UnreadableError as error:
            reply = str(error)
        except (MemoryError, RecursionError):
            reply = "it is too large or too deeply nested to read: split it"
        except Exception as error:  # Parsers fail in many ways on a damaged file.
            reply = f"it seems damaged ({explain(error)})"
        signal.setitimer(signal.ITIMER_REAL, 0)
        connection.send_bytes(REPLY.dump_json(reply))


def _titled(content: Content) -> Content:
    opening = "".join(f"{block.text}\n\n" for block in content.blocks[:20])
    return replace(content, title=content.title.strip() or guess_title(opening))


if __name__ == "__main__":
    if sys.platform == "linux" and resource.getrlimit(resource.RLIMIT_DATA)[0] == resource.RLIM_INFINITY:
        resource.setrlimit(resource.RLIMIT_DATA, (MAX_MEMORY_BYTES, MAX_MEMORY_BYTES))
    sys.setrecursionlimit(10_000)  # Old pages nest a tag for each paragraph, by never closing it.
    serve(Connection(int(sys.argv[1])), float(sys.argv[2]), sys.argv[3] == "True")
