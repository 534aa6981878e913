"""Validating, approving and executing tool calls."""
