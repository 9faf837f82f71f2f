"""What each trick for a CPU is worth, on the operation that it serves.

    python scripts/benchmarks/cpu_tricks.py [evaluation] [step] [packed] [sparse] [sampling]

A trick stays only while its operation takes 5% more time or peak memory without it.

The models are random, with the widths of SmolLM2-135M. Times are the CPU time of one thread, in
shuffled rounds. Peak memory is that of the tensors, on the full model. To keep a trick's share true
to the full model at less cost, times are taken in one of three ways:

- Generation runs the full model.
- A trick in the blocks runs in a tenth of it: 3 blocks, and a tenth of the vocabulary.
- A trick in the head runs with the whole vocabulary and one block. The seconds that it saves are
  divided by the time of the full model.
"""

import argparse
import itertools
import random
import statistics
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from common import ratio
from torch import Tensor, nn
from transformers import LlamaConfig, LlamaForCausalLM

import qat
from qat.data import fast_generation
from qat.data import generation as sampling
from qat.layers import loss, norm, packed, quantizer
from qat.layers.linear import Projection
from qat.qtypes.ops import keep_mask

BLOCKS = 30
VOCABULARY = 49152
W4A4 = qat.LayerSpec("nvfp4", "nvfp4")

Operation = Callable[[], object]
Switch = Callable[[], AbstractContextManager[Any]]  # returns a context in which one trick is off
Tricks = Mapping[str, Switch]


