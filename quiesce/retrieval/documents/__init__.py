"""The index behind `search_documents`."""
