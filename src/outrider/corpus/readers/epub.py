"""EPUB: its chapters in reading order, each as HTML with its style sheets."""

from outrider.corpus.readers.content import Block, Content, UnreadableError
from outrider.corpus.readers.html import decode_html, html_blocks, parse_html
from outrider.corpus.readers.linked_styles import with_styles
from outrider.corpus.readers.markup import Archive, attribute, beside


def read_epub(data: bytes) -> Content:
    archive = Archive(data, "an EPUB")
    name = attribute(archive.xml("META-INF/container.xml").find(".//{*}rootfile"), "full-path")
    if name not in archive.names:
        raise archive.damaged
    package = archive.xml(name)
    items = {item.get("id"): item for item in package.iter("{*}item")}
    locked = {
        beside("", e.get("URI", "")) for e in archive.xml("META-INF/encryption.xml").iterfind(".//*[@URI]")
    }
    blocks: list[Block] = []
    warnings: set[str] = set()
    for entry in package.iter("{*}itemref"):
        item = items.get(entry.get("idref"))
        chapter = beside(name, attribute(item, "href") or "")
        if chapter in locked:
            raise UnreadableError("it is encrypted: get a copy with no DRM")
        if chapter not in archive.names:
            warnings.add("some of its chapters are missing")
        elif "ml" in (attribute(item, "media-type") or "html"):
            blocks += _chapter(archive, chapter, warnings)
    return Content(blocks, package.findtext(".//{*}title") or "", tuple(sorted(warnings)))


def _chapter(archive: Archive, name: str, warnings: set[str]) -> list[Block]:
    page = with_styles(archive.read(name), lambda path: archive.read(beside(name, path)) or None)
    return html_blocks(parse_html(decode_html(page)), warnings)