def random_model(
    blocks: int = BLOCKS, vocabulary: int = VOCABULARY, spec: qat.LayerSpec | None = None
) -> Any:
    config = LlamaConfig(
        vocab_size=vocabulary,
        hidden_size=576,
        intermediate_size=1536,
        num_hidden_layers=blocks,
        num_attention_heads=9,
        num_key_value_heads=3,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    model = LlamaForCausalLM(config).eval()
    if spec is not None:
        qat.prepare(model, spec)
    return model


def tenth_model(spec: qat.LayerSpec | None = None) -> Any:
    return random_model(BLOCKS // 10, VOCABULARY // 10, spec)


def random_ids(model: Any, rows: int, length: int) -> Tensor:
    generator = torch.Generator().manual_seed(0)
    return torch.randint(model.config.vocab_size, (rows, length), generator=generator)


def training_step(model: Any) -> Operation:
    """Return a step on 2 x 256 tokens with the policies: forward, backward and fused AdamW."""
    qat.fuse(model.train())
    ids = random_ids(model, 2, 256)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-6, fused=True)

    def step() -> None:
        qat.lm_loss(model, ids).backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def generation(model: Any) -> Operation:
    """Return the generation of 8 tokens for one sequence."""
    first_token = random_ids(model, 1, 1)
    return partial(model.generate, first_token, max_new_tokens=8, min_new_tokens=8, pad_token_id=0)


def cpu_seconds(operation: Operation) -> float:
    start = time.process_time()
    operation()
    return time.process_time() - start


def peak_bytes(operation: Operation) -> int:
    """Return the most that the tensors which `operation` makes take at any one time."""
    with torch.profiler.profile(profile_memory=True) as profile:
        operation()
    # The public summary has each operator's net change, but not the order of the allocations.
    events: Any = profile.profiler.kineto_results.events()
    changes = sorted((e.start_ns(), e.nbytes()) for e in events if e.name() == "[memory]")
    return max(itertools.accumulate(size for _, size in changes))


def weight_bytes(model: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters())


def compare_times(
    title: str, operation: Operation, tricks: Tricks, rounds: int, full_seconds: float | None = None
) -> None:
    """Print the time without each trick, over the time with all of them.

    `full_seconds` is the full model's time, if `operation` has its head but not all of its blocks.
    """
    variants: Tricks = {"all": nullcontext, **tricks}
    seconds: dict[str, list[float]] = {name: [] for name in variants}
    order = random.Random(0)
    operation()
    for _ in range(rounds):
        for name in order.sample(list(variants), len(variants)):
            with variants[name]():
                seconds[name].append(cpu_seconds(operation))

    baseline = statistics.median(seconds["all"])
    if full_seconds is None:
        full_seconds = baseline
    missing_blocks = full_seconds - baseline
    print(f"{title}: {full_seconds:.3f} s, {rounds} rounds")
    for name in tricks:
        without = [value + missing_blocks for value in seconds[name]]
        with_all = [value + missing_blocks for value in seconds["all"]]
        median, error = ratio(without, with_all)
        print(f"  without {name:36} {median:.3f} ± {error:.3f}", flush=True)


def compare_peaks(title: str, operation: Operation, tricks: Tricks, held_bytes: int) -> None:
    """Print the peak without each trick, over that with all. `held_bytes` outlive the operation."""
    baseline = held_bytes + peak_bytes(operation)
    print(f"{title}: {baseline / 2**20:.0f} MiB at the peak")
    for name, turn_off in tricks.items():
        with turn_off():
            peak = held_bytes + peak_bytes(operation)
        print(f"  without {name:36} {peak / baseline:.3f}", flush=True)


def replacing(owner: object, name: str, value: object) -> Switch:
    return partial(patch.object, owner, name, value)


NO_SLIVERS = replacing(loss, "_CPU_SLIVER", 2**40)


def evaluation(blocks: int) -> tuple[Operation, int]:
    """Return the scoring of 4 x 256 tokens against the float model, and both models' bytes."""
    model = random_model(blocks, spec=W4A4)
    reference = random_model(blocks)
    operation = partial(qat.evaluate, model, [random_ids(model, 4, 256)], reference)
    return operation, weight_bytes(model) + weight_bytes(reference)


def measure_evaluation(rounds: int) -> None:
    tricks = {
        "slivers": NO_SLIVERS,
        "smaller chunks than a GPU's": replacing(loss, "_CPU_CHUNK", loss._DEVICE_CHUNK),
    }
    full, held_bytes = evaluation(BLOCKS)
    compare_peaks("Evaluation", full, tricks, held_bytes)
    short, _ = evaluation(1)
    compare_times("Evaluation", short, tricks, rounds, cpu_seconds(full))


def measure_step(rounds: int) -> None:
    tricks = {
        "our RMSNorm": replacing(norm.FusedRMSNorm, "forward", norm.FusedRMSNorm._torch_forward),
        "rebuilt inputs": replacing(quantizer, "source_of", lambda x: None),
    }
    model = random_model(spec=W4A4)
    step = training_step(model)
    step()  # AdamW makes its two moments in the first step
    compare_peaks("Training step", step, tricks, held_bytes=3 * weight_bytes(model))
    compare_times("Training step", training_step(tenth_model(W4A4)), tricks, 2 * rounds)


def through_the_quantizer(layer: Projection, x: Tensor) -> Tensor:
    return layer.quantizer(x, layer.matrix(), layer.bias)


def measure_packed(rounds: int) -> None:
    tricks = {
        "the product from codes": replacing(packed, "_MAX_SEQUENCES_FROM_CODES", 0),
        "skipping the quantizer": replacing(Projection, "forward", through_the_quantizer),
    }
    with tempfile.TemporaryDirectory() as folder:
        qat.export(random_model(spec=qat.LayerSpec("int4g32")), f"{folder}/packed")
        model = qat.load(f"{folder}/packed")
        compare_times("Generating with packed int4g32", generation(model), tricks, 3 * rounds)


def sparsify_with_where(x: Tensor, spec: qat.LayerSpec) -> Tensor:
    return x.where(keep_mask(x, int(float(spec.sparsity) * x.shape[-1])), 0)


@torch.no_grad()
def measure_sparse(rounds: int) -> None:
    tricks = {"a product for the mask": replacing(quantizer, "sparsify", sparsify_with_where)}
    model = tenth_model(qat.LayerSpec(sparsity=0.5))
    qat.set_fastforward(model)
    forward = partial(model, random_ids(model, 1, 512))
    compare_times("512 tokens at 50% sparsity", forward, tricks, 2 * rounds)


def measure_sampling(rounds: int) -> None:
    """Sample one default batch, of 64 x 256 tokens."""
    tricks = {
        "heads as queries": replacing(fast_generation, "_is_one_cpu_query", lambda *_: False),
        "the preallocated cache": replacing(
            sampling, "preallocated_cache", lambda *_: nullcontext()
        ),
    }
    for dtype in (torch.bfloat16, torch.float32):
        model = tenth_model().to(dtype)
        requests = [sampling.Request([1], 256, False, number) for number in range(64)]
        job = sampling.Job(requests, seed=0, vocabulary=model.config.vocab_size, special_ids=[0])
        sample = partial(sampling.generate, model, job, sampling.Capacity(memory=2**31))
        compare_times(f"Sampling in {dtype}", sample, tricks, (rounds + 1) // 2)


PARTS = {
    "evaluation": measure_evaluation,
    "step": measure_step,
    "packed": measure_packed,
    "sparse": measure_sparse,
    "sampling": measure_sampling,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=list(PARTS))
    parser.add_argument(
        "--rounds", type=int, default=5, help="short operations take more, and sampling fewer"
    )
    args = parser.parse_args()
    torch.set_num_threads(1)
    for part in args.parts:
        PARTS[part](args.rounds)


if __name__ == "__main__":
    main()
