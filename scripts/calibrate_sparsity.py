"""Find the per-layer sparsity that reaches a target with the least harm.

    python scripts/calibrate_sparsity.py --target 0.5 --data train.txt

This is `qat calibrate sparsity`; --help lists the flags.
"""

import sys

import qat

if __name__ == "__main__":
    sys.exit(qat.main(["calibrate", "sparsity", *sys.argv[1:]]))
