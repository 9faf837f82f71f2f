"""Exports of SmolLM2-135M in the programs that serve them.

    python scripts/benchmarks/runtimes.py wiki.valid.raw wiki.test.raw --llama-cpp /path/to/bin

Each model first takes a few distillation steps. --q4-0 names a finished `--weights q4_0` run to
compare with llama-quantize's own Q4_0.
"""

import argparse
import copy
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from common import MODEL, float_model, windows
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

import qat
from qat import LayerSpec
from qat.conversion.modes import quantized_layers
from qat.exporters import exporting
from qat.exporters.gguf.exporter import Gguf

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


def llama(folder: str, program: str, *arguments: Any) -> str:
    command = [str(Path(folder, program)), *map(str, arguments)]
    done = subprocess.run(
        command, check=True, capture_output=True, text=True, stdin=subprocess.DEVNULL
    )
    return done.stdout if program == "llama-completion" else done.stdout + done.stderr


def perplexity(args: argparse.Namespace, path: Path, *more: Any) -> str:
    return llama(
        args.llama_cpp,
        "llama-perplexity",
        "-m",
        path,
        "-f",
        args.test,
        "-c",
        512,
        "--chunks",
        args.chunks,
        *more,
    )


def in_llama_cpp(label: str, model: Any, args: argparse.Namespace, root: Path) -> None:
    done = qat.export(model, root / "m.gguf", "gguf", overwrite=True)
    theirs = float(re.findall(r"PPL = ([\d.]+)", perplexity(args, done.path))[-1])
    ids = AutoTokenizer.from_pretrained(MODEL)(Path(args.test).read_text()[: 10**5]).input_ids
    rows = torch.tensor(ids).unfold(0, 512, 512)[: args.chunks]
    labels = rows.masked_fill(torch.arange(512) <= 256, -100)  # it scores each second half
    batches = [{"input_ids": i[None], "labels": t[None]} for i, t in zip(rows, labels, strict=True)]
    ours = qat.evaluate(model, batches).perplexity
    assert ours is not None
    prompt = ["-p", "The capital of France is", "-n", 12, "--temp", 0, "-no-cnv"]
    text = llama(args.llama_cpp, "llama-completion", "-m", done.path, *prompt).strip()
    print(
        f"{label:8} {done.nbytes / 1e6:5.1f} MB  llama.cpp {theirs:.3f}, ours {ours:.3f} "
        f"({theirs / ours - 1:+.2%})  {text!r}",
        flush=True,
    )


def against_llama_quantize(args: argparse.Namespace, root: Path) -> None:
    Gguf().write(float_model(), root / "float.gguf", AutoTokenizer.from_pretrained(MODEL))
    same_table = ["--pure", "--token-embedding-type", "bf16"]
    llama(
        args.llama_cpp,
        "llama-quantize",
        *same_table,
        root / "float.gguf",
        root / "theirs.gguf",
        "Q4_0",
    )
    qat.export(qat.load(args.q4_0), root / "ours.gguf", "gguf")
    base = ["--kl-divergence-base", root / "logits"]
    perplexity(args, root / "float.gguf", *base)
    for name in ("theirs", "ours"):
        printed = perplexity(args, root / f"{name}.gguf", *base, "--kl-divergence")
        figures = [
            re.findall(rf"Mean\s+{key}\s*:\s*([\d.]+)", printed)[0] for key in ("KLD", r"PPL\(Q\)")
        ]
        size = (root / f"{name}.gguf").stat().st_size / 1e6
        print(f"Q4_0, {name}: {size:.1f} MB  KL {figures[0]}  perplexity {figures[1]}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--only", nargs="*", default=["packed", "compressed-tensors", "gguf"])
    parser.add_argument("--llama-cpp", default="", help="the folder of its programs")
    parser.add_argument("--chunks", type=int, default=8)
    parser.add_argument("--q4-0")
    args = parser.parse_args()
    teacher, batches = float_model().cpu(), windows(args.train, 64, 2)
    ids = torch.cat(windows(args.test, 256, 4))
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
        for desc in ("q4_0", "q8_0", "mxfp4", "nvfp4") if "gguf" in args.only else ():
            in_llama_cpp(desc, trained(teacher, LayerSpec(desc), "gguf", batches), args, root)
        if args.q4_0:
            against_llama_quantize(args, root)


if __name__ == "__main__":
    main()
