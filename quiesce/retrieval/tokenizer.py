"""Tokenization of English and Chinese text into search terms."""

import functools
import re
import unicodedata
import zlib
from array import array
from collections.abc import Iterator

from Stemmer import Stemmer

_CJK_RANGES = "\u3040-\u30ff\u3400-\u9fff"
_WORD = re.compile(rf"[A-Za-z]+|\d+|[{_CJK_RANGES}]+|[^\W\d_a-zA-Z{_CJK_RANGES}]+")
_CAMEL_CASE_PART = re.compile(r"[A-Z]{2,}s(?![a-z])|[A-Z]+(?![a-z])|[A-Z]?[a-z]+")
_ACCENT = re.compile("[\u0300-\u036f\u00ad\u200b]")
_STOP_WORDS = frozenset(
    re.findall(
        r"\w+",
        "a an and are as at be by can do for from how i in is it me my of on or please that the this to what with you",
    )
)


@functools.lru_cache(maxsize=200_000)
def _stem_word(word: str) -> list[str]:
    """Return the stems of `word` and its camel-case parts: "GitHub" gives git, hub and github."""
    forms = dict.fromkeys(map(str.lower, [*_CAMEL_CASE_PART.findall(word), word]))
    stemmer = Stemmer("english", 0)  # a stemmer is not thread-safe
    return [stemmer.stemWord(form) if len(form) < 40 else form for form in forms if form not in _STOP_WORDS]


def tokenize(text: str) -> Iterator[str]:
    """Yield the terms of `text`. Chinese yields unigrams and bigrams. Accents and full-width forms are normalized."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", _ACCENT.sub("", unicodedata.normalize("NFKD", text)))
    for word in _WORD.findall(text):
        if "\u3040" <= word[0] <= "\u9fff":
            yield from word
            yield from (word[index : index + 2] for index in range(len(word) - 1))
        else:
            yield from _stem_word(word)


def hash_terms(text: str) -> bytes:
    """Return the terms of `text` as packed 32-bit hashes, the input format of `PassageIndex`."""
    return array("I", [zlib.crc32(term.encode()) for term in tokenize(text)]).tobytes()
