"""From a plan to a model with quantized layers, and back to a description of it."""
