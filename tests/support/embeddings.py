"""A deterministic fake embedding model."""

import zlib

from langchain_core.embeddings import Embeddings

SYNONYM_GROUPS = [("cat", "猫"), ("dog", "狗"), ("fish", "鱼")]


def embed_text(text):
    return [
        *(float(any(word in text for word in words)) for words in SYNONYM_GROUPS),
        0.1 + zlib.crc32(text.encode()) % 9 / 100,
    ]


class FakeEmbeddings(Embeddings):
    """Embeds a text with one dimension per entry of `SYNONYM_GROUPS`, plus a checksum dimension."""

    def __init__(self):
        self.embedded = []

    def embed_documents(self, texts):
        self.embedded += texts
        return list(map(embed_text, texts))

    def embed_query(self, text):
        return embed_text(text)
