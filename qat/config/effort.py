"""`--effort`: how many tokens calibrate and train a model of these widths and formats."""

import math
import statistics
from typing import TYPE_CHECKING, NamedTuple

from qat.config.settings import TrainSettings
from qat.conversion.modes import quantized_layers
from qat.layers import LayerSpec
from qat.structure.sizes import Sizes

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CHOSEN = ("calibration_tokens", "fisher_tokens", "steps", "mix", "sample_tokens")
"""The settings that `--effort` chooses. With `--finetune` it also chooses `qat_steps`."""

_MIX = 0.25
_MAX_TOKENS = 2**19


class _Level(NamedTuple):
    """The numbers of tokens at one level of effort."""

    calibration_per_column: int
    """The columns are those of the widest matrix, whose Hessian needs the most tokens."""
    fisher_per_channel: int
    """The channels are those of the residual stream."""
    training: int
    """This many train where that pays most: with fewer than 4 bits, or with sparse inputs."""


_LEVELS = {
    "fast": _Level(calibration_per_column=8, fisher_per_channel=0, training=2**13),
    "balanced": _Level(calibration_per_column=24, fisher_per_channel=16, training=2**16),
    "best": _Level(calibration_per_column=48, fisher_per_channel=32, training=2**18),
}


def choose_effort(
    settings: TrainSettings, task: str, meta_model: "PreTrainedModel", can_hold: bool
) -> dict[str, float]:
    """Return values for those settings of `--effort` that the user left out.

    Args:
        settings: What the user gave.
        task: The name of the model's task.
        meta_model: The converted model, without weights.
        can_hold: Whether the device has room for the whole float model.
    """
    if task != "causal-lm" or settings.from_scratch:
        if settings.effort != "fast":
            raise ValueError("--effort is for a trained causal language model; give --steps")
        return {}
    level = _LEVELS[settings.effort]
    sizes = Sizes.of(meta_model)
    choices: dict[str, float] = {}

    def choose(name: str, proposal: float) -> float:
        """Take the proposal unless the user gave that setting, and return the value that holds."""
        if name in settings.model_fields_set:
            return getattr(settings, name)
        choices[name] = proposal
        return proposal

    columns = max(inputs for _, inputs in sizes.matrices)
    proposal = _round_up(min(level.calibration_per_column * columns, _MAX_TOKENS))
    calibration_tokens = choose("calibration_tokens", proposal)
    if level.fisher_per_channel and "initialise" in settings.methods:
        choose("fisher_tokens", _round_up(level.fisher_per_channel * sizes.width))

    training_tokens: float = 0
    follows_epochs = settings.epochs is not None and not settings.finetune
    if settings.distils and settings.training_steps and not follows_epochs:
        step_tokens = settings.batch_size * settings.seq_len
        proposal = max(_useful_training_tokens(level, meta_model) // step_tokens, 1)
        steps_setting = "qat_steps" if settings.finetune else "steps"
        training_tokens = step_tokens * choose(steps_setting, proposal)

    if _should_mix(settings, meta_model, can_hold):
        choose("mix", _MIX)
    if settings.data is None or choices.get("mix", settings.mix):
        choose("sample_tokens", max(calibration_tokens, min(training_tokens // 2, _MAX_TOKENS)))
    return choices


def _should_mix(settings: TrainSettings, meta_model: "PreTrainedModel", can_hold: bool) -> bool:
    """Return whether to add text that the model samples itself to the user's data."""
    if not settings.distils or not settings.data or settings.retain:
        return False
    # Sampling uploads a model that is not held whole for every token, and remote code for
    # generation seldom works with today's transformers.
    return can_hold and not settings.trust_remote_code and meta_model.can_generate()


def _useful_training_tokens(level: _Level, meta_model: "PreTrainedModel") -> int:
    """Return the level's training tokens, scaled by what training gains in the median layer."""
    shares = [_training_share(layer.spec) for layer in quantized_layers(meta_model).values()]
    return int(level.training * statistics.median_high(shares or [1]))


def _training_share(spec: LayerSpec) -> float:
    """Return the share of a level's training tokens that a layer in this format is worth."""
    if spec.sparsity or spec.threshold or (spec.weight and spec.weight.bits < 4):
        return 1
    if spec.input:  # Rounded inputs are new noise at every token, little of which is learned away.
        return 0.5
    return 0.25


def _round_up(tokens: int) -> int:
    return math.ceil(tokens / 1024) * 1024
