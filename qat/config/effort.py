"""What `--effort` chooses for a model and its formats."""

import statistics
from typing import TYPE_CHECKING, Any, NamedTuple

from qat.config.settings import TrainSettings
from qat.conversion.modes import quantized_layers
from qat.layers import LayerSpec
from qat.structure.sizes import Sizes

if TYPE_CHECKING:
    from transformers import PreTrainedModel

CHOSEN = ("calibration_tokens", "fisher_tokens", "steps", "mix", "sample_tokens")
_MIX = 0.25
_MOST_TOKENS = 2**19


class _Tokens(NamedTuple):
    calibration: int
    """For each column of the widest matrix, which is what its statistics must tell apart."""
    fisher: int
    """For each channel of the residual stream."""
    training: int
    """Where training pays most: with fewer than 4 bits, or inputs that are dropped."""


_LEVELS = {
    "fast": _Tokens(8, 0, 2**13),
    "balanced": _Tokens(24, 16, 2**16),
    "best": _Tokens(48, 32, 2**18),
}


def choose_effort(
    settings: TrainSettings, task: str, outline: "PreTrainedModel", can_hold: bool
) -> dict[str, Any]:
    """Values for the settings that the user left out. `outline` is the converted model.

    `can_hold` says whether the device has room for the whole float model.
    """
    given, chosen = settings.model_fields_set, dict[str, Any]()
    if task != "causal-lm" or settings.from_scratch:
        if settings.effort != "fast":
            raise ValueError("--effort is for a trained causal language model; give --steps")
        return chosen

    def choose(name: str, value: float) -> Any:
        return getattr(settings, name) if name in given else chosen.setdefault(name, value)

    sizes, tokens, training = Sizes.of(outline), _LEVELS[settings.effort], 0
    widest = max(inputs for _, inputs in sizes.matrices)
    usual = _rounded_up(min(tokens.calibration * widest, _MOST_TOKENS))
    calibration = choose("calibration_tokens", usual)
    if tokens.fisher and "initialise" in settings.methods:
        choose("fisher_tokens", _rounded_up(tokens.fisher * sizes.width))
    if settings.distils:
        if settings.training_steps and (settings.finetune or settings.epochs is None):
            step = settings.batch_size * settings.seq_len
            shares = [_training_share(layer.spec) for layer in quantized_layers(outline).values()]
            usual = int(tokens.training * statistics.median_high(shares or [1]))
            name = "qat_steps" if settings.finetune else "steps"
            training = step * choose(name, max(usual // step, 1))
        # Sampling loads a model that is not held whole for every token, and remote code for
        # generation seldom works with today's transformers.
        samples = can_hold and outline.can_generate()
        if settings.data and samples and not (settings.trust_remote_code or settings.retain):
            choose("mix", _MIX)
    if settings.data is None or chosen.get("mix", settings.mix):
        choose("sample_tokens", max(calibration, min(training // 2, _MOST_TOKENS)))
    return chosen


def _training_share(spec: LayerSpec) -> float:
    """Rounded inputs are new noise at every token, little of which a model can learn away."""
    if spec.sparsity or spec.threshold or (spec.weight and spec.weight.bits < 4):
        return 1
    return 0.5 if spec.input else 0.25


def _rounded_up(tokens: int) -> int:
    return -(-tokens // 1024) * 1024
