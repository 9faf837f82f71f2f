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
# This program runs an export in stock transformers, in a process that never imports qat.
STOCK = """
import pathlib, sys, torch, transformers
from safetensors.torch import load_file, save_file
root = pathlib.Path(sys.argv[1])
model = transformers.AutoModelForCausalLM.from_pretrained(root / "model")
with torch.no_grad():
    logits = model(load_file(root / "ids")["ids"]).logits
state = model.state_dict()
weights = {name: value for name, value in state.items() if name.endswith("proj.weight")}
save_file(weights | {"logits": logits}, root / "stock")
"""


def trained(teacher: Any, plan: Any, target: str, batches: list[torch.Tensor]) -> Any:
    """Return a quantized copy of `teacher`, after one distillation step on each batch."""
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


def kl(logits: torch.Tensor, reference_logits: torch.Tensor) -> float:
    log_p = reference_logits.float().log_softmax(-1)
    log_q = logits.float().log_softmax(-1)
    return float((log_p.exp() * (log_p - log_q)).sum(-1).mean())


def check_packed(model: Any, ids: torch.Tensor, root: Path) -> None:
    """Print whether a packed export, opened again, gives the model's logits."""
    print(qat.export(model, root / "packed"))
    logits = qat.load(root / "packed")(ids).logits
    print("logits equal:", logits.equal(model(ids).logits))


@torch.no_grad()
def check_in_transformers(
    label: str, model: Any, ids: torch.Tensor, float_logits: torch.Tensor, root: Path
) -> None:
    """Print whether stock transformers has the model's weights, and gives its logits or its KL."""
    exported = qat.export(model, root / "model", "compressed-tensors", overwrite=True)
    save_file({"ids": ids}, root / "ids")
    subprocess.run([sys.executable, "-c", STOCK, root], check=True, capture_output=True)
    stock = load_file(root / "stock")
    weights = {
        f"{name}.weight": layer.rounded().bfloat16()
        for name, layer in quantized_layers(model).items()
    }
    are_equal = all(stock[name].equal(weight) for name, weight in weights.items())
    line = f"{label:18} {exported.nbytes / 1e6:5.1f} MB  weights equal: {are_equal}"
    if "inputs" in label:
        stock_kl = kl(stock["logits"], float_logits)
        line += f"  KL {stock_kl:.4f}, ours {kl(model(ids).logits, float_logits):.4f}"
    else:
        plain = type(model).from_pretrained(MODEL, dtype=torch.bfloat16)
        plain.load_state_dict(model.state_dict() | weights, strict=False)
        line += f"  logits equal: {plain(ids).logits.equal(stock['logits'])}"
    print(line, flush=True)


@torch.no_grad()
def check_in_llama_cpp(label: str, model: Any, texts: list[str], root: Path) -> None:
    """Compare llama.cpp's quantized kernels with the model, on every position of each text."""
    exported = qat.export(model, root / "m.gguf", "gguf", overwrite=True)
    rows = []
    for text in texts:
        ids, served_logits = llama_cpp.logits(exported.path, text)
        logits = model(ids[None]).logits[0]
        served_loss = float(cross_entropy(served_logits[:-1], ids[1:]))
        loss = float(cross_entropy(logits[:-1], ids[1:]))
        rows.append([served_loss, loss, kl(served_logits, logits)])
    served_loss, loss, mean_kl = torch.tensor(rows).mean(0).tolist()
    print(
        f"{label:8} {exported.nbytes / 1e6:5.1f} MB  perplexity {math.exp(served_loss):.3f}, ours "
        f"{math.exp(loss):.3f} ({math.expm1(served_loss - loss):+.2%})  KL to ours {mean_kl:.4f}",
        flush=True,
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--only", nargs="*", default=["packed", "compressed-tensors", "gguf"])
    args = parser.parse_args()
    teacher = float_model().cpu()
    batches = windows(args.train, 64, 2)
    ids = torch.cat(windows(args.test, 256, 4))
    texts = AutoTokenizer.from_pretrained(MODEL).batch_decode(ids)
    with torch.no_grad():
        float_logits = teacher(ids).logits
    with tempfile.TemporaryDirectory() as folder:
        root = Path(folder)
        if "packed" in args.only:
            model = trained(teacher, LayerSpec("hif4"), "packed", batches)
            check_packed(model, ids[:1], root)
        if "compressed-tensors" in args.only:
            for label, spec in COMPRESSED.items():
                model = trained(teacher, spec, "compressed-tensors", batches)
                check_in_transformers(label, model, ids, float_logits, root)
        if "gguf" in args.only:
            for label, plan in GGUF.items():
                model = trained(teacher, plan, "gguf", batches)
                check_in_llama_cpp(label, model, texts, root)


if __name__ == "__main__":
    main()
