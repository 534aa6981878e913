"""Persistent state: the database, runs and their ledgers, checkpoints and secrets."""
