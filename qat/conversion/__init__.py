"""Converts a model's layers to quantized ones by a plan, and describes the result as plain data."""
