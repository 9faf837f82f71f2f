"""Engines compute a step's gradients: in one process, under DDP, or under FSDP2 and DTensor.

An engine's constructor moves the models to the device, and divides them among the processes. The
engine for pipeline parallelism is in `pipeline.py`.
"""

from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from qat.structure.stacks import stack_of
from qat.training.gradients import total_norm
from qat.training.narrow_gather import narrow_block, narrow_root
from qat.training.objective import Objective
from qat.training.randomness import seed_generators
from qat.training.subnormals import SubnormalFlush
from qat.training.tensor_parallel import layout_of_block, split_block
from qat.training.world import World, fsdp_options
from qat.utils.batches import as_dict


class MicroBatch(NamedTuple):
    """The rows of one forward and backward pass."""

    inputs: dict[str, Tensor]
    seed: int
    """Seeds dropout and stochastic rounding, so that a checkpoint needs no generator's state."""
    distils: bool
    """Whether the loss is the KL divergence from the teacher, or else that of the labels."""
    weight: Tensor
    """The weight of each prediction in the step's loss."""


class Engine:
    """Trains in a single process. Subclasses divide the work among several.

    Attributes:
        replicas: The number of data-parallel parts into which a batch is cut.
        replica: The index of this process's part.
        copies: The number of processes whose `backward` returns the same loss.
    """

    replicas = 1
    replica = 0
    copies = 1

    def __init__(self, objective: Objective, world: World) -> None:
        self.world = world
        self.module: Any = objective
        if not world.splits_model:
            materialise(objective, world.device)
            # The bf16 instructions take subnormal values for zero by themselves.
            if world.device.type == "cpu" and objective.precision == "no":
                SubnormalFlush().apply(objective.student)

    def backward(self, batches: Sequence[MicroBatch], scale: Tensor | float) -> Tensor:
        """Accumulate the gradient of `scale` times the loss of all processes.

        Returns this process's part of that loss, without the scale.
        """
        device = self.world.device
        total = torch.zeros((), device=device)
        for batch in batches:
            seed_generators(batch.seed, device)
            with self._synchronising(batch is batches[-1]):
                loss = self.module(as_dict(batch.inputs, device), batch.distils) * batch.weight
                # DDP and FSDP average the replicas' gradients, where we need their sum.
                (loss * (scale * self.replicas)).backward()
            total += loss.detach()
        return total

    def gradient_norm(self, parameters: Sequence[nn.Parameter]) -> Tensor:
        """Return the norm of the whole model's gradient, which is the same in every process."""
        return total_norm(parameters, self.world.device)

    def _synchronising(self, is_last: bool) -> AbstractContextManager[object]:
        """Return the context for a micro-batch. Only the last must exchange its gradients."""
        return nullcontext()


class Replicated(Engine):
    """DDP: each process holds the whole model, and takes a part of the batch."""

    def __init__(self, objective: Objective, world: World) -> None:
        super().__init__(objective, world)
        self.replicas = world.size
        self.replica = world.rank
        self.module = nn.parallel.DistributedDataParallel(
            objective,
            broadcast_buffers=False,
            init_sync=False,
            gradient_as_bucket_view=True,
            find_unused_parameters=True,  # Such as a pooler's, or DeepSeek 3.2's indexer.
        )

    def _synchronising(self, is_last: bool) -> AbstractContextManager[object]:
        if is_last:
            return nullcontext()
        return self.module.no_sync()


class Sharded(Engine):
    """FSDP2, tensor parallelism or both.

    Each block is sharded before the next is copied, so no process holds the whole model in fp32.
    """

    def __init__(self, objective: Objective, world: World) -> None:
        from torch.distributed.device_mesh import init_device_mesh
        from torch.distributed.fsdp import fully_shard

        super().__init__(objective, world)
        self.replicas = world.size // world.tp_size
        self.copies = world.tp_size
        mesh = init_device_mesh(
            world.device.type, (self.replicas, world.tp_size), mesh_dim_names=("dp", "tp")
        )
        self.replica = mesh["dp"].get_local_rank()
        options: dict[str, Any] = {"mesh": mesh["dp"], **fsdp_options()}

        inside_blocks: set[nn.Module] = set()
        for model in objective.models:
            for block in stack_of(model):
                materialise(block, world.device)
                if world.tp_size > 1:
                    split_block(block, layout_of_block(model, block), mesh["tp"])
                else:
                    narrow_block(block, is_teacher=model is objective.teacher)
                if self.replicas > 1:
                    fully_shard(block, **options)
            inside_blocks.update(stack_of(model).modules())

        materialise(objective, world.device, skip=inside_blocks)
        if self.replicas > 1:
            options["reshard_after_forward"] = False  # The backward pass needs the head at once.
            narrow_root(objective, inside_blocks)
            fully_shard(objective, **options)


def materialise(module: nn.Module, device: torch.device, skip: Iterable[nn.Module] = ()) -> None:
    """Give the parameters and buffers of `module` memory of their own on `device`, in fp32.

    They may be mapped from files, or share device memory with another model, so each is copied.
    That happens one tensor at a time, and the old one is let go at once. Integer buffers keep their
    dtype, and the modules in `skip` keep their own tensors.
    """
    skipped = set(skip)
    owners = [owner for owner in module.modules() if owner not in skipped]
    # A tied weight has several owners, and is copied once.
    parameters = dict.fromkeys(p for owner in owners for p in owner.parameters(recurse=False))
    for parameter in parameters:
        if not _is_placeholder(parameter):
            parameter.data = _copy_to(device, parameter.data)
    for owner in owners:
        for name, buffer in owner.named_buffers(recurse=False):
            setattr(owner, name, _copy_to(device, buffer))


def _copy_to(device: torch.device, tensor: Tensor) -> Tensor:
    """Return a copy on `device`, in fp32 if the tensor holds floats."""
    dtype = tensor.dtype
    if tensor.is_floating_point():
        dtype = torch.float32
    # A single `.to(device, dtype)` would upcast on the host, and send twice the bytes.
    uploaded = tensor.to(device)
    return uploaded.to(dtype, copy=uploaded is tensor)


def _is_placeholder(parameter: Tensor) -> bool:
    """Return whether this is one expanded zero, which keeps the shape of a compact weight."""
    return parameter.ndim > 0 and not any(parameter.stride())
