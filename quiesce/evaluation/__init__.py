"""Model evaluation with tasks that are scored by their effects."""
