"""Markdown and MDX, as the text that a reader of the rendered page would see."""

import html
import re
from collections.abc import Iterator
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.token import Token
from mdit_py_plugins.admon import admon_plugin
from mdit_py_plugins.footnote import footnote_plugin
from mdit_py_plugins.tasklists import tasklists_plugin

from outrider.corpus.readers.content import MAX_TEXT_CHARACTERS, TOO_LONG, Content, UnreadableError, decode
from outrider.corpus.readers.html import html_content

_FRONT_MATTER = re.compile(r"\A---[ \t]*\r?\n((?:#[^\n]*\n)*+[\w-]+:.*?)\n---[ \t]*\r?\n", re.DOTALL)
_TITLE = re.compile(r"""(?m)^title:[ \t]*["']?(.*?)["']?[ \t\r]*$""")
_INLINE_PICTURE = re.compile(r"(?<=;base64,)[A-Za-z0-9+/=]+")
_OPENING_TAG = re.compile(r"<([A-Za-z][\w-]*)(?:\s[^<>]*)?(?<!/)>")
_NEVER_CLOSED = re.compile(r"(?:br|BR|hr|HR|wbr|p|li|dt|dd|td|th|tr|col|option)>|\w+\s[^<>]*=")
"""A tag that needs no end, or that has attributes with values."""
_CODE = r"(?P<code>^[ \t]*(?P<fence>`{3,}+|~{3,}+)(?s:.*?)(?:^[ \t]*(?P=fence)|\Z)|(?P<tick>`++).+?(?P=tick))"
_BOX = r"^[ \t]*:{3,}[ \t]*(?:\{?(?P<box>[\w-]+)\}?(?P<caption>.*))?\r?$"
_HEADING_ID = r"(?<=\s)\{#[\w-]+\}(?=\s*$)"
_EXPRESSION = r"\{(?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+\}"
_JSX = (
    r"^(?:import|export)\s(?:.+\n?)++|\{/\*(?s:.*?)(?:\*/\}|\Z)|</?>"
    r"""|\{\s*(?P<quote>["'])(?P<string>[^"'\n]*)(?P=quote)\s*\}"""
    rf"""|</?(?P<component>(?-i:[A-Z])[\w.]*+)(?P<props>(?:[^<>"'{{]|"[^"]*"|'[^']*'|{_EXPRESSION})*+)>"""
    rf"|(?P<style>\sstyle={_EXPRESSION})|(?P<className>\sclassName=)"
)
_EXTENSIONS = re.compile(f"{_CODE}|{_BOX}|{_HEADING_ID}", re.MULTILINE)
_MDX = re.compile(f"{_EXTENSIONS.pattern}|{_JSX}", re.MULTILINE)
_CAPTION = re.compile(r"""\b(?:title|label|summary|caption|description|header)=["']([^"']*)["']""")


def read_markdown(data: bytes) -> Content:
    return _read(data, is_mdx=False)


def read_mdx(data: bytes) -> Content:
    return _read(data, is_mdx=True)


def _read(data: bytes, is_mdx: bool) -> Content:
    source = _INLINE_PICTURE.sub("", decode(data)).replace("\r\n", "\n")
    if len(source) > MAX_TEXT_CHARACTERS:
        raise UnreadableError(TOO_LONG)
    head = ""
    # Left in its rules, front matter would parse as a heading.
    if front := _FRONT_MATTER.match(source):
        title = _TITLE.search(front[1])
        head = f"<title>{html.escape(title[1])}</title>" if title else ""
        head, source = f"{head}<p>{html.escape(front[1])}</p>", source[front.end() :]
    parser = _parser(is_mdx)
    found: dict[str, object] = {}
    tokens = parser.parse((_MDX if is_mdx else _EXTENSIONS).sub(_plain, source), found)
    closed = {name.lower() for name in re.findall(r"</([\w-]+)", source)}

    def spelled_out(tag: re.Match[str]) -> str:
        # A blank to fill, such as <Landlord Name>, is meant to be seen.
        is_markup = tag[1].lower() in closed or _NEVER_CLOSED.match(tag[0], 1)
        return tag[0] if is_markup else html.escape(tag[0])

    typed: dict[int, str] = {}
    for token in _every(tokens):
        if token.type in ("html_inline", "html_block"):
            token.content = _OPENING_TAG.sub(spelled_out, token.content)
        elif token.type == "ordered_list_open":
            typed.pop(token.level + 1, None)
        elif token.type == "list_item_open" and token.info != typed.setdefault(token.level, token.info):
            # A clause's number is what its author typed, unless all are typed alike to be counted.
            token.attrs.update({"value": token.info} if token.info else {})
        elif token.type == "inline":
            _keep_products(token.children or [])
    return html_content(head + parser.renderer.render(tokens, parser.options, found))


@cache
def _parser(is_mdx: bool) -> MarkdownIt:
    parser = MarkdownIt("commonmark", {"maxNesting": 100}).enable(["table", "strikethrough"])
    parser.use(footnote_plugin, inline=False, move_to_end=False).use(tasklists_plugin).use(admon_plugin)

    def label(token: Token) -> str:
        return html.escape(f"[^{token.meta['label']}]")

    parser.add_render_rule("footnote_ref", lambda _, tokens, at, *rest: label(tokens[at]))
    parser.add_render_rule(
        "footnote_reference_open", lambda _, tokens, at, *rest: f"<div>{label(tokens[at])}"
    )
    parser.add_render_rule("footnote_reference_close", lambda *_: "</div>")
    return parser.disable("code") if is_mdx else parser


def _keep_products(tokens: list[Token]) -> None:
    """Read as emphasis, 2*3*4 would be 234."""
    opened: list[int] = []
    for at, token in enumerate(tokens):
        if token.type == "em_open":
            opened.append(at)
        elif token.type == "em_close":
            ends = opened.pop(), at
            around = (
                tokens[end - 1].content[-1:] + tokens[end + 1].content[:1]
                for end in ends
                if 0 < end < len(tokens) - 1
            )
            if any(re.fullmatch(r"\d\w|\w\d", pair) for pair in around):
                for end in ends:
                    tokens[end] = Token("text", "", 0, content=token.markup)


def _every(tokens: list[Token]) -> Iterator[Token]:
    for token in tokens:
        yield token
        yield from token.children or []


def _plain(match: re.Match[str]) -> str:
    """Rewrite a site builder's own markup as Markdown."""
    found = match.groupdict()
    if found["box"]:
        return f"\n{found['caption'].strip(' []') or found['box'].title()}\n"
    if found.get("component"):
        return "".join(f"\n\n{caption}\n\n" for caption in _CAPTION.findall(found["props"]))
    if style := found.get("style"):
        rules = re.sub(r"[A-Z]", lambda capital: f"-{capital[0].lower()}", style.partition("=")[2])
        return ' style="' + re.sub("[{}\"']", "", rules).replace(",", ";") + '"'
    return found["code"] or found.get("string") or " class=" * bool(found.get("className"))
