"""This module decides where the forward product may run on real low-bit operands.

It has not run on a GPU. Each pair of formats is compared with the simulation on first use.
"""

import logging
from functools import cache

import torch
from torch import Tensor

from qat.layers.core import Operand
from qat.layers.scaled_mm import ScaledMatmul, encode, recipe_of
from qat.layers.spec import LayerSpec
from qat.qtypes import QType
from qat.qtypes.ops import quantize, tensor_range

logger = logging.getLogger(__name__)

_SIZE_MULTIPLE = 32  # the kernels take only weights whose sizes are multiples of this
_TOLERANCE = 0.005  # of the real product's relative error


def suits(spec: LayerSpec, weight: Tensor) -> bool:
    """Return whether some device has a kernel for a layer of these formats and this weight."""
    recipe = recipe_of(spec.weight)
    if recipe is None or recipe != recipe_of(spec.input):
        return False
    return all(size % _SIZE_MULTIPLE == 0 for size in weight.shape)


@torch.no_grad()
def product_for(x: Operand, weight: Operand, spec: LayerSpec) -> ScaledMatmul | None:
    """Return the real product of these operands, or None where the simulation must serve."""
    assert spec.input is not None and spec.weight is not None
    if len(x.value) == 0:
        return None
    if not _matches_simulation(spec.input, spec.weight, x.value.device, x.quantized.dtype):
        return None
    return ScaledMatmul(encode(x, spec.input), encode(weight, spec.weight))


def problem(inputs: QType, weights: QType, device: torch.device, dtype: torch.dtype) -> str | None:
    """Return how the real product fails or differs from the simulated one, if it does."""
    x = _trial_operand(144, inputs, device, dtype)
    weight = _trial_operand(160, weights, device, dtype)
    try:
        product = ScaledMatmul(encode(x, inputs), encode(weight, weights))
        real = product.output(x.value, weight.value, None)
    except Exception as error:  # torch has many ways to say that a device lacks the kernel
        return str(error).strip().split("\n")[0]
    with torch.autocast("cpu", enabled=False):
        simulated = x.quantized.cpu() @ weight.quantized.cpu().T
    relative_error = float((real.cpu() - simulated).norm() / simulated.norm())
    if relative_error < _TOLERANCE:
        return None
    return f"it differs from the simulation by {relative_error:.1%}"


def _trial_operand(rows: int, qtype: QType, device: torch.device, dtype: torch.dtype) -> Operand:
    """Return a random operand whose blocks differ in size, so that a misplaced scale shows."""
    generator = torch.Generator().manual_seed(rows)
    exponents = torch.rand(rows, 8, generator=generator, device="cpu").repeat_interleave(32, 1)
    value = torch.randn(rows, 256, generator=generator, device="cpu") * 8**exponents
    value = value.to(device, dtype)
    amax = None
    if qtype.format.has_tensor_scale:
        amax = tensor_range(value, qtype)
    return Operand(value, quantize(value, qtype, whole_range=amax, dtype=torch.float32), amax)


@cache
def _matches_simulation(
    inputs: QType, weights: QType, device: torch.device, dtype: torch.dtype
) -> bool:
    """Try the real product once, and log it if the simulation has to stay."""
    reason = problem(inputs, weights, device, dtype)
    if reason is not None:
        logger.warning(
            "The product of %s and %s stays simulated on %s: %s", inputs, weights, device, reason
        )
    return reason is None
