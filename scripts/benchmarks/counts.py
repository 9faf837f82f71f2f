"""What decides a GPU's speed in GPTQ on experts and in the loss, counted without a GPU.

    python scripts/benchmarks/counts.py [experts] [loss]

`experts` runs on the tests' stand-in device, where each of our kernels is one operation and a view
is none. `loss` counts the operations on whole bf16 logits in eager, and times them on the CPU.
"""

import argparse
import sys
import time
import timeit
from collections import Counter
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from qat.layers import loss
from qat.layers.loss import Logits
from qat.utils.heap import Heap

SUPPORT = Path(__file__).parents[2] / "tests" / "support"
EXPERTS_TARGET = 2


def count_experts() -> None:
    sys.path.insert(0, str(SUPPORT))
    import on_device
    import stand_in

    device = stand_in.install()
    stand_in.use_kernels(True)
    on_device.gptq_on_experts(device, 8)  # This fills caches.
    operations = {}
    for experts in (8, 64):
        operations[experts], waits = on_device.gptq_on_experts(device, experts, width=512)
        print(f"GPTQ on {experts} experts: {operations[experts]} operations, {waits} waits")
    print(f"64 over 8: {operations[64] / operations[8]:.2f}; the target is {EXPERTS_TARGET}")


class Passes(TorchDispatchMode):
    """Counts the operations that read or write a tensor of `size` values, and those that write."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.size = size
        self.counts: Counter[str] = Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        touches_few = op.overloadpacket.__name__ in ("gather", "scatter_add_", "new_full")
        if not op.is_view and not touches_few:
            self.counts["passes"] += any(map(self._is_whole, (result, *args)))
            self.counts["writes"] += self._is_whole(result)
        return result

    def _is_whole(self, value: object) -> bool:
        return isinstance(value, torch.Tensor) and value.numel() == self.size


def with_log_softmax(logits: torch.Tensor, target: Any, gradient: torch.Tensor) -> torch.Tensor:
    """Return the losses and write their gradient in the usual way, for comparison."""
    log_q = logits.float().log_softmax(-1)
    if isinstance(target, Logits):
        log_p = target.compute().log_softmax(-1)
        p = log_p.exp()
        losses = loss.divergence(log_p, log_q, p)
        gradient.copy_(log_q.exp_().sub_(p))
        return losses
    ids = target[:, None]
    losses = -log_q.gather(-1, ids)[:, 0]
    gradient.copy_(log_q.exp_().scatter_add_(-1, ids, log_q.new_full(ids.shape, -1)))
    return losses


def count_loss() -> None:
    Heap.tune()  # as the commands do
    logits, teacher = torch.randn(2, 10, 49152).bfloat16()  # one sliver of SmolLM2's
    gradient = torch.empty_like(logits)
    targets: dict[str, Any] = {"distillation": Logits(teacher), "labels": torch.arange(10)}
    for name, target in targets.items():
        arguments = (Logits(logits), target, None, gradient)
        work = {
            "log_softmax": partial(with_log_softmax, logits, target, gradient),
            "eager": partial(loss.losses_and_gradient, *arguments),
        }
        times = dict.fromkeys(work, 0.0)
        for _ in range(20):
            for way, run in work.items():
                times[way] += timeit.timeit(run, number=10, timer=time.process_time)
        for way, run in work.items():
            with Passes(logits.numel()) as passes:
                run()
            counts = f"{passes.counts['passes']} passes, of which {passes.counts['writes']} write"
            print(f"{name}, {way}: {counts}; time {times[way] / times['log_softmax']:.2f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", default=["loss", "experts"])
    parts = parser.parse_args().parts
    if "loss" in parts:
        count_loss()
    if "experts" in parts:  # The stand-in is the process's accelerator from here on.
        count_experts()


if __name__ == "__main__":
    main()
