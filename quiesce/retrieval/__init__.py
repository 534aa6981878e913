"""Keyword and vector search, and the parsing and indexing of documents."""
