"""One module for each file format. Each turns bytes into the same `Content`."""

from collections.abc import Callable
from functools import partial
from importlib import import_module

from outrider.core.errors import explain
from outrider.corpus.readers.content import (
    MAX_TEXT_CHARACTERS,
    TOO_DEEP,
    TOO_LONG,
    UNKNOWN_SIGNS,
    Content,
    UnreadableError,
)

_EXTENSIONS = {
    "pdf.read_pdf": ".pdf",
    "docx.read_docx": ".docx .docm .dotx",
    "pptx.read_pptx": ".pptx .pptm .ppsx",
    "xlsx.read_xlsx": ".xlsx .xlsm",
    "odf.read_odf": ".odt .ods .odp",
    "rtf.read_rtf": ".rtf",
    "html.read_html": ".html .htm .xhtml",
    "xml.read_xml": ".xml .akn",
    "epub.read_epub": ".epub",
    "mail.read_eml": ".eml",
    "mail.read_msg": ".msg",
    "mail.read_mbox": ".mbox",
    "tables.read_csv": ".csv .tsv",
    "rst.read_rst": ".rst",
    "asciidoc.read_asciidoc": ".adoc .asciidoc",
    "markdown.read_mdx": ".mdx",
    "markdown.read_markdown": ".md .markdown",
    "text.read_text": ".txt",
}
FORMATS = {suffix: reader for reader, suffixes in _EXTENSIONS.items() for suffix in suffixes.split()}
"""The formats with one document to a file: the name of each extension's reader."""


def read_format(reader: str, data: bytes, **options: object) -> Content:
    """A reader's libraries load when its first file comes."""
    module, name = reader.split(".")
    try:
        content: Content = getattr(import_module(f"{__name__}.{module}"), name)(data, **options)
    except (MemoryError, RecursionError):
        raise UnreadableError(TOO_DEEP) from None
    except (UnreadableError, ImportError):
        raise
    except Exception as error:  # Parsers fail in many ways on a damaged file.
        raise UnreadableError(f"it seems damaged ({explain(error)})") from error
    if sum(len(block.text) for block in content.blocks) > MAX_TEXT_CHARACTERS:
        raise UnreadableError(TOO_LONG)
    return content.warning(UNKNOWN_SIGNS) if any("\ufffd" in b.text for b in content.blocks) else content


READERS: dict[str, Callable[[bytes], Content]] = {
    suffix: partial(read_format, FORMATS[suffix]) for suffix in (".txt", ".md", ".markdown")
}
"""Those that are parsed in this process."""

ISOLATED_FORMATS = {suffix: reader for suffix, reader in FORMATS.items() if suffix not in READERS}
"""Those that `isolation` parses."""

ROW_FORMATS = (".jsonl", ".ndjson")
"""The formats with one document to a line."""

FORMAT_NAMES = (
    "PDF, .docx, .pptx, .xlsx, OpenDocument, RTF, HTML, XML, EPUB, e-mail, CSV, text, Markdown, "
    "reStructuredText, AsciiDoc or JSON Lines"
)

READING = 3
"""Rises when the same file would give other passages or search terms, so that `index` reads it again."""


def size_limit(suffix: str) -> int:
    """Give the most bytes that a file may have. Those that can hold pictures are mostly pictures."""
    return 20_000_000 if suffix in (".txt", ".csv", ".tsv", *ROW_FORMATS) else 200_000_000
