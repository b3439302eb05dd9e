"""E-mail: who wrote to whom and when, the message as it shows, and then each attachment that has a reader."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from email import message_from_bytes, policy
from email.message import EmailMessage, MIMEPart
from pathlib import PurePosixPath

from outrider.corpus.readers import FORMATS, read_format
from outrider.corpus.readers.content import Block, Content, UnreadableError, decode
from outrider.corpus.readers.html import html_blocks, parse_html
from outrider.corpus.readers.paragraphs import plain_blocks

_HEADERS = "From", "To", "Cc", "Date"
_NEXT_MESSAGE = re.compile(rb"(?:\A|(?<=\n\n)|(?<=\n\r\n))From .*\d:\d\d.*\n")
_NOT_DOCUMENTS = ("application/pkcs7-signature", "application/x-pkcs7-signature", "application/pgp-signature")


def read_eml(data: bytes) -> Content:
    return _content([data.removeprefix(b"\xef\xbb\xbf")])


def read_mbox(data: bytes) -> Content:
    """A mailbox is one document, with a section for each message."""
    messages = [
        re.sub(rb"(?m)^>(>*From )", rb"\1", part) for part in _NEXT_MESSAGE.split(data) if part.strip()
    ]
    return replace(_content(messages), title="")


def read_msg(data: bytes) -> Content:
    from oxmsg import Message

    message, warnings = Message.load(data), set[str]()
    recipients = ", ".join(f"{each.name} <{each.email_address}>" for each in message.recipients)
    blocks = _head(message.subject, {"From": message.sender, "To": recipients, "Date": message.sent_date})
    blocks += _below(_body(message.html_body or message.body or "", bool(message.html_body), warnings))
    if not (message.html_body or message.body):
        warnings.add("its message is in no form that can be read: save it as .eml")
    for each in message.attachments:
        if not (each.mime_type or "").startswith("image/"):
            inside = each.file_bytes if each.attached_by_value else None
            blocks += _attachment(each.file_name or "with no name", inside or b"", warnings)
    return Content(blocks, message.subject, tuple(sorted(warnings)))


def _content(messages: Iterable[bytes]) -> Content:
    warnings: set[str] = set()
    parsed = (message_from_bytes(data, policy=policy.default) for data in messages)
    blocks = [block for message in parsed for block in _message(message, warnings)]
    return Content(blocks, blocks[0].text if blocks else "", tuple(sorted(warnings)))


def _message(message: EmailMessage, warnings: set[str]) -> list[Block]:
    head = _head(str(message.get("Subject", "")), {name: message.get(name) for name in _HEADERS})
    return head + list(_parts(message, warnings))


def _head(subject: str, headers: dict[str, object]) -> list[Block]:
    lines = [Block(f"{name}: {value}", columns="") for name, value in headers.items() if value]
    return [Block(subject or "(no subject)", 1), *lines] if subject or lines else []


def _parts(part: MIMEPart, warnings: set[str]) -> Iterator[Block]:
    kind, inner = part.get_content_type(), list(part.iter_parts())
    if kind == "message/rfc822":
        yield from _below(_message(part.get_content(), warnings))
    elif kind == "multipart/alternative":
        # The last is the richest, though it may be a calendar entry.
        shown = [p for p in inner if p.is_multipart() or p.get_content_subtype() in ("plain", "html")]
        for each in (shown or inner)[-1:]:
            yield from _parts(each, warnings)
    elif inner:
        for each in inner:
            yield from _parts(each, warnings)
    elif kind in ("text/plain", "text/html") and not part.is_attachment():
        yield from _below(_body(_text(part), kind == "text/html", warnings))
    elif kind not in _NOT_DOCUMENTS and (part.is_attachment() or not kind.startswith("image/")):
        yield from _attachment(part.get_filename() or f"of type {kind}", _bytes(part), warnings)


def _bytes(part: MIMEPart) -> bytes:
    data = part.get_payload(decode=True)
    return data if isinstance(data, bytes) else b""


def _text(part: MIMEPart) -> str:
    charset = part.get_content_charset("us-ascii")
    # Programs give these names to text that is in fact Windows-1252 or UTF-8.
    is_vague = charset in ("us-ascii", "iso-8859-1", "unknown-8bit")
    text = decode(_bytes(part)) if is_vague else str(part.get_content())
    return re.sub(r" \r?\n", "", text) if str(part.get_param("delsp")).lower() == "yes" else text


def _body(text: str, is_html: bool, warnings: set[str]) -> list[Block]:
    return html_blocks(parse_html(text), warnings) if is_html else plain_blocks(text)


def _attachment(name: str, data: bytes, warnings: set[str]) -> list[Block]:
    name, suffix = " ".join(name.split()), PurePosixPath(name).suffix.lower()
    try:
        if suffix not in FORMATS:
            raise UnreadableError("its format has no reader")
        content = read_format(FORMATS[suffix], data)
    except UnreadableError as error:
        warnings.add(f"its attachment {name} stays unread: {error}")
        return []
    warnings.update(f"in its attachment {name}: {reason}" for reason in content.warnings)
    return [Block(f"Attachment: {name}", 2), *_below(content.blocks, 2)]


def _below(blocks: list[Block], levels: int = 1) -> list[Block]:
    return [replace(b, heading_level=b.heading_level + levels) if b.heading_level else b for b in blocks]
