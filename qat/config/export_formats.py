"""The formats of a run that names its exports and no format, and what formats cost in bits."""

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from torch import nn

from qat.config.settings import FormatSettings, TrainSettings
from qat.config.source import SourceModel
from qat.conversion.mixes import MIXES, mix_name, row_lengths
from qat.conversion.modes import quantized_layers, sharing_copy
from qat.conversion.plan import mix_of
from qat.conversion.prepare import prepare
from qat.exporters import exporting, gpt_oss
from qat.exporters.problems import Problem, refusal
from qat.layers import LayerSpec
from qat.qtypes import QType

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_SHARED_FORMATS = ("int4g32", "q4_0", "nvfp4", "mxfp4", "int8", "q8_0")
"""Formats that more than one runtime holds: those of 4 bits before those of 8, the best first."""


def formats_for_exports(settings: TrainSettings, source: SourceModel) -> dict[str, Any]:
    """Return the format settings that suit the run's runtimes, unless the user has named a format.

    Raises:
        ValueError: There are several runtimes, and no format that all of them hold.
    """
    runtimes = settings.runtimes
    if not runtimes or settings.names_formats:
        return {}
    model = source.pretrained.meta_model()
    if runtimes == ["gguf"] and _takes_mixes(model) and not settings.changed("kv", "kv_window"):
        return {"plan": _best_mix(model)}

    choices: dict[str, Any] = {}
    exclude = settings.exclude or _exclusions(model, runtimes)
    if exclude != settings.exclude:
        choices["exclude"] = exclude
    if len(runtimes) == 1:
        choices["weights"] = exporting.exporter_for(runtimes[0]).default_weights(model)
    else:
        choices["weights"] = shared_format(model, runtimes, exclude)
    return choices


def shared_format(model: nn.Module, targets: Sequence[str], exclude: Sequence[str]) -> str:
    """Return the best weight format that every target holds for a float model, which stays as is.

    Raises:
        ValueError: There is none. The message says which target refuses which format.
    """
    refusals: dict[str, dict[str, list[Problem]]] = {}
    for descriptor in _SHARED_FORMATS:
        trial = sharing_copy(model)
        prepare(trial, LayerSpec(descriptor), exclude=exclude)
        exporting.adapt_to_all(trial, targets, share_scales=True)
        problems = {
            target: exporting.exporter_for(target).problems_of_layers(trial) for target in targets
        }
        refusals[descriptor] = {target: each for target, each in problems.items() if each}
        if not refusals[descriptor]:
            return descriptor

    def refused_layers(descriptor: str) -> int:
        return sum(len(each.layers) for by in refusals[descriptor].values() for each in by)

    closest = min(refusals, key=refused_layers)
    reasons = [refusal(target, problems) for target, problems in refusals[closest].items()]
    by_format = [f"{name} by {' and '.join(by)}" for name, by in refusals.items()]
    raise ValueError(
        f"no format suits {' and '.join(targets)} at once, so make a run for each. These are "
        f"refused: {'; '.join(by_format)}. The closest is {closest}, where {'. '.join(reasons)}"
    )


def log_bits(settings: FormatSettings, model: nn.Module) -> None:
    """Say what the quantized weights take, and warn if a mix's formats did not fit the widths."""
    weights = {
        (getattr(layer, name), layer.spec.weight)
        for layer in quantized_layers(model).values()
        for name in layer.weight_names()
        if layer.spec.weight is not None
    }
    if not weights:
        return
    nbytes = sum(exporting.packed_bytes(weight, qtype) for weight, qtype in weights)
    bits = 8 * nbytes / sum(weight.numel() for weight, _ in weights)
    logger.info("The quantized weights take %.2f bits each, scales included.", bits)

    mix = mix_name(settings.plan) or mix_of(settings.weights)
    if mix is None:
        return
    usual = QType(MIXES[mix].usual)
    block = usual.format.block[1]
    widths = {width for layer in quantized_layers(model).values() for width in row_lengths(layer)}
    odd_widths = sorted(width for width in widths if width % block)
    if odd_widths:
        logger.warning(
            "%s comes to %.1f bits on this model. Its usual format has %.1f, but needs widths that "
            "%d divides, and so layers that are %s wide get larger formats. --plan iq4_nl gives "
            "such layers 4.5 bits.",
            *(mix, bits, usual.bits, block, " or ".join(map(str, odd_widths))),
        )


def _takes_mixes(model: "PreTrainedModel") -> bool:
    return hasattr(model, "generate") and not model.config.is_encoder_decoder


def _best_mix(model: nn.Module) -> str:
    """Return one of llama.cpp's mixes. Unlike a format, it takes the embedding and the head."""
    if gpt_oss.is_family(model):  # Its experts were trained in MXFP4.
        return "mxfp4_moe"
    descriptor = exporting.exporter_for("gguf").default_weights(model)
    return mix_name(descriptor) or descriptor


def _exclusions(model: nn.Module, targets: Sequence[str]) -> list[str]:
    exporters = map(exporting.exporter_for, targets)
    return sorted({pattern for each in exporters for pattern in each.default_exclusions(model)})
