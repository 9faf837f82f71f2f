"""How often the MXFP4 operands of a real model's training step fit FP8 exactly.

The model takes one step under the preset `mxfp4-training`. Each operand of each linear layer is
then encoded as the FP8 units would take it. A product falls back if any line of either misfits.
"""

import argparse
from collections import defaultdict
from functools import partial
from typing import Any

import torch
from common import MODEL, float_model, windows
from torch import Tensor, nn

import qat
from qat.conversion.presets import PRESETS
from qat.layers.low_bit import pairs_for
from qat.layers.scaled_mm import Encoding
from qat.methods.adapters import projections
from qat.qtypes import hadamard, hardware

SPEC = PRESETS["mxfp4-training"]


def spreads(x: Tensor, encoding: Encoding) -> Tensor:
    """Return how far each row's least exponent lies below its largest. Zero blocks do not count."""
    fmt = encoding.qtype.format
    ranges = x.float().abs().unflatten(1, (-1, fmt.block[1])).amax(-1)
    exponents = fmt.rule.scales(ranges, fmt).step.log2()
    below = exponents.amax(1, keepdim=True) - exponents
    return below.masked_fill(ranges == 0, 0).amax(1)


def measure(
    results: dict[str, list[tuple[Tensor, int]]], layer: nn.Module, x: Tensor, dy: Tensor
) -> None:
    """Note the spreads of the six operands of one layer, and the limit for each."""
    x, dy, weight = x.flatten(0, -2), dy.flatten(0, -2), layer.matrix().detach()  # type: ignore[operator]
    y = pairs_for(SPEC.input, SPEC.weight)[-1]
    dx = pairs_for(SPEC.grad, SPEC.dx_weight, is_backward=True)[-1]
    dw = pairs_for(SPEC.grad, SPEC.dw_input, is_backward=True)[-1]
    for name, operand, encoding in (
        ("Y: X", x, y.left),
        ("Y: W", weight, y.right),
        ("dX: dY", dy, dx.left),
        ("dX: W", weight.T, dx.right),
        ("dW: dY", hadamard.rotate(dy, 0).T, dw.left),
        ("dW: X", hadamard.rotate(x, 0).T, dw.right),
    ):
        assert encoding.carrier is not None
        limit = hardware.folding(encoding.qtype.format, encoding.carrier).spread
        results[name].append((spreads(operand, encoding), limit))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", help="a text file")
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--tokens", type=int, default=512, help="a multiple of 32")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = float_model(options.model)
    qat.prepare(model, SPEC)
    results: dict[str, list[tuple[Tensor, int]]] = defaultdict(list)

    def watch(layer: nn.Module, inputs: Any, output: Tensor) -> None:
        output.register_hook(partial(measure, results, layer, inputs[0].detach()))

    for layer in projections(model):
        layer.register_forward_hook(watch)
        layer.weight.requires_grad_(False)  # the operands of dW are enough
    (ids,) = windows(options.text, options.tokens, 1, options.model)
    ids = ids.to(model.device)
    model(ids, labels=ids).loss.backward()

    print("| Operand | Limit | Largest spread | Lines that fit | Tensors that fit |")
    print("| --- " * 5 + "|")
    for name, tensors in results.items():
        limit = tensors[0][1]
        lines = torch.cat([spread for spread, _ in tensors])
        whole = sum(bool(spread.max() <= limit) for spread, _ in tensors)
        share = (lines <= limit).float().mean()
        print(f"| {name} | {limit} | {lines.max():.0f} | {share:.4%} | {whole} of {len(tensors)} |")


if __name__ == "__main__":
    main()
