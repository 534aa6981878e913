"""Delegation to workers, which are child runs of the same graph."""
