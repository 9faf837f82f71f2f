"""Pipeline parallelism (`--parallel shard`), driven by `torch.distributed.pipelining`.

Each process is one stage, and holds a run of whole blocks. Torch's tracer would drop our custom
backward passes, so no model is cut up. Every stage runs the model's own forward pass, in which:

- the embedding and the blocks of earlier stages do nothing;
- the stage's first block gets the hidden states that the previous stage has sent;
- the first block of the next stage raises `_HandOver`, which carries the hidden states out.
"""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B, ScheduleGPipe

from qat.structure.stacks import stack_of
from qat.training.engines import Engine, MicroBatch, materialise
from qat.training.objective import Objective
from qat.training.randomness import seed_generators
from qat.training.teacher import CACHED
from qat.training.world import World
from qat.utils.batches import as_dict, call
from qat.utils.devices import autocast

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def check_pipeline(model: nn.Module, size: int) -> None:
    """Refuse a pipeline with more stages than the model has blocks."""
    count = len(stack_of(model))
    if count < size:
        raise ValueError(f"shard gives whole blocks to processes; sizes that work: 2 to {count}")


class Pipeline(Engine):
    """The engine of one stage. Only the last stage computes the loss."""

    def __init__(self, objective: Objective, world: World) -> None:
        super().__init__(objective, world)
        self.stage = _Stage(objective, world)
        if self.stage.is_last:  # It needs the objective's own buffers: a cached teacher's head.
            descendants = [module for module in objective.modules() if module is not objective]
            materialise(objective, world.device, skip=descendants)
        self._schedule: Schedule1F1B | ScheduleGPipe | None = None
        self._first_and_last = dist.new_group([0, world.size - 1])
        self._shared = [p for p in self.stage.student.shared_parameters if p.requires_grad]

    def backward(self, batches: Sequence[MicroBatch], scale: Tensor | float) -> Tensor:
        device = self.world.device
        if self._schedule is None:
            self._schedule = self._build_schedule(len(batches))
        # Every stage has all the micro-batches, so the schedule deals out only their indices.
        self.stage.batches = batches
        indices = torch.arange(len(batches))
        losses: list[Tensor] = []
        if self.stage.is_first:
            self._schedule.step(indices.to(device), index=indices)
        elif self.stage.is_last:
            scales = torch.ones(len(batches), device=device) * scale
            self._schedule.step(index=indices, target=scales, losses=losses)
        else:
            self._schedule.step(index=indices)
        self._sum_shared_gradients()
        return sum(losses, torch.zeros((), device=device)).detach() / scale

    def gradient_norm(self, parameters: Sequence[nn.Parameter]) -> Tensor:
        if not self.stage.is_first:  # A shared parameter counts once, on the first stage.
            shared = set(self._shared)
            parameters = [parameter for parameter in parameters if parameter not in shared]
        stage_norm = super().gradient_norm(parameters)
        return self.world.sum(stage_norm.square()).sqrt()

    def _build_schedule(self, micro_batches: int) -> Schedule1F1B | ScheduleGPipe:
        world = self.world
        stage = PipelineStage(self.stage, world.rank, world.size, world.device)
        if micro_batches < world.size:  # 1F1B needs a micro-batch for each stage.
            return ScheduleGPipe(stage, micro_batches, _scaled_loss, scale_grads=False)
        return Schedule1F1B(stage, micro_batches, _scaled_loss, scale_grads=False)

    def _sum_shared_gradients(self) -> None:
        """Make the first and last stages update their copies of a tied weight alike."""
        for parameter in self._shared:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad, group=self._first_and_last)


def _scaled_loss(loss: Tensor, scale: Tensor) -> Tensor:
    """The schedule's loss function. The last stage's output is the loss already."""
    return (loss * scale).sum()


class _Stage(nn.Module):
    """This process's part of the student and of a live teacher.

    The hidden states of both travel in one tensor, of shape [rows, models, positions, width].
    """

    def __init__(self, objective: Objective, world: World) -> None:
        super().__init__()
        self.objective = objective
        self.device = world.device
        self.is_first = world.rank == 0
        self.is_last = world.rank == world.size - 1
        self.parts = [_ModelPart(model, world) for model in objective.models]
        self.student = self.parts[0]
        self.batches: Sequence[MicroBatch] = ()

    def forward(self, received: Tensor, index: Tensor) -> Tensor:
        """Return the hidden states for the next stage, or on the last stage the loss."""
        micro_batch = self.batches[int(index)]
        inputs = as_dict(micro_batch.inputs, self.device)
        seed_generators(micro_batch.seed, self.device)
        if not self.is_first:
            for position, part in enumerate(self.parts):
                part.received = received[:, position]
        if self.is_last:
            loss: Tensor = self.objective(inputs, micro_batch.distils) * micro_batch.weight
            return loss[None]
        inputs.pop(CACHED, None)
        with autocast(self.device, self.objective.precision):
            hidden = [self.student.run(inputs)]
            with torch.no_grad():
                for teacher in self.parts[1:]:
                    hidden.append(teacher.run(inputs))
        return torch.stack(hidden, 1)


