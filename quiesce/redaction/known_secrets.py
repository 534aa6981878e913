"""Searches text for known secrets, in time independent of the number of secrets."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from urllib.parse import quote

from quiesce.redaction import credentials
from quiesce.utils.text import replace_surrogates

SCRUBBED_MARKER = "[secret]"
MIN_SUBSTRING_LENGTH = 6  # a shorter secret, such as a PIN, matches only the entire text
_MAX_LINEAR_SEARCH_COUNT = 200  # up to this count, one search per variant is faster than a lookup per offset
_WORD, _SPACE = re.compile(rf"\S{{{MIN_SUBSTRING_LENGTH},}}"), re.compile(r"\s")
_MIN_IN_WORD_LENGTH = 12  # a shorter secret must not match inside a word


class KnownSecrets:
    def __init__(self, values: Iterable[str] = ()) -> None:
        self._variants: set[str] = set()
        self._variants_with_whitespace: set[str] = set()
        self._lengths_by_prefix: dict[str, set[int]] = defaultdict(set)
        for value in values:
            self.add(value)

    def add(self, value: str) -> None:
        # HTTP clients differ in which characters they percent-encode.
        escaped = (quote(value, safe=safe, errors="replace") for safe in ("", "/", "/?:@!$'()*,"))
        for variant in () if value in self._variants else {value, *escaped}:
            self._variants.add(variant)
            self._variants_with_whitespace.update([variant] if _SPACE.search(variant) else ())
            self._lengths_by_prefix[variant[:MIN_SUBSTRING_LENGTH]].add(len(variant))

    def find_spans(self, text: str) -> list[tuple[int, int]]:
        if text in self._variants:
            return [(0, len(text))]
        return [
            (start, end)
            for start, end in self._find_occurrences(text)
            if end - start >= _MIN_IN_WORD_LENGTH
            or not (_is_word_character(text[start - 1 : start]) or _is_word_character(text[end : end + 1]))
        ]

    def scrub_text(self, text: str) -> str:
        """Irreversibly replace the known secrets and any detected credentials in `text`."""
        return replace_surrogates(
            replace_spans(
                text, [*credentials.find_credentials(text), *self.find_spans(text)], lambda value: SCRUBBED_MARKER
            )
        )

    def _find_in_word(self, word: str) -> Iterator[tuple[int, int]]:
        for offset in range(len(word) - MIN_SUBSTRING_LENGTH + 1):
            for length in self._lengths_by_prefix.get(word[offset : offset + MIN_SUBSTRING_LENGTH], ()):
                if offset + length <= len(word) and word[offset : offset + length] in self._variants:
                    yield offset, offset + length

    def _find_occurrences(self, text: str) -> Iterator[tuple[int, int]]:
        use_prefix_index = len(self._variants) > _MAX_LINEAR_SEARCH_COUNT
        spans_by_word: dict[str, list[tuple[int, int]]] = {}  # cached, because words repeat
        for word in _WORD.finditer(text) if use_prefix_index else ():
            if (spans := spans_by_word.get(word[0])) is None:
                spans = spans_by_word[word[0]] = list(self._find_in_word(word[0]))
            for start, end in spans:
                yield word.start() + start, word.start() + end
        for variant in self._variants_with_whitespace if use_prefix_index else self._variants:
            offset = text.find(variant) if len(variant) >= MIN_SUBSTRING_LENGTH else -1
            while offset >= 0:
                yield offset, offset + len(variant)
                offset = text.find(variant, offset + len(variant))


def replace_spans(text: str, spans: list[tuple[int, int]], replace: Callable[[str], str]) -> str:
    """Replace each of `spans` in `text` with the result of `replace`.

    Spans may overlap. Placeholders are treated as spans too, so that no part of one is matched as a secret.
    """
    parts, position = [], 0
    placeholders = (match.span() for match in credentials.PLACEHOLDER.finditer(text))
    for start, end in sorted([*spans, *placeholders], key=lambda span: (span[0], -span[1])):
        if end > position:
            parts += [text[position:start], replace(text[max(start, position) : end])]
            position = end
    return "".join([*parts, text[position:]])


def _is_word_character(character: str) -> bool:
    return character.isascii() and character.isalnum()
