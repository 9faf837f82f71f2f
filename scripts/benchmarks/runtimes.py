"""Exports of SmolLM2-135M in the programs that serve them.

    python scripts/benchmarks/runtimes.py wiki.valid.raw wiki.test.raw

Each model first takes a few distillation steps. llama.cpp must be on the PATH.
"""

import argparse
import copy
import math
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from common import MODEL, float_model, windows
from safetensors.torch import load_file, save_file
from torch.nn.functional import cross_entropy
from transformers import AutoTokenizer

import qat
from qat import LayerSpec
from qat.conversion.modes import quantized_layers
from qat.exporters import exporting
from qat.exporters.gguf import llama_cpp

COMPRESSED = {
    **{name: LayerSpec(name) for name in ("int4g32", "mxfp4", "nvfp4", "fp8")},
    "mixed": qat.Plan(
        [
            ("mlp", LayerSpec("nvfp4")),
            ("o_proj", LayerSpec("fp8")),
            ("self_attn", LayerSpec("int4g32")),
        ]
    ),
    **{f"{name} with inputs": LayerSpec(name, name) for name in ("mxfp4", "nvfp4")},
}
GGUF = {name: LayerSpec(name) for name in ("q4_0", "q8_0", "mxfp4", "nvfp4")} | {"q4_k_m": "q4_k_m"}
# This process never imports qat.
STOCK = """
import pathlib, sys, torch, transformers
from safetensors.torch import load_file, save_file
root = pathlib.Path(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(root / "model")
with torch.no_grad():
    found = {"logits": model(load_file(root / "ids")["ids"]).logits}
found |= {k: v for k, v in model.state_dict().items() if k.endswith("proj.weight")}
save_file(found, root / "found")
"""


def trained(teacher: Any, plan: Any, target: str, batches: list[torch.Tensor]) -> Any:
    model = copy.deepcopy(teacher)
    qat.prepare(model, plan)
    exporting.adapt(model, target, share_scales=True)
    qat.calibrate_inputs(model, batches)
    optimizer = torch.optim.SGD(model.model.layers.parameters(), 1e-3)
    for batch in batches:
        qat.lm_loss(model, batch, teacher).backward()
        optimizer.step()
        model.zero_grad()
    return model


def kl(logits: torch.Tensor, expected: torch.Tensor) -> float:
    p, q = (t.float().log_softmax(-1) for t in (expected, logits))
    return float((p.exp() * (p - q)).sum(-1).mean())


@torch.no_grad()
def in_transformers(
    label: str, model: Any, ids: torch.Tensor, expected: torch.Tensor, root: Path
) -> None:
    done = qat.export(model, root / "model", "compressed-tensors", overwrite=True)
    save_file({"ids": ids}, root / "ids")
    subprocess.run([sys.executable, "-c", STOCK, root], check=True, capture_output=True)
    found = load_file(root / "found")
    ours = {
        f"{n}.weight": layer.rounded().bfloat16() for n, layer in quantized_layers(model).items()
    }
    equal = all(found[name].equal(weight) for name, weight in ours.items())
    line = f"{label:18} {done.nbytes / 1e6:5.1f} MB  weights equal: {equal}"
    if "inputs" in label:
        line += (
            f"  KL {kl(found['logits'], expected):.4f}, ours {kl(model(ids).logits, expected):.4f}"
        )
    else:
        plain = type(model).from_pretrained(MODEL, dtype=torch.bfloat16)
        plain.load_state_dict(model.state_dict() | ours, strict=False)
        line += f"  logits equal: {plain(ids).logits.equal(found['logits'])}"
    print(line, flush=True)


@torch.no_grad()
def in_llama_cpp(label: str, model: Any, texts: list[str], root: Path) -> None:
    """With its quantized kernels, on every position of each text."""
    done = qat.export(model, root / "m.gguf", "gguf", overwrite=True)
    found = []
    for ids, theirs in (llama_cpp.logits(done.path, text) for text in texts):
        ours = model(ids[None]).logits[0]
        losses = [float(cross_entropy(logits[:-1], ids[1:])) for logits in (theirs, ours)]
        found.append([*losses, kl(theirs, ours)])
    there, here, apart = torch.tensor(found).mean(0).tolist()
    print(
        f"{label:8} {done.nbytes / 1e6:5.1f} MB  perplexity {math.exp(there):.3f}, ours "
        f"{math.exp(here):.3f} ({math.expm1(there - here):+.2%})  KL to ours {apart:.4f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--only", nargs="*", default=["packed", "compressed-tensors", "gguf"])
    args = parser.parse_args()
    teacher, batches = float_model().cpu(), windows(args.train, 64, 2)
    ids = torch.cat(windows(args.test, 256, 4))
    texts = AutoTokenizer.from_pretrained(MODEL).batch_decode(ids)
    with torch.no_grad():
        expected = teacher(ids).logits
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        if "packed" in args.only:
            model = trained(teacher, LayerSpec("hif4"), "packed", batches)
            print(qat.export(model, root / "packed"))
            print(
                "logits equal:",
                qat.load(root / "packed")(ids[:1]).logits.equal(model(ids[:1]).logits),
            )
        for label, plan in COMPRESSED.items() if "compressed-tensors" in args.only else ():
            in_transformers(
                label, trained(teacher, plan, "compressed-tensors", batches), ids, expected, root
            )
        for label, plan in GGUF.items() if "gguf" in args.only else ():
            in_llama_cpp(label, trained(teacher, plan, "gguf", batches), texts, root)


if __name__ == "__main__":
    main()
