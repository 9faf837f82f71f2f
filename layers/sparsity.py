"""Activation sparsity zeroes the smallest inputs of each token."""

import torch.nn.functional as F
from torch import Tensor

from qat.layers.spec import LayerSpec
from qat.qtypes.ops import keep_mask
from qat.qtypes.sharding import is_sharded, locally


def sparsify(x: Tensor, spec: LayerSpec) -> Tensor:
    """Return a copy of `x` without the entries that `spec` drops, which get no gradient either.

    Among equal magnitudes the first is dropped first. A NaN counts as the largest, so it stays.
    """
    if not (spec.sparsity or spec.threshold):
        return x
    width = x.shape[-1]
    if is_sharded(x):
        spans = {-1: _compared_together(spec, width)}
        return locally(x, spans, lambda shard, _: sparsify(shard, spec))

    if spec.threshold:
        keep = ~(x.detach().abs() < spec.threshold)  # unlike `>=`, this keeps a NaN
    elif isinstance(spec.sparsity, str):
        kept, group_size = _pattern(spec.sparsity)
        groups = F.pad(x.detach(), (0, -width % group_size)).unflatten(-1, (-1, group_size))
        keep = keep_mask(groups, group_size - kept).flatten(-2)[..., :width]
    else:
        dropped = int(spec.sparsity * width)
        if dropped == 0:
            return x
        keep = keep_mask(x, dropped)
    return x * keep  # on a CPU, `where` is much slower than a product


def _compared_together(spec: LayerSpec, width: int) -> int:
    """Return how many neighbouring inputs decide together which of them are dropped."""
    if spec.threshold:
        return 1
    if isinstance(spec.sparsity, str):
        _, group_size = _pattern(spec.sparsity)
        return group_size
    return width


def _pattern(sparsity: str) -> tuple[int, int]:
    """Return N and M of the pattern "N:M"."""
    kept, group_size = sparsity.split(":")
    return int(kept), int(group_size)
