"""Our MLX export of SmolLM2-135M-Instruct against `mlx_lm.convert`'s, at the same bits.

    python scripts/benchmarks/mlx_convert.py wiki.valid.raw wiki.test.raw --folder scratch/ [flags]

Both hold 4 bits in groups of 64 for every linear layer and for the tied embedding. Ours calibrates
on the first text. MLX dequantizes both folders, and torch scores those weights on the second text
and on code, since MLX is slow on a CPU. Other flags go to `qat train`.
"""

import argparse
from pathlib import Path
from typing import Any

import mlx.core as mx
import mlx_lm
import numpy as np
import torch
from common import DEVICE, code_windows, float_model, windows
from mlx.utils import tree_flatten
from mlx_lm.utils import dequantize_model, load_model

import qat
from qat.exporters.weights import rounded_layers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
QUESTION = "What is the capital of France?"
MOST_TOKENS = 24


def dequantized(folder: Path) -> Any:
    """Return the model in torch, with the weights that MLX reads from the folder."""
    in_mlx = load_model(folder)[0]
    in_mlx.set_dtype(mx.float32)
    weights = tree_flatten(dequantize_model(in_mlx).parameters())
    state = {name: torch.from_numpy(np.array(array.astype(mx.float32))) for name, array in weights}
    model = float_model(MODEL)
    model.load_state_dict({"lm_head.weight": state["model.embed_tokens.weight"]} | state)
    return model


def answer(folder: Path) -> str:
    """Describe what mlx-lm answers to the question, and why it stops."""
    model, tokenizer = mlx_lm.load(str(folder))
    turns = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": QUESTION}]
    prompt = tokenizer.apply_chat_template(turns, add_generation_prompt=True)
    pieces = list(mlx_lm.stream_generate(model, tokenizer, prompt, max_tokens=MOST_TOKENS))
    return f"{''.join(piece.text for piece in pieces)!r}, ended by {pieces[-1].finish_reason}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--windows", type=int, default=4, help="of 512 tokens, to score")
    args, flags = parser.parse_known_args()
    run, converted = args.folder / "run", args.folder / "converted"
    if not (run / "mlx").exists():
        args.folder.mkdir(parents=True, exist_ok=True)
        plan = args.folder / "plan.json"
        spec = qat.LayerSpec("affine4")
        qat.Plan([("embed_tokens", spec), ("*", spec)]).save(plan)
        given = [f"--model={MODEL}", f"--data={args.train}", f"--plan={plan}", f"--output={run}"]
        if qat.main(["train", *given, "--export=mlx", *flags]):
            raise SystemExit(1)
    if not converted.exists():
        mlx_lm.convert(MODEL, str(converted), quantize=True, q_group_size=64, q_bits=4)

    reference = float_model(MODEL)
    texts = {"text": windows(args.test, 512, args.windows, MODEL), "code": code_windows()[:2]}
    for name, folder in (("ours", run / "mlx"), ("mlx_lm.convert", converted)):
        model = dequantized(folder)
        if name == "ours":
            for layer_name, layer in rounded_layers(qat.load(run)).items():
                assert torch.equal(
                    model.get_submodule(layer_name).weight, layer.rounded().to(DEVICE)
                )
        size = (folder / "model.safetensors").stat().st_size
        for kind, batches in texts.items():
            metrics = qat.evaluate(model, batches, reference)
            figure = f"KL {metrics.kl:.3g} ± {metrics.kl_error:.2g}"
            print(f"{name}, {size / 1e6:.1f} MB, on {kind}: {figure}", flush=True)
    print(f"mlx-lm answers {answer(run / 'mlx')}")


if __name__ == "__main__":
    main()
