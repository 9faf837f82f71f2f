"""Stage 3: train each block to give the float block's outputs."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from qat.conversion.modes import evaluating, quantizers, set_fastforward
from qat.methods.adapters import add_adapters, learning_rates, merge_adapters
from qat.sequential.inputs import Stream, on_device
from qat.structure.stacks import stack_of
from qat.utils.batches import Batch
from qat.utils.progress import progress

_TOKENS_IN_A_STEP = 512


def reconstruct(
    model: nn.Module,
    batches: Iterable[Batch],
    teacher: nn.Module,
    *,
    steps: int = 32,
    trainable: str = "all",
    device: torch.device | str | None = None,
) -> None:
    """Give each block `steps` of Adam towards the outputs of the same block in `teacher`.

    Only one block has gradients and optimizer state at a time; with `device`, only that block is
    there. An eighth of the text is held out, and a block that gets worse on it is put back.
    """
    if steps < 1:
        raise ValueError(f"steps must be at least 1, not {steps}")
    batches, originals = list(batches), stack_of(teacher)
    if len(originals) != len(stack_of(model)):
        raise ValueError("the teacher must be the float original of this model")
    with evaluating(model), evaluating(teacher):
        stream = Stream(model, batches, _TOKENS_IN_A_STEP)
        rounded, exact = stream.inputs, Stream(teacher, batches, _TOKENS_IN_A_STEP).inputs
        for index, block in enumerate(progress(stream.blocks, "Reconstructing")):
            with on_device(originals[index], device):
                exact = stream.advance(originals[index], index, exact)
            with on_device(block, device):
                if quantizers(block):
                    _fit(stream, index, rounded, exact, steps, trainable)
                rounded = stream.advance(block, index, rounded)
            set_fastforward(block)  # drops its cached weights


def _fit(
    stream: Stream,
    index: int,
    inputs: list[Tensor],
    targets: list[Tensor],
    steps: int,
    trainable: str,
) -> None:
    block = stream.blocks[index]
    held_out = range(max(len(inputs) // 8, 1))
    training = range(len(held_out), len(inputs)) or held_out

    def error(batch: int) -> Tensor:
        # Relative to each token's size: a few tokens are a thousand times larger than the rest.
        output = stream.run(block, index, batch, inputs[batch]).float()
        target = targets[batch].to(output.device).float()
        return (
            (output - target).square().sum(-1) / target.square().sum(-1).clamp(min=1e-12)
        ).mean()

    @torch.no_grad()
    def held_out_error() -> float:
        return sum(float(error(batch)) for batch in held_out)

    before, state = held_out_error(), copy.deepcopy(block.state_dict())
    add_adapters(block, trainable)
    try:
        rates = learning_rates(block).items()
        if groups := [{"params": [block.get_parameter(n)], "lr": rate} for n, rate in rates]:
            optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-15, fused=True)
            schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 - step / steps)
            for step in range(steps):
                with torch.enable_grad():
                    error(training[step % len(training)]).backward()
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                torch.clear_autocast_cache()  # it would serve the weights from before the step
    finally:
        merge_adapters(block)
    if not held_out_error() < before:
        block.load_state_dict(state)
