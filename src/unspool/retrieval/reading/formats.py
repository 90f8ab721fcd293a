"""Tell a file's format, and read it. Text, HTML and mail are read here."""

import codecs
import html
import os
import re
from contextlib import suppress
from typing import Any

from unspool._utils import files
from unspool.errors import InputError
from unspool.retrieval.document import Document
from unspool.retrieval.reading import office, pdf
from unspool.retrieval.reading.markup import RAISED, joined

_STARTS = {
    "PDF": rb"(\xef\xbb\xbf)?\s*%PDF-\d",
    "office": rb"PK\x03\x04|\xd0\xcf\x11\xe0|\{\\rtf",
    "HTML": rb"(?is)(\xef\xbb\xbf)?\s*(<\?xml.*?>\s*)?<(!doctype html|html)",
    "mail": rb"From \S+ .*\d:\d\d.*\n[\w-]+: |(Return-Path: <|Delivered-To: \S+@|Received: (from|by) |MIME-Version: 1)",
}
_SUFFIXES = {".pdf": "PDF"} | dict.fromkeys((".html", ".htm", ".xhtml"), "HTML")
_SUFFIXES |= dict.fromkeys((".eml", ".mbox", ".mht", ".mhtml"), "mail")
_SUFFIXES |= dict.fromkeys((".docx", ".xlsx", ".pptx", ".odt", ".ods", ".odp", ".epub"), "office")
_NOT_TEXT = {
    rb"\x89PNG|\xff\xd8\xff|GIF8[79]a|II\*\0|MM\0\*|RIFF....WEBP|....ftyp(hei|avif)": (
        "a picture. Pass it as an image, or run OCR on it"
    ),
    rb"\x1f\x8b|7z\xbc\xaf|Rar!\x1a|\xfd7zXZ|BZh\d1AY": "an archive. Unpack it first",
    rb"ID3[\2-\4]|\xff[\xfb\xf3\xf2]|OggS\0|fLaC[\0\x80]|RIFF....(WAVE|AVI )|\0...ftyp|\x1a\x45\xdf\xa3": (
        "a recording or a film. Attach its transcript"
    ),
    rb".{60}BOOKMOBI": "a Kindle book. Convert it to EPUB, as with Calibre",
}
_MOST_NESTED = 8  # mail within mail


def kind_of(data: bytes, name: str) -> str:
    found = (kind for kind, start in _STARTS.items() if re.match(start, data[:1024]))
    return next(found, _SUFFIXES.get(os.path.splitext(name)[1].lower(), "text"))


def read(kind: str, data: bytes, name: str, depth: int = 0) -> Document:
    if not data or data.isspace():
        raise InputError(f"{name} is empty. Check that it is the right file.")
    try:
        readers = {"text": _text, "PDF": pdf.read, "office": office.read, "HTML": _html}
        document = _mail(data, name, depth) if kind == "mail" else readers[kind](data, name)
    except InputError:
        raise
    except Exception as error:  # the libraries raise many kinds
        raise InputError(f"{name} cannot be read as {kind} ({error!s:.200}). Save or fetch it again.") from None
    if not document.text or document.text.isspace():
        scanned = " If it is scanned, run OCR on it first, as with ocrmypdf." * (kind in ("PDF", "office"))
        raise InputError(f"{name} holds no text.{scanned}")
    return document


def check_is_text(start: bytes, name: str) -> None:
    """From a file's first bytes."""
    for pattern, what in _NOT_TEXT.items():
        if re.match(pattern, start, re.DOTALL):
            raise InputError(f"{name} is {what}.")
    if (
        b"\0" in start
        and len(re.findall("[\0-\6]", start.decode(files.encoding_of(start), "replace"))) > len(start) / 100
    ):
        raise InputError(f"{name} is neither text nor a format that can be read. Save it as text, PDF or .docx.")


def _text(data: bytes, name: str) -> Document:
    check_is_text(data[: 2**13], name)
    return Document(name, files.decode(data, name).replace("\0", ""))


def _html(data: bytes, name: str) -> Document:
    try:
        text = files.decode(data, name)
    except InputError:
        text = _in_declared_encoding(data)
    title = re.search(r"(?i)<title>([^<]*)</title>", text[: 2**14])
    body, named = _from_html(text), " ".join(html.unescape(title[1]).split()) if title else ""
    return joined(name, [("", body if named in body else f"{named}\n\n{body}")])


