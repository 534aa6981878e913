"""Model context: prompt construction, summarization of older turns, and tool selection."""
