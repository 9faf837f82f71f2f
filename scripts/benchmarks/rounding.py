"""Plain rounding on the reference measurement, beside what outside implementations give.

python scripts/benchmarks/rounding.py wiki.test.raw
"""

import argparse

from common import float_model, windows

import qat
from qat import LayerSpec
from qat.conversion.modes import sharing_copy
from qat.pipeline.evaluator import Evaluator

# These are the KLs from torchao 0.18, HiFloat4's quant_cy and torch.topk.
OUTSIDE_KL = {
    LayerSpec("int4g32:fp32"): 0.290,
    LayerSpec("int3g64:fp32"): 2.117,
    LayerSpec("mxfp4"): 0.536,
    LayerSpec("nvfp4"): 0.213,
    LayerSpec("hif4"): 0.199,
    LayerSpec("mxfp4", "mxfp4"): 1.627,
    LayerSpec("nvfp4", "nvfp4"): 0.381,
    LayerSpec("hif4", "hif4"): 0.422,
    LayerSpec(sparsity=0.4): 0.201,
    LayerSpec(sparsity=0.5): 0.544,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test")
    args = parser.parse_args()
    reference = float_model()
    evaluator = Evaluator(reference, windows(args.test, 512, 16))
    print(f"{'float':32} perplexity {evaluator.score().perplexity:6.2f}", flush=True)
    for spec, outside in OUTSIDE_KL.items():
        model = sharing_copy(reference)
        qat.prepare(model, spec, share_scales=False)
        metrics = evaluator.score(model)
        figures = (
            f"perplexity {metrics.perplexity:6.2f}  KL {metrics.kl:.3f}  outside {outside:.3f}"
        )
        print(f"{spec!s:32} {figures}", flush=True)


if __name__ == "__main__":
    main()
