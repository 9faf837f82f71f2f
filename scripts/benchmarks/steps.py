"""Time and memory of a training step, of evaluation and of generation, against stock float.

    python scripts/benchmarks/steps.py [step] [evaluation] [saved] [peak]

The step is SmolLM2-135M in fp32 on 2 x 256 tokens: forward, backward and fused AdamW.
"""

import argparse
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from common import DEVICE, INT4, failure, float_model, ratio, status_megabytes, turns

import qat

W4A4 = qat.LayerSpec("nvfp4", "nvfp4")
PLANS: dict[str, Any] = {
    "stock float": None,
    "float, policies": None,
    "W4A4": W4A4,
    "W4A4, policies": W4A4,
    "W4A4, 4-bit gradients": qat.LayerSpec("nvfp4", "nvfp4", "nvfp4"),
    "nvfp4-training": "nvfp4-training",
}
TORCHAO = [f"torchao {f}{how}" for f in ("int4 weights", "MXFP4") for how in ("", ", compiled")]


def tokens(rows: int, length: int) -> torch.Tensor:
    return torch.randint(49152, (rows, length), generator=torch.Generator().manual_seed(0)).to(
        DEVICE
    )


def convert_with_torchao(model: Any, name: str) -> None:
    from torchao.prototype.qat import MXFakeQuantizeConfig
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    configs = {"weight_config": IntxFakeQuantizeConfig(INT4, group_size=32)}
    if "MXFP4" in name:
        configs = dict.fromkeys(("weight_config", "activation_config"), MXFakeQuantizeConfig())
    quantize_(model.model, QATConfig(**configs, step="prepare"))
    for block in model.model.layers if name.endswith("compiled") else ():
        block.compile()


def build(name: str, like: Any = None) -> tuple[Any, Callable[[torch.Tensor], torch.Tensor]]:
    """The model, with the parameters of `like` if that is given, and its loss."""
    model = float_model(use_cache=False).train()
    if like is not None:
        model.load_state_dict(like.state_dict(keep_vars=True), assign=True)
    if PLANS.get(name) is not None:
        qat.prepare(model, PLANS[name])
    if name in TORCHAO:
        convert_with_torchao(model, name)
    if name.endswith("policies"):
        qat.fuse(model)
        return model, partial(qat.lm_loss, model)
    return model, lambda ids: model(ids, labels=ids).loss


def step(loss: Callable[[torch.Tensor], torch.Tensor], optimizer: torch.optim.Optimizer) -> None:
    loss(tokens(2, 256)).backward()
    optimizer.step()
    optimizer.zero_grad()


def adam(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-6, fused=True)


def show(title: str, figures: dict[str, float], unit: str) -> None:
    first = next(iter(figures.values()))
    print(title)
    for name, figure in figures.items():
        print(f"  {name:32} {figure:9.3f} {unit}  {figure / first:5.2f}", flush=True)


def show_times(title: str, work: dict[str, Any], rounds: int) -> None:
    times = turns(work, rounds)
    print(f"{title}, over {rounds} rounds")
    for name, found in times.items():
        over, error = ratio(found, times["stock float"])
        print(
            f"  {name:32} {statistics.median(found):9.3f} s  {over:5.2f} ± {error:.2f}", flush=True
        )


def time_steps(names: list[str], rounds: int) -> None:
    shared = float_model()
    optimizer = adam(shared)
    work = {name: partial(step, build(name, shared)[1], optimizer) for name in names}
    for name in set(TORCHAO) & work.keys():
        if reason := failure(work[name]):
            print(f"{name} does not run: {reason}")
            del work[name]
    show_times("Training step", work, rounds)


@torch.no_grad()
def time_evaluation(rounds: int) -> None:
    specs: dict[str, Any] = {
        "stock float": None,
        "W4A4": W4A4,
        "W4A4, policies": W4A4,
        "50% sparsity": qat.LayerSpec(sparsity=0.5),
    }
    models = {name: float_model() for name in specs}
    for name, model in list(models.items())[1:]:
        qat.prepare(model, specs[name])
        qat.calibrate_inputs(model, [tokens(1, 64)])
        qat.set_fastforward(model)
        if name.endswith("policies"):
            qat.fuse(model)
    work = {name: partial(model, tokens(1, 512), use_cache=False) for name, model in models.items()}
    show_times("Evaluation of 512 tokens", work, 2 * rounds)
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "pad_token_id": 0}
    work = {
        name: partial(model.generate, tokens(1, 1), **options) for name, model in models.items()
    }
    show_times("Generating 16 tokens", work, 2 * rounds)


def time_packed(rounds: int) -> None:
    models = {"stock float": float_model()}
    with tempfile.TemporaryDirectory() as folder:
        for desc in ("int4g32", "nvfp4", "mxfp4", "q4_0"):
            qat.prepare(model := float_model(), qat.LayerSpec(desc))
            qat.export(model, f"{folder}/{desc}")
            models[f"packed {desc}"] = qat.load(f"{folder}/{desc}").to(DEVICE)
        options = {"max_new_tokens": 16, "min_new_tokens": 16, "pad_token_id": 0}
        work = {n: partial(model.generate, tokens(1, 1), **options) for n, model in models.items()}
        show_times("Generating 16 tokens", work, rounds)
    sizes = {
        name: sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers())) / 2**20
        for name, model in models.items()
    }
    show("Weights in memory", sizes, "MB")


def saved_megabytes(name: str) -> float:
    model, loss = build(name)
    sizes = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        sizes[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        kept = loss(tokens(2, 512))
    weights = {p.untyped_storage().data_ptr() for p in model.parameters()}
    del kept
    return sum(size for address, size in sizes.items() if address not in weights) / 2**20


def peak_megabytes(name: str) -> float:
    model, loss = build(name)
    optimizer = adam(model)
    for _ in range(3):
        step(loss, optimizer)
    return (
        torch.cuda.max_memory_allocated() / 2**20 if DEVICE == "cuda" else status_megabytes("VmHWM")
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["step", "evaluation", "packed", "saved", "peak"]
    )
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--no-torchao", action="store_true")
    args = parser.parse_args()
    names = [*PLANS, *(() if args.no_torchao else TORCHAO)]
    if "step" in args.parts:
        time_steps(names, args.rounds)
    if "evaluation" in args.parts:
        time_evaluation(args.rounds)
    if "packed" in args.parts:
        time_packed(args.rounds)
    if "saved" in args.parts:
        saved = {name: saved_megabytes(name) for name in names[:4]}
        show("Saved for backward at 1,024 tokens, without the weights", saved, "MB")
    if "peak" in args.parts:
        eager_peers = [name for name in names if name in TORCHAO and "compiled" not in name]
        with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as fresh:
            peaks = {
                n: fresh.apply(peak_megabytes, (n,))
                for n in (names[0], "W4A4, policies", *eager_peers)
            }
        show("Peak memory of the step, each in its own process", peaks, "MB")


if __name__ == "__main__":
    main()
