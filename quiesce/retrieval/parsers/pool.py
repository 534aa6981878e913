"""The process pool that converts pages and files to Markdown. It isolates parsers, which can hang or crash."""

import os

from quiesce.utils.process_pool import ProcessPool

PAGE_SECONDS, DOCUMENT_SECONDS = 20, 120
FILE_EXTENSIONS = (".md", ".markdown", ".txt", ".text", ".rst", ".html", ".htm", ".pdf", ".docx")

parser_pool = ProcessPool(
    "quiesce.retrieval.parsers.formats", max_workers=min(4, 1 + (os.cpu_count() or 1)), idle_seconds=60, memory=2**31
)
