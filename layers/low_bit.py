"""This module decides which of a layer's three products may run on real low-bit operands.

A product is real only where that gives what the `LayerSpec` describes: both operands must have
formats that the units take, with blocks along the axis that it sums over. Each pair of formats is
compared with the simulation on first use. None of this has run on a GPU.
"""

import logging
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from qat.layers.scaled_mm import SIZE_MULTIPLE, Encoded, Encoding, encode, multiply, recipe_of
from qat.layers.spec import LayerSpec
from qat.qtypes import QType
from qat.qtypes.elements import E2M1, E4M3, E5M2

logger = logging.getLogger(__name__)

_TOLERANCE = 0.005  # of the real product's relative error


class Pair(NamedTuple):
    """The encodings of one product's operands."""

    left: Encoding
    right: Encoding


class LowBitProducts(NamedTuple):
    """The operands of Y = X Wᵀ, dX = dY W and dW = dYᵀ X. With None, a product is simulated."""

    spec: LayerSpec
    y: Pair
    dx: Pair | None
    dw: Pair | None

    def input_grad(
        self, dy: Tensor, weight: Tensor, amax: Tensor | None, block_ranges: Tensor | None
    ) -> Tensor:
        """Return dX, given the float weight and the ranges under which forward rounded it."""
        assert self.dx is not None
        if self.spec.dx_weight is not None:
            amax = block_ranges = None
        right = encode(weight, self.dx.right, 0, amax, block_ranges)
        return multiply(encode(dy, self.dx.left, 1), right, dy.dtype)

    def weight_grad(self, dy: Tensor, x: Tensor, amax: Tensor | None) -> Tensor:
        """Return dW, given the float input and the amax under which forward rounded it."""
        assert self.dw is not None
        if self.spec.dw_input is not None:
            amax = None
        left = encode(dy, self.dw.left, 0, rotate=self.spec.hadamard)
        right = encode(x, self.dw.right, 0, amax, rotate=self.spec.hadamard)
        return multiply(left, right, dy.dtype)


def suits(spec: LayerSpec, weight: Tensor) -> bool:
    """Return whether some device has a forward product for these formats and this weight."""
    is_aligned = all(size % SIZE_MULTIPLE == 0 for size in weight.shape)
    return is_aligned and bool(_forward_pairs(spec))


@cache
def products_for(
    spec: LayerSpec, device: torch.device, dtype: torch.dtype
) -> LowBitProducts | None:
    """Return the products that are real on `device`, or None if not even the forward one is."""
    y = _first_that_works(_forward_pairs(spec), device, dtype)
    if y is None:
        return None
    dx_weight = spec.dx_weight or _if_transposable(spec.weight)
    dw_input = spec.dw_input
    if dw_input is None and not spec.hadamard:  # rotating the rounded X takes it off the grid
        dw_input = _if_transposable(spec.input)
    dx_pairs = pairs_for(spec.dx_grad or spec.grad, dx_weight, is_backward=True)
    dw_pairs = pairs_for(spec.dw_grad or spec.grad, dw_input, is_backward=True)
    dx = _first_that_works(dx_pairs, device, dtype)
    dw = _first_that_works(dw_pairs, device, dtype)
    real = [name for name, pair in (("Y", y), ("dX", dx), ("dW", dw)) if pair is not None]
    logger.info("Real low-bit products for layers with %s: %s.", spec, ", ".join(real))
    return LowBitProducts(spec, y, dx, dw)


def pairs_for(
    left: QType | None, right: QType | None, is_backward: bool = False
) -> tuple[Pair, ...]:
    """Return the ways in which some device multiplies these formats, the fastest first."""
    recipe = recipe_of(left)
    if left is None or right is None or recipe is None or recipe != recipe_of(right):
        return ()
    native = Pair(Encoding(left, recipe), Encoding(right, recipe))
    if recipe != "BlockWise1x32" or {left.format.element, right.format.element} != {E2M1}:
        return (native,)
    # Without FP4 units, MXFP4 fits the FP8 ones. Only one operand may be in the wider E5M2.
    carrier = E4M3
    if is_backward:
        carrier = E5M2
    return native, Pair(Encoding(left, "RowWise", carrier), Encoding(right, "RowWise", E4M3))


def problem(pair: Pair, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return how the real product fails or differs from the simulated one, if it does."""
    needs_blackwell = device.type == "cuda" and pair.left.recipe.startswith("BlockWise")
    if needs_blackwell and torch.cuda.get_device_capability(device) < (10, 0):
        return "its units take no block scales"  # a kernel that traps would end the process
    try:
        left = _trial_operand(144, pair.left, device, dtype)
        right = _trial_operand(160, pair.right, device, dtype)
        real = multiply(left, right, dtype)
    except Exception as error:  # torch has many ways to say that a device lacks the kernel
        return str(error).strip().split("\n")[0]
    with torch.autocast("cpu", enabled=False):
        simulated = left.simulate(torch.float32).cpu() @ right.simulate(torch.float32).cpu().T
    relative_error = float((real.cpu() - simulated).norm() / simulated.norm())
    if relative_error < _TOLERANCE:
        return None
    return f"it differs from the simulation by {relative_error:.1%}"


def _forward_pairs(spec: LayerSpec) -> tuple[Pair, ...]:
    for qtype in (spec.input, spec.weight):
        if qtype is not None and qtype.format.stochastic:  # backward could not repeat it
            return ()
    return pairs_for(spec.input, spec.weight)


def _if_transposable(qtype: QType | None) -> QType | None:
    """Return `qtype` if its scales serve both axes: one for the tensor, or for square tiles."""
    if qtype is None or qtype.format.span == "row":
        return None
    across, along = qtype.format.block
    if across != along:
        return None
    return qtype


def _trial_operand(
    rows: int, encoding: Encoding, device: torch.device, dtype: torch.dtype
) -> Encoded:
    """Return a random operand whose blocks differ in size, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(rows)
    exponents = torch.rand(rows, 8, generator=generator, device="cpu").repeat_interleave(32, 1)
    value = torch.randn(rows, 256, generator=generator, device="cpu") * 8**exponents
    seed = None
    if encoding.qtype.format.stochastic:  # a new one would advance the run's random state
        seed = torch.tensor([1, 2], device=device)
    return encode(value.to(device, dtype), encoding, 1, seed=seed)


@cache
def _first_that_works(
    pairs: tuple[Pair, ...], device: torch.device, dtype: torch.dtype
) -> Pair | None:
    """Try the real products once, and log it if the simulation has to stay."""
    reason = None
    for pair in pairs:
        reason = problem(pair, device, dtype)
        if reason is None:
            return pair
    if pairs:
        left, right = pairs[0]
        logger.warning(
            "The product of %s and %s stays simulated on %s: %s", left, right, device, reason
        )
    return None
