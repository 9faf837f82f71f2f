"""`--effort` and `--train-tokens`: how many tokens each stage reads, and in what batches.

Calibration follows the model's widths. Training follows the device and the model's size, and the
batch, the sequence length and the held-out text follow the length of training.
"""

import math
import statistics
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

from qat.config.machine import Machine
from qat.config.settings import TrainSettings
from qat.conversion.modes import quantized_layers
from qat.layers import LayerSpec
from qat.structure.sizes import Sizes
from qat.utils.batches import longest_sequence

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CHOSEN = (
    "calibration_tokens",
    "fisher_tokens",
    "steps",
    "mix",
    "sample_tokens",
    "batch_size",
    "seq_len",
    "eval_windows",
)
"""The settings that `--effort` chooses. With `--finetune` it also chooses `qat_steps`."""

_MIX = 0.25
_LARGEST_MIX = 0.75
_MAX_TOKENS = 2**19
"""The most tokens that calibrate, and that a model samples if the device cannot hold it."""
_MOST_PASSES = 4
"""Over the user's data, in a run whose length `--effort` has chosen."""
_PARAMETERS_FOR_A_GPU = 8e9
"""With more parameters than this for each GPU, a model trains on fewer tokens."""
_USUAL_STEPS = 2048
"""A run that would take more steps than this gets larger batches."""
_FEWEST_STEPS = 64
_BUSY_GPU_TOKENS = 4096
_LARGEST_STEP_TOKENS = 2**17
_TRAINED_FOR_ONE_HELD_OUT = 64
_MOST_HELD_OUT_TOKENS = 2**18


class _Level(NamedTuple):
    """The numbers of tokens at one level of effort."""

    calibration_per_column: int
    """The columns are those of the widest matrix, whose Hessian needs the most tokens."""
    fisher_per_channel: int
    """The channels are those of the residual stream."""
    training_on_cpu: int
    """This many train where that pays most: with fewer than 4 bits, or with sparse inputs."""
    training_on_gpu: int
    training_per_weight: float
    """This limits `training_on_gpu` for a small model."""


LEVELS = {
    "fast": _Level(8, 0, training_on_cpu=2**13, training_on_gpu=2**21, training_per_weight=0.125),
    "balanced": _Level(24, 16, training_on_cpu=2**16, training_on_gpu=2**24, training_per_weight=1),
    "best": _Level(48, 32, training_on_cpu=2**18, training_on_gpu=2**27, training_per_weight=8),
}


