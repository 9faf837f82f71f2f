"""Plain rounding on the reference measurement, beside what outside implementations give.

python scripts/benchmarks/rounding.py wiki.test.raw
"""

import argparse

from common import float_model, windows

import qat
from qat import LayerSpec
from qat.conversion.modes import sharing_copy
from qat.pipeline.evaluator import Evaluator

# KL from torchao 0.18, HiFloat4's quant_cy and torch.topk.
OUTSIDE = {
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

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("test")
    reference = float_model()
    evaluator = Evaluator(reference, windows(parser.parse_args().test, 512, 16))
    print(f"{'float':32} perplexity {evaluator.score().perplexity:6.2f}", flush=True)
    for spec, outside in OUTSIDE.items():
        model = sharing_copy(reference)
        qat.prepare(model, spec, share_scales=False)
        found = evaluator.score(model)
        figures = f"perplexity {found.perplexity:6.2f}  KL {found.kl:.3f}  outside {outside:.3f}"
        print(f"{spec!s:32} {figures}", flush=True)
