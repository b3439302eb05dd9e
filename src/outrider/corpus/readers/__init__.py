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

ISOLATED_FORMATS = {
    ".pdf": "pdf",
    ".docx": "docx",
    **dict.fromkeys([".html", ".htm", ".xhtml"], "html"),
    **dict.fromkeys([".xml", ".akn"], "xml"),
}
"""Those that `isolation` parses, with the name of each one's reader."""

ROW_FORMATS = (".jsonl", ".ndjson")
"""The formats with one document to a line."""
