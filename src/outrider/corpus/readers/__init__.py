"""One module for each file format. Each turns bytes into the same `Content`."""

from collections.abc import Callable

from outrider.corpus.readers.content import Content
from outrider.corpus.readers.markdown import read_markdown
from outrider.corpus.readers.text import read_text

READERS: dict[str, Callable[[bytes], Content]] = {
    ".txt": read_text,
    ".md": read_markdown,
    ".markdown": read_markdown,
}
"""The formats with one document to a file, by extension."""

ROW_FORMATS = (".jsonl", ".ndjson")
"""The formats with one document to a line."""
