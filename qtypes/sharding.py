"""Running the quantizer on a DTensor, with the results that the whole tensor would give."""

from collections.abc import Callable, Mapping
from typing import Any

from torch import Tensor


def is_sharded(x: Tensor) -> bool:
    return type(x) is not Tensor and hasattr(x, "device_mesh")


def locally(x: Any, spans: Mapping[int, int], function: Callable[..., Tensor]) -> Tensor:
    """`function` on each process's part of `x`. Differentiable if `function` is.

    `spans` says how many neighbours along each axis it needs together; a split that would part
    them is gathered first. `function` also gets `part`, which cuts a tensor with an entry for each
    block as `x` is cut.
    """
    from torch.distributed.tensor import DTensor, Replicate

    mesh, (placement,) = x.device_mesh, x.placements
    spans = {dim % x.ndim: span for dim, span in spans.items()}
    axis = placement.dim % x.ndim if placement.is_shard() else None
    whole = axis is None or x.shape[axis] % (mesh.size() * spans.get(axis, 1))
    kept = [Replicate() if whole else placement]

    def part(blocks: Tensor) -> Tensor:
        return blocks if whole else blocks.chunk(mesh.size(), axis)[mesh.get_local_rank()]  # type: ignore[arg-type]

    result = DTensor.from_local(function(x.redistribute(mesh, kept).to_local(), part), mesh, kept)
    return result if axis is None else result.redistribute(mesh, [placement])


def largest_of_parts(x: Any, function: Callable[[Tensor], Tensor]) -> Tensor:
    from torch.distributed.tensor import DTensor, Partial

    if not x.placements[0].is_shard():
        return function(x.full_tensor())
    found = DTensor.from_local(function(x.to_local()), x.device_mesh, [Partial("max")])
    return found.full_tensor()
