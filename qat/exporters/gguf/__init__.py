"""GGUF, for llama.cpp and Ollama.

A file is `metadata` followed by `tensors`. `exporter` writes it, and `reading` checks it.
"""
