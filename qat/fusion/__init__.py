"""Faster building blocks, swapped into a model by declarative policies."""
