"""Times a training step that the monitor measures beside one that it does not, and counts both."""

import argparse
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from common import DEVICE, MODEL, float_model, ratio, turns
from torch.utils._python_dispatch import TorchDispatchMode

import qat


class Operations(TorchDispatchMode):
    """Counts the operations that launch a kernel."""

    count = 0

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.count += not op.is_view
        return op(*args, **(kwargs or {}))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--plan", default="nvfp4-training")
    parser.add_argument("--batch-size", type=int, default=2)
    parser.add_argument("--seq-len", type=int, default=256)
    parser.add_argument("--every", type=int, default=50)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()

    torch.manual_seed(0)
    model = float_model(arguments.model)
    qat.prepare(model, arguments.plan)
    qat.fuse(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    shape = (arguments.batch_size, arguments.seq_len)
    batch = torch.randint(model.config.vocab_size, shape, device=DEVICE)

    def step(watch: Any) -> None:
        with watch():
            qat.lm_loss(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()

    work = {
        "plain": partial(step, nullcontext),
        "measured": partial(step, partial(qat.monitor, model)),
    }
    times = turns(work, arguments.rounds)
    slowdown, error = ratio(times["measured"], times["plain"])
    print(f"A plain step takes {min(times['plain']):.3g} s on {DEVICE}.")
    print(f"A measured one takes {slowdown:.2f} ± {error:.2f} times as long.")
    print(f"At every={arguments.every}, a run takes {(slowdown - 1) / arguments.every:.2%} longer.")
    for name, run in work.items():
        with Operations() as operations:
            run()
        print(f"Operations in a {name} step: {operations.count:,}")


if __name__ == "__main__":
    main()
