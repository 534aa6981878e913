"""The local embedding model, which runs in a pool process."""

import functools
from typing import Any


@functools.cache
def _load_model(name: str) -> Any:
    from sentence_transformers import SentenceTransformer

    try:
        return SentenceTransformer(name, local_files_only=True)
    except OSError, ValueError:  # not yet downloaded
        return SentenceTransformer(name)


@functools.cache
def _get_default_thread_count() -> int:
    import torch

    return int(torch.get_num_threads())


def encode(name: str, texts: list[str], query: bool) -> Any:
    import torch

    model, thread_count = _load_model(name), _get_default_thread_count()
    # A query gains little from threads, and a search runs concurrently.
    torch.set_num_threads(1 if query else thread_count)
    return (model.encode_query if query else model.encode_document)(texts, batch_size=16, show_progress_bar=False)
