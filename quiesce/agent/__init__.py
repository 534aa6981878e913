"""The public API: `Agent`, `Run` and the `RunManager` that they delegate to."""
