"""How a step's gradients come about in one process, under DDP and under FSDP2."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.qtypes.sharding import is_sharded
from qat.runs.settings import TrainSettings
from qat.structure.stacks import stack_of
from qat.tasks.heads import token_losses
from qat.training.tensor_parallel import split_block
from qat.training.world import World, fsdp_options
from qat.utils.batches import as_dict
from qat.utils.devices import autocast


class MicroBatch(NamedTuple):
    inputs: dict[str, Tensor]
    seed: int  # for dropout and stochastic rounding, so that no generator has to be saved


class Objective(nn.Module):
    """The summed loss. Both models are its children, so DDP and FSDP see the chunked head too."""

    def __init__(self, student: nn.Module, teacher: nn.Module | None, settings: TrainSettings):
        super().__init__()
        self.student, self.teacher = student, teacher
        self.chunked, self.precision = settings.policies, settings.mixed_precision

    @property
    def models(self) -> list[nn.Module]:
        return [self.student] if self.teacher is None else [self.student, self.teacher]

    def forward(self, batch: dict[str, Tensor]) -> Tensor:
        with autocast(batch["input_ids"].device, self.precision):
            return token_losses(self.student, batch, self.teacher, self.chunked)


class Engine:
    """One process. Subclasses divide the work."""

    replicas, replica = 1, 0  # how many parts a batch is cut into, and which is ours
    copies = 1  # how many processes report the same loss

    def __init__(self, objective: Objective, world: World) -> None:
        self.world = world
        self.module: Any = objective

    def backward(self, batches: Sequence[MicroBatch], scale: Tensor | float) -> Tensor:
        """Accumulate the gradient of `scale` times the loss of all processes. Returns our loss."""
        total = torch.zeros((), device=self.world.device)
        for index, (inputs, seed) in enumerate(batches):
            torch.manual_seed(seed)
            with nullcontext() if index == len(batches) - 1 else self._unsynchronised():
                loss = self.module(as_dict(inputs, self.world.device))
                (loss * (scale * self.replicas)).backward()  # the replicas' gradients are averaged
            total += loss.detach()
        return total

    def gradient_norm(self, parameters: Sequence[nn.Parameter]) -> Tensor:
        grads = by_layout(p.grad for p in parameters if p.grad is not None)
        norms = [torch.nn.utils.get_total_norm(group) for group in grads]
        whole = [(n.full_tensor() if is_sharded(n) else n).to(self.world.device) for n in norms]  # type: ignore[attr-defined]
        return (
            torch.stack([torch.zeros((), device=self.world.device), *whole]).square().sum().sqrt()
        )

    def _unsynchronised(self) -> AbstractContextManager[Any]:
        return nullcontext()


class Replicated(Engine):
    def __init__(self, objective: Objective, world: World) -> None:
        super().__init__(objective, world)
        self.replicas, self.replica = world.size, world.rank
        self.module = nn.parallel.DistributedDataParallel(
            objective, broadcast_buffers=False, init_sync=False, gradient_as_bucket_view=True
        )

    def _unsynchronised(self) -> AbstractContextManager[Any]:
        return self.module.no_sync()


class Sharded(Engine):
    """FSDP2, tensor parallelism or both. Blocks leave their files one at a time."""

    def __init__(self, objective: Objective, world: World) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(objective, world)
        shape = (world.size // world.tp_size, world.tp_size)
        mesh = init_device_mesh(world.device.type, shape, mesh_dim_names=("dp", "tp"))
        self.replicas, self.replica = shape[0], mesh["dp"].get_local_rank()
        self.copies = world.tp_size
        options: dict[str, Any] = {"mesh": mesh["dp"], **fsdp_options()}
        for block in (block for model in objective.models for block in stack_of(model)):
            materialise(block, world.device)
            if world.tp_size > 1:
                split_block(block, mesh["tp"])
            if self.replicas > 1:
                fully_shard(block, **options)
        blocks = {m for model in objective.models for m in stack_of(model).modules()}
        materialise(objective, world.device, skip=blocks)
        if self.replicas > 1:
            options["reshard_after_forward"] = False  # backward needs the head at once
            fully_shard(objective, **options)


def materialise(module: nn.Module, device: torch.device, skip: Iterable[nn.Module] = ()) -> None:
    """Copy mapped parameters and buffers into memory of our own, as fp32."""
    owners = set(module.modules()) - set(skip)
    for parameter in {p for owner in owners for p in owner.parameters(recurse=False)}:
        parameter.data = parameter.data.to(device, torch.float32, copy=True)
    for owner in owners:
        for name, buffer in owner.named_buffers(recurse=False):
            dtype = torch.float32 if buffer.is_floating_point() else None
            setattr(owner, name, buffer.to(device, dtype, copy=True))


def by_layout(tensors: Iterable[Any]) -> list[list[Any]]:
    """Fused operations cannot mix plain tensors and DTensors, nor two meshes."""
    groups = defaultdict(list)
    for tensor in tensors:
        layout = (tensor.device_mesh, tensor.placements) if is_sharded(tensor) else None
        groups[layout].append(tensor)
    return list(groups.values())