class _HandOver(Exception):
    """Carries the hidden states out of a model's forward pass."""


class _ModelPart:
    """Strips a model, in place, of all that other stages hold, and moves the rest to the device.

    Attributes:
        received: The hidden states that the stage's first block will take as its next input.
        shared_parameters: Those that the first and last stages both hold. Other stages have none.
    """

    def __init__(self, model: "PreTrainedModel", world: World) -> None:
        self.model = model
        self.received: Tensor | None = None
        is_first = world.rank == 0
        is_last = world.rank == world.size - 1
        shared = _shared_by_first_and_last(model)
        self._drop_other_blocks(world)
        if not is_first:
            embedding = model.get_input_embeddings()
            vars(embedding)["forward"] = partial(_zero_embeddings, embedding.weight.shape[1])
            _drop_tensors(embedding)
        if not is_last:
            _drop_tensors(model.get_output_embeddings())
        materialise(model, world.device)

        self.shared_parameters: list[nn.Parameter] = []
        if is_first or is_last:
            self.shared_parameters = shared
        else:
            for parameter in shared:
                parameter.requires_grad_(False)

    def run(self, inputs: dict[str, Tensor]) -> Tensor:
        """Return the hidden states that leave this stage's last block."""
        try:
            call(self.model, inputs)
        except _HandOver as hand_over:
            hidden: Tensor = hand_over.args[0]
            return hidden
        raise ValueError(
            "this model does not run each of its blocks once, so shard cannot split it"
        )

    def _drop_other_blocks(self, world: World) -> None:
        blocks = stack_of(self.model)
        begin = len(blocks) * world.rank // world.size
        end = len(blocks) * (world.rank + 1) // world.size
        for index, block in enumerate(blocks):
            if index < begin:
                _drop_tensors(block)
                vars(block)["forward"] = _skip_block
            elif index >= end:
                _drop_tensors(block)
                vars(block)["forward"] = _hand_over
        blocks[begin].register_forward_pre_hook(self._insert_received, with_kwargs=True)

    def _insert_received(
        self, block: nn.Module, args: tuple[object, ...], kwargs: dict[str, object]
    ) -> tuple[tuple[object, ...], dict[str, object]] | None:
        """A pre-hook that replaces the block's hidden states by those of the previous stage."""
        received = self.received
        if received is None:
            return None
        self.received = None
        if args:
            return (received, *args[1:]), kwargs
        return (), kwargs | {"hidden_states": received}


def _shared_by_first_and_last(model: "PreTrainedModel") -> list[nn.Parameter]:
    """Return the parameters outside the blocks, but for an untied embedding and head.

    Position embeddings and the final norm are small, so both stages simply hold them too.
    """
    in_blocks = set(stack_of(model).parameters())
    in_embedding = set(model.get_input_embeddings().parameters())
    in_head = set(model.get_output_embeddings().parameters())
    on_one_stage = in_blocks | (in_embedding ^ in_head)
    return [parameter for parameter in model.parameters() if parameter not in on_one_stage]


def _drop_tensors(module: nn.Module) -> None:
    """Set all parameters and buffers within `module` to None."""
    for owner in module.modules():
        for name in owner._parameters:
            owner._parameters[name] = None
        for name in owner._buffers:
            owner._buffers[name] = None


def _skip_block(*args: object, **kwargs: object) -> Tensor:
    return torch.zeros(1)  # It is never used, but a model may index it as it would a block's tuple.


def _hand_over(*args: object, **kwargs: object) -> Tensor:
    if args:
        raise _HandOver(args[0])
    raise _HandOver(kwargs["hidden_states"])


def _zero_embeddings(width: int, ids: Tensor) -> Tensor:
    """Stand in for the embedding, whose shape the model needs for its masks and positions."""
    return torch.zeros(*ids.shape, width, device=ids.device)
