"""Quantize an image classifier, and distil the float model into it.

    accelerate launch recipes/resnet_qat.py --model microsoft/resnet-50 --data photos/

This is `qat classify`; --help lists the flags.
"""

import sys

import qat

if __name__ == "__main__":
    sys.exit(qat.main(["classify", *sys.argv[1:]]))
