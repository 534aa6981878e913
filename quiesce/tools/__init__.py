"""Tool definitions, argument validation, adapters and built-in tools."""
