"""Time and memory of a training step, of evaluation and of generation, against stock float.

    python scripts/benchmarks/steps.py [step] [evaluation] [packed] [saved] [peak]

The step is SmolLM2-135M in fp32 on 2 x 256 tokens: forward, backward and fused AdamW.
"""

import argparse
import multiprocessing
import statistics
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import chain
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
TORCHAO = [
    "torchao int4 weights",
    "torchao int4 weights, compiled",
    "torchao MXFP4",
    "torchao MXFP4, compiled",
]
VOCABULARY = 49152

Loss = Callable[[torch.Tensor], torch.Tensor]


def tokens(rows: int, length: int) -> torch.Tensor:
    """Return random token ids, which are the same in every call."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(VOCABULARY, (rows, length), generator=generator).to(DEVICE)


def convert_with_torchao(model: Any, name: str) -> None:
    from torchao.prototype.qat import MXFakeQuantizeConfig
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    configs = {"weight_config": IntxFakeQuantizeConfig(INT4, group_size=32)}
    if "MXFP4" in name:
        configs = dict.fromkeys(("weight_config", "activation_config"), MXFakeQuantizeConfig())
    quantize_(model.model, QATConfig(**configs, step="prepare"))
    if name.endswith("compiled"):
        for block in model.model.layers:
            block.compile()


def build(name: str, like: Any = None) -> tuple[Any, Loss]:
    """Return the named variant of the model and its loss. It shares the parameters of `like`."""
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


def step(loss: Loss, optimizer: torch.optim.Optimizer) -> None:
    loss(tokens(2, 256)).backward()
    optimizer.step()
    optimizer.zero_grad()


def adam(model: Any) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), 1e-6, fused=True)


def show(title: str, figures: dict[str, float], unit: str) -> None:
    """Print each figure, and its ratio to the first."""
    first = next(iter(figures.values()))
    print(title)
    for name, figure in figures.items():
        print(f"  {name:32} {figure:9.3f} {unit}  {figure / first:5.2f}", flush=True)


def show_times(title: str, work: dict[str, Any], rounds: int) -> None:
    """Print each function's median time, and its ratio to that of stock float."""
    times = turns(work, rounds)
    print(f"{title}, over {rounds} rounds")
    for name, seconds in times.items():
        median = statistics.median(seconds)
        over_float, error = ratio(seconds, times["stock float"])
        print(f"  {name:32} {median:9.3f} s  {over_float:5.2f} ± {error:.2f}", flush=True)


def time_steps(names: list[str], rounds: int) -> None:
    """Time a training step of each variant. All share one set of parameters, to save memory."""
    shared = float_model()
    optimizer = adam(shared)
    work = {}
    for name in names:
        _, loss = build(name, shared)
        work[name] = partial(step, loss, optimizer)
    for name in set(TORCHAO) & work.keys():
        reason = failure(work[name])
        if reason:
            print(f"{name} does not run: {reason}")
            del work[name]
    show_times("Training step", work, rounds)


def time_generation(models: dict[str, Any], rounds: int) -> None:
    options = {"max_new_tokens": 16, "min_new_tokens": 16, "pad_token_id": 0}
    prompt = tokens(1, 1)
    work = {name: partial(model.generate, prompt, **options) for name, model in models.items()}
    show_times("Generating 16 tokens", work, rounds)


@torch.no_grad()
def time_evaluation(rounds: int) -> None:
    """Time a forward pass and generation, with each weight quantized once."""
    specs = {"W4A4": W4A4, "W4A4, policies": W4A4, "50% sparsity": qat.LayerSpec(sparsity=0.5)}
    models = {"stock float": float_model()}
    for name, spec in specs.items():
        model = float_model()
        qat.prepare(model, spec)
        qat.calibrate_inputs(model, [tokens(1, 64)])
        qat.set_fastforward(model)
        if name.endswith("policies"):
            qat.fuse(model)
        models[name] = model
    work = {name: partial(model, tokens(1, 512), use_cache=False) for name, model in models.items()}
    show_times("Evaluation of 512 tokens", work, 2 * rounds)
    time_generation(models, 2 * rounds)


def time_packed(rounds: int) -> None:
    """Time generation from packed exports, and print the memory that their weights take."""
    models = {"stock float": float_model()}
    with tempfile.TemporaryDirectory() as folder:
        for desc in ("int4g32", "nvfp4", "mxfp4", "q4_0"):
            model = float_model()
            qat.prepare(model, qat.LayerSpec(desc))
            qat.export(model, f"{folder}/{desc}")
            models[f"packed {desc}"] = qat.load(f"{folder}/{desc}").to(DEVICE)
        time_generation(models, rounds)
    sizes = {}
    for name, model in models.items():
        tensors = chain(model.parameters(), model.buffers())
        sizes[name] = sum(tensor.nbytes for tensor in tensors) / 2**20
    show("Weights in memory", sizes, "MB")


def saved_megabytes(name: str) -> float:
    """Return what a forward pass saves for backward, without the weights."""
    model, loss = build(name)
    sizes = {}

    def note(tensor: torch.Tensor) -> torch.Tensor:
        storage = tensor.untyped_storage()
        sizes[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        loss(tokens(2, 512))
    weights = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(size for address, size in sizes.items() if address not in weights) / 2**20


def peak_megabytes(name: str) -> float:
    """Return this process's peak memory after three training steps."""
    model, loss = build(name)
    optimizer = adam(model)
    for _ in range(3):
        step(loss, optimizer)
    if DEVICE == "cuda":
        return torch.cuda.max_memory_allocated() / 2**20
    return status_megabytes("VmHWM")


def show_peaks(names: list[str]) -> None:
    eager_peers = [name for name in names if name in TORCHAO and "compiled" not in name]
    peaks = {}
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        for name in ["stock float", "W4A4, policies", *eager_peers]:
            peaks[name] = pool.apply(peak_megabytes, (name,))
    show("Peak memory of the step, each in its own process", peaks, "MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["step", "evaluation", "packed", "saved", "peak"]
    )
    parser.add_argument("--rounds", type=int, default=20)
    parser.add_argument("--no-torchao", action="store_true")
    args = parser.parse_args()
    names = list(PLANS)
    if not args.no_torchao:
        names += TORCHAO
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
        show_peaks(names)


if __name__ == "__main__":
    main()
