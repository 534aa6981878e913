"""Splitting of a document into passages by structure: sections, then blocks, then lines and sentences."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from markdown_it import MarkdownIt

MAX_BYTES = 1800  # of UTF-8: about 300 words, or 600 Chinese characters
MAX_SEGMENT_BYTES = 500
_BLOCK_PARSER = MarkdownIt("commonmark", {"html": False}).enable("table").disable("inline")
_FRONT_MATTER = re.compile(r"\A---\n(?=\w+:)(.{0,5000}?\n)---\n", re.S)
_SEPARATORS = [
    re.compile(pattern) for pattern in (r"(?<=\n\n)", r"(?<=[.!?]\s)|(?<=[。！？；])", r"(?<=\n)", r"(?<=[\s，、])")
]


class Chunk(NamedTuple):
    section: str  # the heading path, or the page number
    text: str


def _count_bytes(text: str) -> int:
    return len(text.encode(errors="replace"))


def _pack_segments(segments: list[str], max_bytes: int, separators: list[re.Pattern[str]]) -> Iterator[str]:
    """Merge adjacent `segments` up to `max_bytes`. An oversized segment is split by each of `separators` in order."""
    buffer: list[str] = []
    buffer_size = 0
    for segment in segments:
        if (size := _count_bytes(segment)) <= max_bytes:
            parts = [segment]
        elif separators:
            parts = list(_pack_segments(separators[0].split(segment), max_bytes, separators[1:]))
        else:
            parts = [segment[offset : offset + max_bytes // 4] for offset in range(0, len(segment), max_bytes // 4)]
        for part in parts:
            size = size if len(parts) == 1 else _count_bytes(part)
            # Keep a short prefix with the following text.
            if buffer_size + size > max_bytes and buffer_size > max_bytes // 10:
                yield "".join(buffer)
                buffer, buffer_size = [], 0
            buffer.append(part)
            buffer_size += size
    yield "".join(buffer)


def chunk_text(text: str, section: str = "") -> list[Chunk]:
    return [Chunk(section, part.strip()) for part in _pack_segments([text], MAX_BYTES, _SEPARATORS) if part.strip()]


def split_segments(text: str) -> list[str]:
    """Split the passage `text` into segments that fit the input limit of a small embedding model."""
    return [segment for segment in _pack_segments([text], MAX_SEGMENT_BYTES, _SEPARATORS) if segment.strip()]


def _split_table(lines: list[str]) -> list[str]:
    """Split the table in `lines` into parts that each repeat the header."""
    header = "".join(lines[:2])
    max_bytes = max(MAX_BYTES - _count_bytes(header), MAX_BYTES // 2)
    parts = list(_pack_segments(lines[2:], max_bytes, _SEPARATORS))
    return [header + parts[0], *((header if _count_bytes(header) < max_bytes else "") + part for part in parts[1:])]


def chunk_markdown(text: str) -> list[Chunk]:
    text = _FRONT_MATTER.sub(r"\1\n", text)
    lines, tokens = re.findall(r"[^\n]*\n", text + "\n"), _BLOCK_PARSER.parse(text)
    starts = [(index, token.map[0]) for index, token in enumerate(tokens) if token.level == 0 and token.map]
    heading_path: dict[str, str] = {}
    sections: list[tuple[str, list[str]]] = [("", lines[: starts[0][1] if starts else None])]
    is_heading_only = False  # whether the last section contains only headings
    for (index, start), end in zip(starts, [*(line for _, line in starts[1:]), len(lines)], strict=False):
        token, block = tokens[index], lines[start:end]
        if is_heading := token.type == "heading_open":
            heading_path = {tag: name for tag, name in heading_path.items() if tag < token.tag}
            heading_path[token.tag] = tokens[index + 1].content[:200]
            sections.append((" > ".join(heading_path.values()), sections.pop()[1] if is_heading_only else []))
        sections[-1][1].extend(_split_table(block) if token.type == "table_open" else ["".join(block)])
        is_heading_only = is_heading
    parts = ((section, part) for section, blocks in sections for part in _pack_segments(blocks, MAX_BYTES, _SEPARATORS))
    return [Chunk(section, part.strip()) for section, part in parts if part.strip()]
