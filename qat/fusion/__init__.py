"""Swaps faster norms, attention and MLPs into a model, by policies that can be undone."""