@dataclass(frozen=True)
class Effort:
    """Chooses the budgets of a causal language model that the user has left open."""

    meta_model: "PreTrainedModel"
    """The converted model, without weights."""
    machine: Machine
    can_hold: bool
    """Whether the device has room for the whole float model."""
    data_tokens: int | None = None
    """About how many tokens `--data` holds, if that is known."""

    def choose(self, settings: TrainSettings) -> dict[str, Any]:
        """Return the values of the open settings, by name."""
        budget = _Choices(settings)
        if settings.from_scratch:  # Random weights need no calibration, and write no text.
            self._choose_training(budget, LEVELS["fast"], mixes=False)
            return budget.choices
        name = budget.choose("effort", self._level_name(settings), settings.effort == "auto")
        level = LEVELS[name]
        calibration_tokens = self._choose_calibration(budget, level)
        mixes = self._should_mix(settings)
        training_tokens = self._choose_training(budget, level, mixes)

        if mixes:
            budget.choose("mix", self._mix_for(training_tokens))
        if settings.data is None or budget.value("mix"):
            if not self.can_hold:
                training_tokens = min(training_tokens, _MAX_TOKENS)
            budget.choose("sample_tokens", max(calibration_tokens, training_tokens))
        return budget.choices

    def _level_name(self, settings: TrainSettings) -> str:
        """Return the level for `auto`. A long training deserves a good start."""
        if not self.can_hold:
            return "fast"
        if settings.train_tokens is not None:
            names = [
                name
                for name, level in LEVELS.items()
                if level.training_on_cpu <= settings.train_tokens
            ]
            return ["fast", *names][-1]
        if self.machine.has_gpu:
            return "balanced"
        return "fast"

    def _choose_calibration(self, budget: "_Choices", level: _Level) -> int:
        sizes = Sizes.of(self.meta_model)
        if level.fisher_per_channel and "initialise" in budget.settings.methods:
            budget.choose("fisher_tokens", _round_up(level.fisher_per_channel * sizes.width))
        columns = max(inputs for _, inputs in sizes.matrices)
        proposal = _round_up(min(level.calibration_per_column * columns, _MAX_TOKENS))
        return int(budget.choose("calibration_tokens", proposal))

    def _choose_training(self, budget: "_Choices", level: _Level, mixes: bool) -> int:
        """Choose the steps of `train` and their shape, and return the tokens in all of them."""
        settings = budget.settings
        steps_name = settings.training_steps_name
        follows_epochs = settings.epochs is not None and not settings.finetune
        if not settings.training_steps or follows_epochs:
            return 0
        if steps_name in settings.model_fields_set:
            return settings.training_steps * settings.batch_size * settings.seq_len
        if settings.train_tokens is None and not settings.distils:
            return 0

        tokens = settings.train_tokens or self._training_tokens(settings, level, mixes)
        if settings.distils and not settings.finetune:  # Labels are learned in the user's shape.
            self._choose_shape(budget, tokens)
        step_tokens = budget.value("batch_size") * budget.value("seq_len")
        steps = max(round(tokens / step_tokens), 1)
        return int(budget.choose(steps_name, steps) * step_tokens)

    def _training_tokens(self, settings: TrainSettings, level: _Level, mixes: bool) -> int:
        """Return the level's training tokens for this model, on this machine and this data."""
        shares = [_share_of(layer.spec) for layer in quantized_layers(self.meta_model).values()]
        on_cpu = int(level.training_on_cpu * statistics.median_high(shares or [1]))
        if not self.machine.has_gpu:
            return on_cpu

        parameters = Sizes.of(self.meta_model).inside
        affordable = min(_PARAMETERS_FOR_A_GPU * self.machine.processes / parameters, 1)
        tokens = min(level.training_on_gpu * affordable, level.training_per_weight * parameters)
        if self.data_tokens is not None:
            mix = settings.mix
            if mixes and "mix" not in settings.model_fields_set:
                mix = _LARGEST_MIX
            tokens = min(tokens, _MOST_PASSES * self.data_tokens / (1 - mix))
        return max(int(tokens), on_cpu)

    def _choose_shape(self, budget: "_Choices", tokens: int) -> None:
        """Choose larger batches, longer sequences and more held-out text for a long run."""
        step_tokens = tokens // _USUAL_STEPS
        if self.machine.has_gpu:
            busy = _BUSY_GPU_TOKENS * self.machine.replicas
            step_tokens = max(step_tokens, min(busy, tokens // _FEWEST_STEPS))
        step_tokens = min(step_tokens, _LARGEST_STEP_TOKENS)

        length = min(_length_for(step_tokens), longest_sequence(self.meta_model))
        if length > budget.value("seq_len"):
            budget.choose("seq_len", length)
        length = budget.value("seq_len")

        replicas = self.machine.replicas
        rows = step_tokens // length // replicas * replicas
        if rows > budget.value("batch_size"):
            budget.choose("batch_size", rows)

        held_out_rows = min(tokens // _TRAINED_FOR_ONE_HELD_OUT, _MOST_HELD_OUT_TOKENS) // length
        if held_out_rows > budget.value("eval_windows"):
            budget.choose("eval_windows", held_out_rows)

    def _should_mix(self, settings: TrainSettings) -> bool:
        """Return whether to add text that the model samples itself to the user's data."""
        if not settings.distils or not settings.data or settings.retain:
            return False
        # Sampling uploads a model that is not held whole for every token, and remote code for
        # generation seldom works with today's transformers.
        return self.can_hold and not settings.trust_remote_code and self.meta_model.can_generate()

    def _mix_for(self, training_tokens: int) -> float:
        """Return the share of the model's own text, which grows where the data would run out."""
        if self.data_tokens is None or not training_tokens:
            return _MIX
        lacking = 1 - _MOST_PASSES * self.data_tokens / training_tokens
        return min(max(round(lacking, 2), _MIX), _LARGEST_MIX)


class _Choices:
    """The user's settings, with the values that have been chosen for those left open."""

    def __init__(self, settings: TrainSettings) -> None:
        self.settings = settings
        self.choices: dict[str, Any] = {}

    def choose(self, name: str, proposal: object, is_open: bool = False) -> Any:
        """Take the proposal unless the user gave that setting, and return the value that holds."""
        if is_open or name not in self.settings.model_fields_set:
            self.choices[name] = proposal
        return self.value(name)

    def value(self, name: str) -> Any:
        return self.choices.get(name, getattr(self.settings, name))


def _length_for(step_tokens: int) -> int:
    """Return a sequence length that leaves a step of so many tokens several rows."""
    if step_tokens >= 2**15:
        return 2048
    if step_tokens >= 2**12:
        return 1024
    return 0


def _share_of(spec: LayerSpec) -> float:
    """Return the share of a CPU's training tokens that a layer in this format is worth."""
    if spec.sparsity or spec.threshold or (spec.weight and spec.weight.bits < 4):
        return 1
    if spec.input:  # Rounded inputs are new noise at every token, little of which is learned away.
        return 0.5
    return 0.25


def _round_up(tokens: int) -> int:
    return math.ceil(tokens / 1024) * 1024
