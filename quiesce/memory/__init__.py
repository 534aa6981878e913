"""Per-user long-term memory: extraction, storage and recall of facts and experience."""
