"""Whole blocks on successive processes, driven by `torch.distributed.pipelining`."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from qat.structure.stacks import stack_of
from qat.training.engines import Engine, MicroBatch, Objective, materialise
from qat.training.teacher import CACHED
from qat.training.world import World
from qat.utils.batches import as_dict, call
from qat.utils.devices import autocast

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def check_pipeline(model: nn.Module, size: int) -> None:
    count = len(stack_of(model))
    if count < size:
        raise ValueError(f"shard gives whole blocks to processes; sizes that work: 2 to {count}")


class Pipeline(Engine):
    """Every process keeps the models' own code, and skips the blocks that are elsewhere."""

    def __init__(self, objective: Objective, world: World) -> None:
        super().__init__(objective, world)
        self.stage = _Stage(objective, world)
        if world.rank == world.size - 1:
            materialise(objective, world.device, skip=list(objective.modules())[1:])
        self._schedule: Any = None
        self._ends = dist.new_group([0, world.size - 1])
        self._shared = [p for p in self.stage.parts[0].shared if p.requires_grad]

    def backward(self, batches: Sequence[MicroBatch], scale: Tensor | float) -> Tensor:
        world, count = self.world, len(batches)
        if self._schedule is None:
            stage = PipelineStage(self.stage, world.rank, world.size, world.device)
            kind = Schedule1F1B if count >= world.size else ScheduleGPipe
            self._schedule = kind(stage, count, lambda loss, w: (loss * w).sum(), scale_grads=False)
        self.stage.batches, numbers, losses = batches, torch.arange(count), []  # type: ignore[var-annotated]
        if world.rank == 0:
            self._schedule.step(numbers.to(world.device), number=numbers)
        elif world.rank < world.size - 1:
            self._schedule.step(number=numbers)
        else:
            weights = torch.ones(count, device=world.device) * scale
            self._schedule.step(number=numbers, target=weights, losses=losses)
        for parameter in self._shared:  # tied weights: both ends hold one, and step it alike
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad, group=self._ends)
        return sum(losses, torch.zeros((), device=world.device)).detach() / scale

    def gradient_norm(self, parameters: Sequence[nn.Parameter]) -> Tensor:
        twice = set() if self.world.is_rank_zero else set(self._shared)
        ours = super().gradient_norm([p for p in parameters if p not in twice])
        return self.world.sum(ours.square()).sqrt()


class _Stage(nn.Module):
    """The student's and the teacher's hidden states travel together."""

    def __init__(self, objective: Objective, world: World) -> None:
        super().__init__()
        self.objective, self.device = objective, world.device
        self.is_rank_zero, self.is_last = world.rank == 0, world.rank == world.size - 1
        self.parts = [_Part(model, world) for model in objective.models]
        self.batches: Sequence[MicroBatch] = ()

    def forward(self, received: Tensor, number: Tensor) -> Tensor:
        inputs, seed, distils, weight = self.batches[int(number)]
        batch = as_dict(inputs, self.device)
        torch.manual_seed(seed)
        for index, part in enumerate(self.parts):
            part.received = None if self.is_rank_zero else received[:, index]
        if self.is_last:
            loss: Tensor = self.objective(batch, distils) * weight
            return loss[None]
        batch.pop(CACHED, None)
        with autocast(self.device, self.objective.precision):
            hidden = [self.parts[0].run(batch)]
            with torch.no_grad():
                hidden += [part.run(batch) for part in self.parts[1:]]
        return torch.stack(hidden, 1)


class _HandOver(Exception):
    """Carries the hidden states out of a model's forward pass."""


class _Part:
    def __init__(self, model: "PreTrainedModel", world: World) -> None:
        self.model = model
        self.received: Tensor | None = None
        blocks = stack_of(model)
        inside = set(blocks.parameters())
        begin, end = (len(blocks) * n // world.size for n in (world.rank, world.rank + 1))
        for index, block in enumerate(blocks):
            if not begin <= index < end:
                _empty(block)
                vars(block)["forward"] = _skip if index < begin else _hand_over
        blocks[begin].register_forward_pre_hook(self._receive, with_kwargs=True)

        is_first, is_last = world.rank == 0, world.rank == world.size - 1
        embedding, head = model.get_input_embeddings(), model.get_output_embeddings()
        # Position embeddings and the final norm are small, so both ends simply hold them too.
        alone = set(embedding.parameters()) ^ set(head.parameters())
        outside = [p for p in model.parameters() if p not in alone and p not in inside]
        if not is_first:
            vars(embedding)["forward"] = partial(_zeros, embedding.weight.shape[1])
            _empty(embedding)
        if not is_last:
            _empty(head)
        materialise(model, world.device)
        self.shared = outside if is_first or is_last else []
        for parameter in () if self.shared else outside:
            parameter.requires_grad_(False)

    def run(self, batch: dict[str, Tensor]) -> Tensor:
        try:
            call(self.model, batch)
        except _HandOver as handed:
            hidden: Tensor = handed.args[0]
            return hidden
        raise ValueError(
            "this model does not run each of its blocks once, so shard cannot split it"
        )

    def _receive(
        self, block: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        if self.received is None:
            return None
        received, self.received = self.received, None
        return (
            ((received, *args[1:]), kwargs) if args else ((), kwargs | {"hidden_states": received})
        )


def _empty(module: nn.Module) -> None:
    for owner in module.modules():
        for table in (owner._parameters, owner._buffers):
            table.update(dict.fromkeys(table))


def _skip(*args: object, **kwargs: object) -> Tensor:
    return torch.zeros(1)  # never used, but a model may index it as it would a block's tuple


def _hand_over(*args: object, **kwargs: object) -> Tensor:
    raise _HandOver(args[0] if args else kwargs["hidden_states"])


def _zeros(width: int, ids: Tensor) -> Tensor:
    return torch.zeros(*ids.shape, width, device=ids.device)
