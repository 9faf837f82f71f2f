"""Quantize a causal language model, and recover the accuracy that rounding loses.

    accelerate launch recipes/llama_qat.py --weights nvfp4 --inputs nvfp4

This is `qat train`; --help lists the flags.
"""

import sys

import qat

if __name__ == "__main__":
    sys.exit(qat.main(["train", *sys.argv[1:]]))
