"""Rank the layers by the harm that their quantization does.

    python scripts/calibrate_mixfp.py --weights mxfp4 --data train.txt

This is `qat calibrate mixfp`; --help lists the flags.
"""

import sys

import qat

if __name__ == "__main__":
    sys.exit(qat.main(["calibrate", "mixfp", *sys.argv[1:]]))
