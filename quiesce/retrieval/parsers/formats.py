"""Conversion of file and response bytes to text. These functions run in the parser process pool."""

import io
import json
import re
from pathlib import Path

import charset_normalizer
from w3lib.encoding import html_to_unicode

from quiesce.errors import ToolError, require_extra
from quiesce.redaction.known_secrets import KnownSecrets
from quiesce.retrieval.parsers import chunks, pages
from quiesce.retrieval.tokenizer import hash_terms
from quiesce.utils.text import decode_text, normalize_newlines, replace_surrogates

MAX_DOCUMENT_BYTES = 50_000_000
MAX_PAGE_CHARACTERS = 5_000_000


def _decode_body(content_type: str, body: bytes) -> str:
    """Decode `body` by its byte order mark, `content_type` or declared charset, or else by charset detection."""
    return html_to_unicode(
        content_type, body, auto_detect_fun=lambda data: charset_normalizer.detect(data)["encoding"]
    )[1]


def _parse_pdf(data: bytes) -> tuple[str, list[str]]:
    require_extra("documents", "pypdfium2", "Reading PDF")
    import pypdfium2

    try:
        with pypdfium2.PdfDocument(data) as pdf:
            texts = [page.get_textpage().get_text_bounded() for page in pdf]
            title = pdf.get_metadata_value("Title")
    except pypdfium2.PdfiumError as error:
        is_encrypted = "password" in str(error).lower()
        raise ToolError("The PDF needs a password." if is_encrypted else "It is damaged, or is no PDF.") from None
    if not any(map(str.strip, texts)):
        raise ToolError("The PDF holds no text. It may be a scan.")
    return title, [text.replace("\r\n", "\n").replace("\x02", "").replace("\ufffe", "") for text in texts]


def _parse_docx(data: bytes) -> str:
    require_extra("documents", "mammoth", "Reading Word files")
    import mammoth

    if not data.startswith(b"PK"):
        raise ToolError("It has a password, or is no .docx file.")
    html = mammoth.convert_to_html(io.BytesIO(data), convert_image=lambda image: [], style_map="p.Title => h1:fresh")
    return pages.extract_page(html.value)[1]


def parse_page(url: str, content_type: str, body: bytes) -> dict[str, str]:
    kind, title = content_type.partition(";")[0].strip().lower(), ""
    is_untyped = kind in ("", "application/octet-stream", "binary/octet-stream")
    if kind == "application/pdf" or body.startswith(b"%PDF-"):
        title, texts = _parse_pdf(body)
        text = "\n\n".join(texts)
    elif kind.startswith("text/") or kind.endswith(("json", "xml", "javascript", "yaml")) or is_untyped:
        text = _decode_body(
            content_type if "json" not in kind or "charset" in content_type else "; charset=utf-8", body
        )
        if is_untyped and "\0" in text:
            raise ToolError("That is a binary file, not a page of text.")
        if "html" in kind or (is_untyped and "<html" in text[:1000].lower()):
            title, text = pages.extract_page(text, url)
        elif "json" in kind and "\\u" in text:
            text = _unescape_unicode(text)
    else:
        raise ToolError(f"That is {kind}, not a page of text.")
    if len(text) > MAX_PAGE_CHARACTERS:
        raise ToolError(f"It holds over {MAX_PAGE_CHARACTERS:,} characters.")
    return {"url": url, "title": title, "markdown": text.replace("\r\n", "\n")}


def _unescape_unicode(text: str) -> str:
    """Decode non-ASCII Unicode escapes in the JSON `text`, because models read literal characters better."""
    return re.sub(
        r"\\\\|(?:\\u(?!00[0-7])[0-9a-fA-F]{4})+",
        lambda match: match[0] if len(match[0]) == 2 else json.loads(f'"{match[0]}"'),
        text,
    )


def _chunk_file(path: Path, known_secrets: KnownSecrets) -> list[chunks.Chunk]:
    if path.stat().st_size > MAX_DOCUMENT_BYTES:
        raise ToolError(f"It is over {MAX_DOCUMENT_BYTES:,} bytes.")
    data, kind = path.read_bytes(), path.suffix.lower()
    if kind == ".pdf":
        texts = enumerate((known_secrets.scrub_text(text) for text in _parse_pdf(data)[1]), 1)
        return [chunk for page_number, text in texts for chunk in chunks.chunk_text(text, f"page {page_number}")]
    if kind == ".docx":
        text = _parse_docx(data)
    elif kind in (".html", ".htm"):
        text = pages.extract_page(_decode_body("", data))[1]
    else:
        try:
            text = normalize_newlines(decode_text(data))
        except UnicodeError:
            raise ToolError("It is not Unicode text. Save it as UTF-8.") from None
        if "\0" in text:
            raise ToolError("It is not text.")
    split_text = chunks.chunk_text if kind in (".txt", ".text", ".rst") else chunks.chunk_markdown
    return split_text(known_secrets.scrub_text(text))


def parse_document(path: Path, secrets: list[str]) -> list[tuple[str, str, bytes]]:
    """Return the section, text and terms of each passage in `path`. `secrets` are redacted, as passages are stored."""
    try:
        passages = _chunk_file(path, KnownSecrets(secrets))
    except OSError as error:
        raise ToolError(f"{error.strerror}.") from None
    return [
        (section, text, hash_terms(f"{replace_surrogates(path.stem)} {section} {text}")) for section, text in passages
    ]
