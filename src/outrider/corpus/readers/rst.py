"""reStructuredText, by docutils. Sphinx's own roles and directives give their text."""

import re
from dataclasses import replace
from typing import Any, ClassVar

from docutils import nodes
from docutils.core import publish_parts
from docutils.parsers.rst import Directive, directives, languages, roles

from outrider.corpus.readers.content import HIDDEN_TEXT, INCLUDES, Content, decode
from outrider.corpus.readers.html import html_content

_SETTINGS = {
    "_disable_config": True,
    "file_insertion_enabled": False,
    "report_level": 3,
    "warning_stream": False,
    "halt_level": 5,
    "doctitle_xform": False,
    "docinfo_xform": False,
    "initial_header_level": 1,
    "syntax_highlight": "none",
    "math_output": "MathML",
    "embed_stylesheet": False,
    "stylesheet_path": "",
    "line_length_limit": 10**6,
}
# A faulty block gives its source, without the complaint. Authors strike text by roles of their own.
_STYLES = ".system-message > p, .system-messages {display:none} .strike, .del {text-decoration:line-through}"
_DIRECTIVE = re.compile(r"(?m)^\s*\.\. +(?:\|[^|\n]+\| +)?([\w:.+-]+?) ?::(?!\S)")
_ROLE = re.compile(r":([A-Za-z][\w.+-]*(?::[\w.+-]+)?):`")
_LISTINGS = {"code", "code-block", "sourcecode", "doctest", "testcode", "testoutput", "productionlist"}
_UNSEEN = {"toctree", "index", "highlight", "currentmodule", "module", "testsetup", "testcleanup"}
_UNSEEN |= {"tabularcolumns", "contents", "todo"}
_INCLUDING = re.compile(r"(?m)^\s*(?:\.\. +(?:include|literalinclude|auto\w+)::|:file: )")
_CAPTIONS = {"versionadded": "Added in version", "versionchanged": "Changed in version"}
_CAPTIONS |= {"deprecated": "Deprecated since version", "seealso": "See also"}
_OPTION = re.compile(r":[\w-]+:(?: |$)")
_SHOWN_OPTION = re.compile(r":(?:caption|(default|value|type)): +(.+)")


class _Sphinx(Directive):
    """Takes a directive's first line and options as part of its content, whatever they are."""

    has_content: ClassVar[bool] = True

    def run(self) -> list[nodes.Node]:
        name, lines = self.name.lower(), self.content
        first = self.block_text.partition("\n")[0].partition("::")[2].strip()
        start = int(bool(first))
        while start < len(lines) and _OPTION.match(lines[start]) and self._follows_head(start + (not first)):
            start += 1
        if name in _UNSEEN:
            return []
        shown = [] if name in _LISTINGS else [f"{_CAPTIONS.get(name, '')} {first}"]
        for option in filter(None, map(_SHOWN_OPTION.match, lines[:start])):
            shown.append(f"{option[1]}: {option[2]}" if option[1] else option[2])
        box = nodes.container()
        box += [nodes.paragraph("", "", *self.state.inline_text(text, 0)[0]) for text in shown]
        if name in _LISTINGS:
            box += nodes.literal_block(text="\n".join(lines[start:]))
        else:
            self.state.nested_parse(lines[start:], self.content_offset, box)
        return [box]

    def _follows_head(self, line: int) -> bool:
        """After a blank line, `:param x:` is content and no option."""
        return all(text.strip() for text in self.block_text.split("\n")[: line + 1])


def _role(name: str, raw: str, text: str, *_: Any, **__: Any) -> tuple[list[nodes.Node], list[Any]]:
    text = nodes.unescape(text)
    shown = re.sub(r"(?<=\S)\s+<[^<>]*>$", "", text)
    shown = shown.rpartition(".")[2] if shown.startswith("~") else shown.lstrip("!")
    return [nodes.inline(raw, shown, classes=[name])], []


def read_rst(data: bytes) -> Content:
    source, known = decode(data), languages.get_language("en")
    assert known is not None
    for name in {name.lower() for name in _DIRECTIVE.findall(source)}:
        if name not in known.directives or name in _LISTINGS | _UNSEEN:
            directives.register_directive(name, _Sphinx)
    for name in {name.lower() for name in _ROLE.findall(source)} - set(known.roles):
        roles.register_local_role(name, _role)  # type: ignore[arg-type]
    body = publish_parts(source, writer="html5", settings_overrides=_SETTINGS)["body"]
    content = html_content(f"<style>{_STYLES}</style>{body}")
    # The hidden text is docutils' own complaints.
    content = replace(content, warnings=tuple(each for each in content.warnings if each != HIDDEN_TEXT))
    return content.warning(INCLUDES) if _INCLUDING.search(source) else content
