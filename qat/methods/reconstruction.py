"""The `reconstruct` stage, which trains each block to give the float block's outputs."""

import copy
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from qat.conversion.modes import quantizers
from qat.methods.adapters import add_adapters, merge_adapters
from qat.methods.equalisation import EQUALISED
from qat.methods.rates import learning_rates
from qat.pipeline.block_step import BlockStep
from qat.pipeline.blockwise import BlockwiseStage, StageOptions
from qat.structure.sizes import Cost, Sizes
from qat.utils.batches import Batch


class Reconstruction(BlockwiseStage):
    """Block-wise reconstruction, as in BRECQ and EfficientQAT's first phase."""

    name = "reconstruct"
    needs_teacher = True
    leaves_codes = True
    batch_tokens = 512

    def check(self, model: nn.Module) -> None:
        if self.options.reconstruct_steps < 1:
            raise ValueError(f"steps must be at least 1, not {self.options.reconstruct_steps}")
        if any(EQUALISED in quantizer.history for quantizer in quantizers(model)):
            raise ValueError(
                "this model's run has rescaled the channels between its blocks, so the teacher's "
                "are no target for them; add reconstruct to that run's --stages"
            )

    def apply(self, step: BlockStep) -> None:
        block = step.block
        if not quantizers(block):
            return
        batches = range(len(step.quantized_inputs))
        held_out = range(max(len(batches) // 8, 1))
        training = batches[len(held_out) :]
        if not training:
            training = held_out

        error_before = _total_error(step, held_out)
        state_before = copy.deepcopy(block.state_dict())
        add_adapters(block, self.options.trainable)
        try:
            self._train(step, training)
        finally:
            merge_adapters(block)
        if not _total_error(step, held_out) < error_before:  # A NaN is no gain either.
            block.load_state_dict(state_before)

    def cost(self, sizes: Sizes, tokens: int) -> Cost:
        # One copy of the block is there to be put back. The others are gradients and moments.
        copies = 2
        if self.options.trainable == "all":
            copies = 4
        activation_bytes = 16 * sizes.features * self.batch_tokens
        memory = 4 * copies * sizes.block + 16 * sizes.matrix + activation_bytes
        trained_tokens = self.options.reconstruct_steps * self.batch_tokens
        return Cost(memory, sizes.block * (4 * tokens + 6 * trained_tokens))

    def _train(self, step: BlockStep, batches: range) -> None:
        """Run Adam on the batches with these indices, at rates that fall linearly to zero."""
        steps = self.options.reconstruct_steps
        rates = {
            step.block.get_parameter(name): rate
            for name, rate in learning_rates(step.block).items()
        }
        if not rates:
            return
        groups = [{"params": [parameter], "lr": rate} for parameter, rate in rates.items()]
        optimizer = torch.optim.Adam(groups, betas=(0.9, 0.95), eps=1e-15, fused=True)
        schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 - done / steps)
        for done in range(steps):
            with torch.enable_grad():
                _error(step, batches[done % len(batches)]).backward()
            for parameter in rates:
                if parameter.grad is not None:
                    step.sum(parameter.grad)
            optimizer.step()
            schedule.step()
            optimizer.zero_grad()
            torch.clear_autocast_cache()  # It would serve the weights from before the step.


def reconstruct(
    model: nn.Module,
    batches: Iterable[Batch],
    teacher: nn.Module,
    *,
    steps: int = 32,
    trainable: str = "all",
    device: torch.device | str | None = None,
) -> None:
    """Train one block at a time towards the outputs of the same block in the float model.

    Only that block has gradients and optimizer state. An eighth of the text is held out, and a
    block that gets worse on it is put back.

    Args:
        model: A prepared model. It is changed in place.
        batches: Calibration text, as `input_ids` tensors or dicts of model inputs.
        teacher: The float original of `model`.
        steps: Steps of Adam for each block.
        trainable: "all", "scales" or "lora", as in `add_adapters`.
        device: Where to move the block at work. By default it stays where it is.

    Raises:
        ValueError: The model has adapters, or is not the teacher's.
    """
    options = StageOptions(reconstruct_steps=steps, trainable=trainable, teacher=teacher)
    Reconstruction(options).run_in_place(model, batches, device)


def _total_error(step: BlockStep, batches: range) -> float:
    """Return the sum of `_error` over the batches with these indices, in all processes."""
    errors = torch.stack([_error(step, batch) for batch in batches])
    return float(step.sum(errors.sum()))


def _error(step: BlockStep, batch: int) -> Tensor:
    """Return the block's loss on one batch: the mean of log(1 + each token's relative error).

    The error is relative because a few tokens are a thousand times larger than the rest. The
    logarithm leaves small errors as they are, and keeps a massive one from deciding the fit.
    """
    output = step.run(step.quantized_inputs[batch]).float()
    target = step.float_outputs[batch].to(output.device).float()
    errors = (output - target).square().sum(-1) / target.square().sum(-1).clamp(min=1e-12)
    return errors.log1p().mean()
