"""Zeroing the smallest inputs of each token."""

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.layers.spec import LayerSpec
from qat.qtypes.ops import keep_mask
from qat.qtypes.sharding import is_sharded, locally


def sparsify(x: Tensor, spec: LayerSpec) -> Tensor:
    """A copy of `x` without the entries that `spec` drops; these get no gradient either.

    Among equal magnitudes the first goes first. A NaN counts as the largest, so it stays.
    """
    if not (spec.sparsity or spec.threshold):
        return x
    width = x.shape[-1]
    if is_sharded(x):
        span = int(spec.sparsity.split(":")[1]) if isinstance(spec.sparsity, str) else width
        return locally(x, {-1: 1 if spec.threshold else span}, lambda part, _: sparsify(part, spec))
    if spec.threshold:
        keep = ~(x.detach().abs() < spec.threshold)
    elif isinstance(spec.sparsity, str):
        kept, size = (int(n) for n in spec.sparsity.split(":"))
        runs = F.pad(x.detach(), (0, -width % size)).unflatten(-1, (-1, size))
        keep = keep_mask(runs, size - kept).flatten(-2)[..., :width]
    elif count := int(spec.sparsity * width):
        keep = keep_mask(x, count)
    else:
        return x
    # On a CPU, `where` takes twenty times as long.
    mask = keep.view(torch.uint8)
    return x * mask if x.requires_grad else mask.to(x.dtype).mul_(x)
