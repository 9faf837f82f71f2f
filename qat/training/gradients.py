"""The norm and the clipping of gradients that may be plain tensors or sharded DTensors."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate


def by_layout(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Group tensors for fused operations, which cannot mix DTensors with plain ones, nor meshes."""
    groups: dict[object, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if isinstance(tensor, DTensor):
            groups[tensor.device_mesh, tensor.placements].append(tensor)
        else:
            groups[None].append(tensor)
    return list(groups.values())


def total_norm(parameters: Sequence[nn.Parameter], device: torch.device) -> Tensor:
    """Return the L2 norm of all gradients on `device`, counting the shards of every process."""
    total = torch.zeros((), device=device)
    for grads in _gradients_by_layout(parameters):
        total += _squared_norm(grads, device)
    return total.sqrt()


def scale_gradients(parameters: Sequence[nn.Parameter], factor: float) -> None:
    """Multiply all gradients by `factor`, in place."""
    for grads in _gradients_by_layout(parameters):
        # The public `clip_grads_with_norm_` cannot take a plain norm for sharded gradients.
        torch._foreach_mul_(grads, factor)


def _gradients_by_layout(parameters: Sequence[nn.Parameter]) -> list[list[Tensor]]:
    return by_layout(parameter.grad for parameter in parameters if parameter.grad is not None)


def _squared_norm(grads: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return the squared norm, over all processes, of gradients that have one layout.

    Offloaded gradients are on the CPU, where NCCL cannot reduce them. So torch gets only the local
    shards, and their norm moves to `device` before it is summed.
    """
    if not isinstance(grads[0], DTensor):
        return torch.nn.utils.get_total_norm(grads).to(device).square()
    mesh = grads[0].device_mesh
    placements = list(grads[0].placements)
    for axis, placement in enumerate(placements):
        if placement.is_partial():  # The norm of a sum does not follow from those of its terms.
            placements[axis] = Replicate()
    shards = [cast(DTensor, grad).redistribute(mesh, placements).to_local() for grad in grads]
    squared = torch.nn.utils.get_total_norm(shards).to(device).square()
    for axis, placement in enumerate(placements):
        if not placement.is_replicate():
            dist.all_reduce(squared, group=mesh.get_group(axis))
    return squared
