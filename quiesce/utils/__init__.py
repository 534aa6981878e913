"""Utilities that do not depend on runs."""
