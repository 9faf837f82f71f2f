"""GGUF, for llama.cpp and Ollama.

A file is `metadata` followed by `tensors`. `exporter` writes it, and `reading` checks it.
`architectures` lists the families, each of which is declared in `families/`.
"""
