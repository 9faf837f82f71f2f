"""Measure perplexity, KL and top-1 agreement, with each weight quantized once.

    python scripts/fast_forward_eval.py runs/my-run

This is `qat eval`; --help lists the flags.
"""

import sys

import qat

if __name__ == "__main__":
    sys.exit(qat.main(["eval", *sys.argv[1:]]))
