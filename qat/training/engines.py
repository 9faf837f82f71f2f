"""How a step's gradients come about in one process, under DDP and under FSDP2."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple, cast

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Replicate

from qat.layers.loss import Logits
from qat.structure.stacks import stack_of
from qat.tasks.base import Task
from qat.training.teacher import CACHED, TeacherCache
from qat.training.tensor_parallel import layout_of_block, split_block
from qat.training.token_rows import ROWS
from qat.training.world import World, fsdp_options
from qat.utils.batches import Inputs, as_dict
from qat.utils.devices import autocast


class MicroBatch(NamedTuple):
    inputs: dict[str, Tensor]
    seed: int  # for dropout and stochastic rounding, so that no generator has to be saved
    distils: bool
    weight: Tensor  # of each prediction in the step's loss


class Objective(nn.Module):
    """The summed loss. Both models are its children, so DDP and FSDP see the chunked head too."""

    head_weight: Tensor | None
    head_bias: Tensor | None

    def __init__(
        self,
        task: Task,
        student: nn.Module,
        teacher: nn.Module | TeacherCache | None,
        chunked: bool,
        precision: str,
    ) -> None:
        super().__init__()
        self.task, self.student, self.chunked, self.precision = task, student, chunked, precision
        self.teacher = teacher if isinstance(teacher, nn.Module) else None
        head = teacher.head if isinstance(teacher, TeacherCache) else Logits(torch.empty(0))
        self.softcap = head.softcap
        # A head that neither trains nor is rounded is the teacher's too.
        own = task.head(student)
        self.shares_head = own is not None and not _trains_whole(own)
        self.shares_head &= getattr(teacher, "is_source", True)
        for name, tensor in (("head_weight", head.weight), ("head_bias", head.bias)):
            kept = None if tensor is None or self.shares_head else tensor.detach()
            self.register_buffer(name, kept, persistent=False)

    @property
    def models(self) -> list[nn.Module]:
        return [self.student] if self.teacher is None else [self.student, self.teacher]

    def forward(self, batch: Inputs, distils: bool) -> Tensor:
        batch, target = dict(batch), None
        with autocast(batch["labels"].device, self.precision):
            if (hidden := batch.pop(CACHED, None)) is not None:
                target = Logits(hidden.flatten(0, -2), *self._head(), self.softcap)
            elif distils and self.teacher is not None:
                with torch.no_grad():
                    target = self.task.predict(self.teacher, batch, self.chunked)
            return self.task.loss(self.student, batch, target, self.chunked)

    def _head(self) -> tuple[Tensor | None, Tensor | None]:
        if not self.shares_head:
            return self.head_weight, self.head_bias
        head = cast(nn.Linear, self.task.head(self.student))
        return head.weight, head.bias


class Engine:
    """One process. Subclasses divide the work."""

    replicas, replica = 1, 0  # how many parts a batch is cut into, and which is ours
    copies = 1  # how many processes report the same loss

    def __init__(self, objective: Objective, world: World) -> None:
        self.world = world
        self.module: Any = objective
        if not world.splits_model:
            materialise(objective, world.device)

    def backward(self, batches: Sequence[MicroBatch], scale: Tensor | float) -> Tensor:
        """Accumulate the gradient of `scale` times the loss of all processes. Returns our loss."""
        total = torch.zeros((), device=self.world.device)
        for index, (inputs, seed, distils, weight) in enumerate(batches):
            torch.manual_seed(seed)
            with nullcontext() if index == len(batches) - 1 else self._unsynchronised():
                loss = self.module(as_dict(inputs, self.world.device), distils) * weight
                (loss * (scale * self.replicas)).backward()  # the replicas' gradients are averaged
            total += loss.detach()
        return total

    def gradient_norm(self, parameters: Sequence[nn.Parameter]) -> Tensor:
        total = torch.zeros((), device=self.world.device)
        for grads in by_layout(p.grad for p in parameters if p.grad is not None):
            total += _squared_norm(grads, self.world.device)
        return total.sqrt()

    def _unsynchronised(self) -> AbstractContextManager[object]:
        return nullcontext()


class Replicated(Engine):
    def __init__(self, objective: Objective, world: World) -> None:
        super().__init__(objective, world)
        self.replicas, self.replica = world.size, world.rank
        # Looking for unused parameters, such as a pooler's, costs a walk over the graph.
        plain = objective.task.head(objective.student) is not None
        self.module = nn.parallel.DistributedDataParallel(
            objective,
            broadcast_buffers=False,
            init_sync=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=not plain,
        )

    def _unsynchronised(self) -> AbstractContextManager[object]:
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
        for model, block in ((m, block) for m in objective.models for block in stack_of(m)):
            materialise(block, world.device)
            if world.tp_size > 1:
                split_block(block, layout_of_block(model, block), mesh["tp"])
            if self.replicas > 1:
                fully_shard(block, **options)
        blocks = {m for model in objective.models for m in stack_of(model).modules()}
        materialise(objective, world.device, skip=blocks)
        if self.replicas > 1:
            options["reshard_after_forward"] = False  # backward needs the head at once
            fully_shard(objective, **options)


def _trains_whole(head: nn.Module) -> bool:
    """Return whether the head's own weight or bias trains. Trained rows leave both as they are."""
    return any(p.requires_grad for name, p in head.named_parameters() if name != ROWS)


def _squared_norm(grads: Sequence[Tensor], device: torch.device) -> Tensor:
    """Return the squared norm, over all processes, of gradients that have one layout.

    Offloaded gradients are on the CPU, where NCCL cannot reduce them. So torch gets only the local
    shards, and their norm moves to `device` before it is summed.
    """
    if not isinstance(grads[0], DTensor):
        return torch.nn.utils.get_total_norm(grads).to(device).square()
    mesh, placements = grads[0].device_mesh, list(grads[0].placements)
    for axis, placement in enumerate(placements):
        if placement.is_partial():  # the norm of a sum does not follow from those of its terms
            placements[axis] = Replicate()
    shards = [cast(DTensor, grad).redistribute(mesh, placements).to_local() for grad in grads]
    squared = torch.nn.utils.get_total_norm(shards).to(device).square()
    for axis, placement in enumerate(placements):
        if not placement.is_replicate():
            dist.all_reduce(squared, group=mesh.get_group(axis))
    return squared


def materialise(module: nn.Module, device: torch.device, skip: Iterable[nn.Module] = ()) -> None:
    """Copy mapped parameters and buffers into memory of our own, as fp32."""
    owners = set(module.modules()) - set(skip)
    for parameter in {p for owner in owners for p in owner.parameters(recurse=False)}:
        if (
            any(parameter.stride()) or not parameter.ndim
        ):  # else it only stands for a compact weight
            parameter.data = parameter.data.to(device, torch.float32, copy=True)
    for owner in owners:
        for name, buffer in owner.named_buffers(recurse=False):
            dtype = torch.float32 if buffer.is_floating_point() else None
            setattr(owner, name, buffer.to(device, dtype, copy=True))


def by_layout(tensors: Iterable[Tensor]) -> list[list[Tensor]]:
    """Fused operations cannot mix plain tensors and DTensors, nor two meshes."""
    groups = defaultdict(list)
    for tensor in tensors:
        layout = (tensor.device_mesh, tensor.placements) if isinstance(tensor, DTensor) else None
        groups[layout].append(tensor)
    return list(groups.values())