def _in_declared_encoding(page: bytes) -> str:
    """As in browsers, it is Windows-1252 where the page names none that is known, or names Latin-1 or ASCII."""
    declared = re.search(rb"(?i)(?:charset|encoding)\s*=\s*[\"']?([\w-]+)", page[: 2**14])
    with suppress(LookupError):
        if declared and (encoding := codecs.lookup(declared[1].decode()).name) not in ("iso8859-1", "ascii"):
            return page.decode(encoding, "replace")
    return page.decode("cp1252", "replace")


class _Fields:
    """A visitor for html-to-markdown, which would leave out what a form's fields hold."""

    def visit_input(self, _: Any, kind: str, name: str | None, value: str | None) -> dict[str, str]:
        is_shown = value and kind not in ("hidden", "password", "checkbox", "radio")
        return {"type": "custom", "output": f" {value} "} if is_shown else {"type": "continue"}


def _from_html(text: str) -> str:
    import html_to_markdown as library

    options = library.ConversionOptions(
        sup_symbol=RAISED,
        strip_tags=["a", "b", "strong", "i", "em"],
        compact_tables=True,
        extract_metadata=False,
        skip_images=True,
        preprocessing=library.PreprocessingOptions(enabled=False),
    )
    text = re.sub(r"(?is)(<(pre|script|style)\b.*?(?:</\2|\Z))|[ \t]*\n\s*", lambda found: found[1] or " ", text)
    return library.convert(text, options, _Fields()).content or ""  # type: ignore[arg-type]


def _mail(data: bytes, name: str, depth: int) -> Document:
    """One message, or a mailbox. Attachments are read too."""
    import email.policy

    if depth > _MOST_NESTED:
        raise InputError(f"{name} is nested in more than {_MOST_NESTED} messages, which is the limit.")
    data, parts, warnings = data.removeprefix(codecs.BOM_UTF8).lstrip(), [], list[str]()
    messages = re.split(rb"(?m)^From \S+ .*\d:\d\d.*\n", data)[1:] if data.startswith(b"From ") else []
    for number, raw in enumerate(messages or [data], 1):
        message: Any = email.message_from_bytes(raw, policy=email.policy.default)
        place = f"mail {number}" if messages else ""
        lines = [f"# {message['Subject']}\n"] if message["Subject"] else []
        lines += [f"{key}: {message[key]}" for key in ("From", "To", "Cc", "Date") if message[key]]
        parts.append((place, "\n".join([*lines, "", *_bodies(message)]).replace("\r\n", "\n")))
        for part in _attachments(message):
            own = part.get_filename() or "without a name"
            is_mail = part.is_multipart()
            content = part.get_payload(0).as_bytes() if is_mail else part.get_payload(decode=True)
            if part.get_content_maintype() == "text" and part.get_content_charset():
                content = _decoded(part).encode()
            try:
                found = read(
                    "mail" if is_mail else kind_of(content, own), content, f"{name}: attachment {own}", depth + 1
                )
            except InputError as error:
                warnings.append(str(error))
            else:
                parts.append((f"{place}, attachment {own}".removeprefix(", "), found.text))
                warnings += found.warnings
    return joined(name, parts, warnings)


def _bodies(part: Any) -> list[str]:
    """Of alternatives, the richest one."""
    if part.get_content_maintype() == "multipart":
        found = [texts for inner in part.iter_parts() if any(map(str.strip, texts := _bodies(inner)))]
        return [
            text for texts in (found[-1:] if part.get_content_subtype() == "alternative" else found) for text in texts
        ]
    if not _is_body(part):
        return []
    return [_from_html(_decoded(part)) if part.get_content_subtype() == "html" else _decoded(part)]


def _attachments(part: Any) -> list[Any]:
    """Without what only adorns the body, such as a logo, and without signatures."""
    if part.get_content_maintype() == "multipart":
        parts = [] if part.get_content_subtype() in ("related", "alternative") else part.iter_parts()
        return [found for inner in parts for found in _attachments(inner)]
    return [] if _is_body(part) or part.get_content_subtype().endswith("-signature") else [part]


def _is_body(part: Any) -> bool:
    return part.get_content_type() in ("text/plain", "text/html") and not part.is_attachment()


def _decoded(part: Any) -> str:
    content: bytes = part.get_payload(decode=True)
    with suppress(LookupError):
        return content.decode(part.get_content_charset("utf-8").replace("us-ascii", "utf-8"), "replace")
    return content.decode(errors="replace")
