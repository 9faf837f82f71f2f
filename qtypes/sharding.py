"""Running the quantizer on a DTensor, with the results that the unsharded tensor would give."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def is_sharded(x: Tensor) -> bool:
    """Return whether `x` is a DTensor, without importing `torch.distributed`."""
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def locally(x: Any, spans: Mapping[int, int], function: Callable[..., Tensor]) -> Tensor:
    """Apply `function` to each rank's shard of `x`. This is differentiable if `function` is.

    Args:
        x: A DTensor on a one-dimensional mesh.
        spans: By axis, how many neighbouring values `function` needs together. If the shards
            would split such a group, `x` is gathered first.
        function: It is called as `function(shard, shard_blocks)`. `shard_blocks` takes a tensor
            with an entry for each block of `x`, and returns the entries of this rank's shard.

    Returns:
        A DTensor that is sharded as `x` is.
    """
    from torch.distributed.tensor import DTensor, Replicate

    mesh = x.device_mesh
    (placement,) = x.placements
    spans = {dim % x.ndim: span for dim, span in spans.items()}
    stays_sharded = False
    if placement.is_shard():
        axis = placement.dim % x.ndim
        stays_sharded = x.shape[axis] % (mesh.size() * spans.get(axis, 1)) == 0
    working_placement = placement if stays_sharded else Replicate()

    def shard_blocks(blocks: Tensor) -> Tensor:
        if not stays_sharded:
            return blocks
        return blocks.chunk(mesh.size(), axis)[mesh.get_local_rank()]

    shard = x.redistribute(mesh, [working_placement]).to_local()
    result = DTensor.from_local(function(shard, shard_blocks), mesh, [working_placement])
    if placement.is_shard():
        return result.redistribute(mesh, [placement])
    return result


def max_over_shards(x: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
    """Apply `function` to each rank's shard of the DTensor `x`, and all-reduce the maximum."""
    from torch.distributed.tensor import DTensor, Partial

    if not x.placements[0].is_shard():
        return function(x.full_tensor())
    local_result = function(x.to_local())
    return DTensor.from_local(local_result, x.device_mesh, [Partial("max")]).full_tensor()
