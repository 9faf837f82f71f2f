"""Measurements of a model that set its scales, sparsity and formats."""
