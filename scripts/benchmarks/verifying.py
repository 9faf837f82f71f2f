"""What `qat verify` finds for SmolLM2-135M, rounded to nearest: in a sound export, and in one whose
scales are doubled in one layer of the 210.

    python scripts/benchmarks/verifying.py wiki.valid.raw VLLM_PYTHON
"""

import argparse
import tempfile
from pathlib import Path

import torch
from common import float_model, windows

import qat
from qat import LayerSpec
from qat.exporters import exporting

# Each case is an export target, a plan and the runtime that opens the export.
CASES: list[tuple[str, LayerSpec | str, str]] = [
    ("packed", "w4a4", "transformers"),
    ("compressed-tensors", LayerSpec("int4g32"), "transformers"),
    ("compressed-tensors", "w4a4", "transformers"),
    ("vllm", LayerSpec("int4g32"), "vllm"),
    ("vllm", "w8a8", "vllm"),
    ("gguf", "q4_k_m", "llama.cpp"),
]


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("python")
    args = parser.parse_args()
    for target, plan, runtime in CASES:
        model = float_model().cpu()
        qat.prepare(model, plan)
        exporting.adapt(model, target, share_scales=True)
        qat.calibrate_inputs(model, windows(args.train, 256, 2))
        with tempfile.TemporaryDirectory() as folder:
            qat.save(model, Path(folder, "model"))
            qat.export(model, Path(folder, "sound"), target)
            model.model.layers[15].mlp.down_proj.weight *= 2
            qat.export(model, Path(folder, "damaged"), target)
            print(f"{target}, {plan}", flush=True)
            qat.main(["verify", folder, "--runtime", runtime, "--vllm-python", args.python])


if __name__ == "__main__":
    main()
