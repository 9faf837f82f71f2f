"""Checks against outside code: `qat verify` and its runtimes, lm-eval, and the kernels."""
