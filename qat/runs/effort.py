"""What `--effort` chooses for a model and its formats."""

from typing import TYPE_CHECKING, Any, NamedTuple

from qat.conversion.modes import quantized_layers
from qat.runs.settings import TrainSettings
from qat.storage.stores import FileStore
from qat.structure.sizes import Sizes

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_MIX = 0.25
_MOST_TOKENS = 2**19


class _Tokens(NamedTuple):
    calibration: int
    """For each column of the widest matrix, which is what its statistics must tell apart."""
    fisher: int
    """For each channel of the residual stream."""
    training: int
    """Where training pays: with fewer than 4 bits, or inputs that are rounded or dropped."""


_LEVELS = {
    "fast": _Tokens(10, 8, 2**13),
    "balanced": _Tokens(24, 16, 2**16),
    "best": _Tokens(48, 32, 2**18),
}


def choose_effort(
    settings: TrainSettings, task: str, outline: "PreTrainedModel", store: FileStore
) -> dict[str, Any]:
    """Values for the settings that the user left out. `outline` is the converted model."""
    chosen: dict[str, Any] = {}
    if task == "causal-lm" and not settings.from_scratch:
        sizes, tokens = Sizes.of(outline), _LEVELS[settings.effort]
        widest = max(inputs for _, inputs in sizes.matrices)
        calibration = _rounded_up(min(tokens.calibration * widest, _MOST_TOKENS))
        chosen["calibration_tokens"] = chosen["sample_tokens"] = calibration
        chosen["fisher_tokens"] = _rounded_up(tokens.fisher * sizes.width)
        if settings.distils and not settings.finetune:
            training = tokens.training if _training_pays(outline) else tokens.training // 4
            chosen["steps"] = max(training // (settings.batch_size * settings.seq_len), 1)
            # Sampling loads a model that is not held whole for every token, and remote code for
            # generation seldom works with today's transformers.
            samples = store.holds(2 * (sizes.inside + sizes.outside)) and outline.can_generate()
            if settings.data is not None and samples and not settings.trust_remote_code:
                chosen["mix"] = _MIX
    return {k: v for k, v in chosen.items() if k not in settings.model_fields_set}


def _training_pays(model: "PreTrainedModel") -> bool:
    specs = [layer.spec for layer in quantized_layers(model).values()]
    coarse = [
        bool(
            spec.input or spec.sparsity or spec.threshold or (spec.weight and spec.weight.bits < 4)
        )
        for spec in specs
    ]
    return 2 * sum(coarse) >= len(coarse)


def _rounded_up(tokens: int) -> int:
    return -(-tokens // 1024) * 1024
