"""Fused implementations of the reference quantizer."""
