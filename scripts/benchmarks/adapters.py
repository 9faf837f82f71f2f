"""A layer's step under learned scales and LoRA: passes on a GPU, memory, and time on this device.

Each is given for the fused adapter, and for the same arithmetic in plain torch under autograd. The
passes are counted without a GPU.
"""

import argparse
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from common import DEVICE, ratio, turns
from torch import Tensor, nn

import qat
from qat.layers.adapter import Adapter
from qat.methods.compaction import compact_frozen
from qat.qtypes.blocks import layout_of
from qat.utils.heap import Heap

sys.path.insert(0, str(Path(__file__).parents[2] / "tests" / "support"))
from weight_passes import passes


def adapted_layer(desc: str, mode: str, shape: tuple[int, int], device: str) -> Any:
    """Return a layer with searched scales and an adapter, held as a run holds it."""
    rows, columns = shape
    net: Any = nn.Sequential(nn.Linear(columns, rows, bias=False)).bfloat16().float().to(device)
    qat.prepare(net, qat.LayerSpec(desc))
    fmt = qat.QType(desc).format
    blocks = layout_of(shape, fmt, -1).split(net[0].weight.detach())
    net[0].quantizer.block_ranges = fmt.rule.ranges(blocks, fmt)
    qat.add_adapters(net, mode)
    compact_frozen(net, torch.bfloat16, torch.device(device))
    return net[0]


def step(layer: nn.Module, x: Tensor) -> None:
    trained = [parameter for parameter in layer.parameters() if parameter.requires_grad]
    torch.autograd.grad(layer(x).sum(), [x, *trained])


def unfused(work: Callable[[], object]) -> object:
    with mock.patch.object(Adapter, "_has_kernels", lambda *_: False):
        return work()


def held_for_backward(layer: Any, x: Tensor) -> float:
    """Return the bytes for each weight that forward saves, beside the layer's own tensors."""
    saved = {}

    def note(tensor: Tensor) -> Tensor:
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        y = layer(x)
    for own in (x, y, *layer.parameters(), *layer.buffers()):
        saved.pop(own.untyped_storage().data_ptr(), None)
    return sum(saved.values()) / layer.weight.numel()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["int4g32"])
    parser.add_argument("--shape", type=int, nargs=2, default=[4096, 2048])
    parser.add_argument("--tokens", type=int, default=16)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()
    Heap.tune()  # as the command line does
    shape = tuple(options.shape)
    print("| Format | Trains | Passes | Unfused | Bytes held | Unfused | Time over unfused |")
    print("| --- " * 7 + "|")
    for desc in options.formats:
        for mode in ("all", "scales", "lora"):
            layer = adapted_layer(desc, mode, shape, "cpu")
            x = torch.randn(options.tokens, shape[1], requires_grad=True)
            count = partial(passes, partial(step, layer, x), layer.weight)
            held = partial(held_for_backward, layer, x)
            cells = [len(count()), len(unfused(count)), f"{held():.2f}", f"{unfused(held):.2f}"]  # type: ignore[arg-type]

            work = partial(step, adapted_layer(desc, mode, shape, DEVICE), x.to(DEVICE))
            times = turns({"fused": work, "unfused": partial(unfused, work)}, options.rounds)
            median, error = ratio(times["fused"], times["unfused"])
            cells.append(f"{median:.2f} ± {error:.2f}")
            print(f"| `{desc}` | {mode} | {' | '.join(map(str, cells))} |", flush=True)


if __name__ == "__main__":
    main()
