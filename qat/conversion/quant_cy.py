"""Conversion functions with the signatures of the HiFloat `quant_cy` library.

Unlike `prepare`, they convert the output head too, share no scales, and give inputs the weight's
format unless `in_Q` says otherwise: pass `in_Q="none"` to quantize weights alone.
"""

import logging
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

from torch import Tensor, nn

from qat.conversion.calibration_files import check_model, check_names, read_ranking, read_ratios
from qat.conversion.modes import quantized_layers
from qat.conversion.prepare import as_patterns, check_patterns, site_matches
from qat.conversion.report import Report, report
from qat.conversion.swapping import swap
from qat.layers import LayerSpec, QConv2d, QLinear, QSLinear, SLinear
from qat.layers.base import QuantizedLayer
from qat.layers.embedding import QEmbedding
from qat.layers.experts import QExperts
from qat.layers.linear import QConv1D
from qat.layers.multihead import QMultiheadAttention
from qat.layers.window import round_before_window
from qat.qtypes import QType, fake_quantize
from qat.qtypes.table import ALIASES
from qat.structure.sites import survey
from qat.utils.files import PathLike

logger = logging.getLogger(__name__)

_LINEAR = (nn.Linear, QConv1D, QMultiheadAttention, QExperts)

T = TypeVar("T")
Ratios = Mapping[str, Any] | PathLike | None


def quant_func(
    x: Tensor, Q: QType | str, force_py: bool = False, force_fp32: bool = False
) -> Tensor:
    """Round `x` to a format, with a straight-through gradient.

    Args:
        x: A floating-point tensor.
        Q: The format. Its blocks run along the axis of `Q.dim`, by default the last.
        force_py: Use plain torch in place of the kernels. The values are the same.
        force_fp32: Changes nothing, since the arithmetic is always fp32.

    Returns:
        A tensor like `x`.
    """
    if force_py:
        return fake_quantize(x, Q, backend="reference")
    return fake_quantize(x, Q)


def quant_dequant_float(
    x: Tensor, Q: QType | str, force_py: bool = False, force_fp32: bool = False
) -> Tensor:
    """`quant_func` without a gradient.

    Args:
        x: A floating-point tensor.
        Q: The format. Its blocks run along the axis of `Q.dim`, by default the last.
        force_py: Use plain torch in place of the kernels. The values are the same.
        force_fp32: Changes nothing, since the arithmetic is always fp32.

    Returns:
        A tensor like `x`.
    """
    return quant_func(x, Q, force_py, force_fp32).detach()


def quant_slide_window(
    x: Tensor,
    Q: QType | str,
    force_py: bool = False,
    force_fp32: bool = False,
    qdim: int = -2,
    win_size: int = 128,
) -> Tensor:
    """`quant_func` for all but the last `win_size` positions along `qdim`, which stay as they are.

    Args:
        x: A floating-point tensor.
        Q: The format. Its blocks run along the axis of `Q.dim`, by default the last.
        force_py: Use plain torch in place of the kernels. The values are the same.
        force_fp32: Changes nothing, since the arithmetic is always fp32.
        qdim: The axis of the positions.
        win_size: How many positions stay in float. They reach no scale.

    Returns:
        A tensor like `x`.
    """
    return round_before_window(x, lambda old: quant_func(old, Q, force_py), qdim, win_size)


def replace_linear(
    module: nn.Module,
    w_Q: QType | str,
    in_Q: QType | str | None = None,
    quant_grad: bool | QType | str = True,
    exclude_layers: Iterable[str] = (),
) -> Report:
    """Quantize every linear layer, the head included.

    Args:
        module: The model, which is changed in place.
        w_Q: The weights' format.
        in_Q: The inputs' format. By default the weights', unless the layer was given its own.
        quant_grad: The format of the output's gradient. True takes the inputs', and False none.
        exclude_layers: Patterns of layers to leave in float.

    Returns:
        What became of each layer.

    Raises:
        ValueError: A format is unknown, a pattern matches nothing, or there is no linear layer.
    """
    excluded = _exclusions(module, exclude_layers)
    formats = dict.fromkeys(_layer_names(module, _LINEAR), w_Q)
    _convert(module, _without(formats, excluded), in_Q, quant_grad)
    return report(module, excluded)


def replace_conv2d(
    module: nn.Module,
    w_Q: QType | str,
    in_Q: QType | str | None = None,
    quant_grad: bool | QType | str = True,
) -> Report:
    """Quantize every `nn.Conv2d`.

    Args:
        module: The model, which is changed in place.
        w_Q: The weights' format.
        in_Q: The inputs' format. By default the weights', unless the layer was given its own.
        quant_grad: The format of the output's gradient. True takes the inputs', and False none.

    Returns:
        What became of each layer.

    Raises:
        ValueError: A format is unknown, or there is no convolution.
    """
    _convert(module, dict.fromkeys(_layer_names(module, (QConv2d,)), w_Q), in_Q, quant_grad)
    return report(module, {})


def replace_sparse_quant_linear(
    module: nn.Module,
    w_Q: QType | str,
    in_Q: QType | str | None = None,
    quant_grad: bool | QType | str = True,
    calibration_dict: Ratios = None,
    exclude_layers: Iterable[str] = (),
) -> Report:
    """`replace_linear`, with sparse inputs.

    Args:
        module: The model, which is changed in place.
        w_Q: The weights' format.
        in_Q: The inputs' format. By default the weights', unless the layer was given its own.
        quant_grad: The format of the output's gradient. True takes the inputs', and False none.
        calibration_dict: A ratio or a pattern for each layer's name; or the file of
            `qat calibrate sparsity`, or its loaded contents.
        exclude_layers: Patterns of layers to leave as they are.

    Returns:
        What became of each layer.

    Raises:
        ValueError: A format or a layer's name is unknown, or the file is another model's.
    """
    excluded = _exclusions(module, exclude_layers)
    ratios = _without(_ratios(module, calibration_dict), excluded)
    _convert(module, dict.fromkeys(ratios, w_Q), in_Q, quant_grad, ratios, QSLinear)
    return report(module, excluded)


def replace_sparse_linear(
    module: nn.Module, calibration_dict: Ratios = None, exclude_layers: Iterable[str] = ()
) -> Report:
    """Make every linear layer sparse, and quantize none. Layers without a ratio stay dense.

    Args:
        module: The model, which is changed in place.
        calibration_dict: A ratio or a pattern for each layer's name; or the file of
            `qat calibrate sparsity`, or its loaded contents.
        exclude_layers: Patterns of layers to leave as they are.

    Returns:
        What became of each layer.

    Raises:
        ValueError: A ratio is out of range, a name is unknown, or the file is another model's.
    """
    excluded = _exclusions(module, exclude_layers)
    ratios = _without(_ratios(module, calibration_dict), excluded)
    swap(module, {name: LayerSpec(sparsity=ratio) for name, ratio in ratios.items()}, SLinear)
    return report(module, excluded)


def replace_linear_mixfp(
    module: nn.Module,
    w_Q: QType | str,
    high_Q: QType | str,
    ratio: float = 0.0,
    quant_grad: bool | QType | str = True,
    *,
    errors: Iterable[tuple[str, float]] | Mapping[str, Any] | PathLike | None = None,
    exclude_layers: Iterable[str] = (),
) -> Report:
    """`replace_linear`, with a wider format for the most sensitive layers.

    Args:
        module: The model, which is changed in place.
        w_Q: The format of most layers' weights and inputs.
        high_Q: That of the most sensitive ones.
        ratio: Their share of the ranked layers, rounded down.
        quant_grad: The format of the output's gradient. True takes the inputs', and False none.
        errors: What `calibrate_mixfp` returns; or its file, or that file's loaded contents. By
            default `mix_fp/mixfp_err_{w_Q}.json`.
        exclude_layers: Patterns of layers to leave in float. They leave the ranking too.

    Returns:
        What became of each layer.

    Raises:
        ValueError: `ratio` is out of range, or the ranking is missing or another model's.
    """
    w_Q = QType(w_Q)
    high_Q = QType(high_Q)
    if not 0 <= ratio <= 1:
        raise ValueError(f"ratio must lie between 0 and 1, not {ratio}")
    excluded = _exclusions(module, exclude_layers)
    formats = dict.fromkeys(_layer_names(module, _LINEAR), w_Q)
    if errors is None and ratio > 0:
        errors = _default_ranking(w_Q)
    if errors is not None:
        ranking = read_ranking(errors)
        check_model(errors, module)
        check_names([name for name, _ in ranking], formats)
        ranking = [(name, error) for name, error in ranking if name not in excluded]
        narrow_count = len(ranking) - int(ratio * len(ranking))
        for name, _ in ranking[narrow_count:]:
            formats[name] = high_Q
    _convert(module, _without(formats, excluded), None, quant_grad)
    return report(module, excluded)


def assign_qparams(module: nn.Module, w_Q: QType | str, in_Q: QType | str | None = None) -> None:
    """Give new formats to every layer that is quantized already.

    Args:
        module: The model, which is changed in place.
        w_Q: The weights' format.
        in_Q: The inputs' format. By default the weights', unless the layer was given its own.

    Raises:
        ValueError: A format is unknown, or no layer is quantized.
    """
    w_Q = QType(w_Q)
    if in_Q is not None:
        in_Q = QType(in_Q)
    layers = [layer for layer in quantized_layers(module).values() if type(layer) is not SLinear]
    if not layers:
        raise ValueError("this model has no quantized layer; call replace_linear or prepare first")
    for layer in layers:
        layer.assign_qparams(w_Q)
        if in_Q is not None and not isinstance(layer, QEmbedding):
            layer.assign_input_qparams(in_Q)


def _exclusions(module: nn.Module, exclude_layers: Iterable[str]) -> dict[str, str]:
    """Return the reason for each layer that a pattern excludes. Each must match some layer."""
    patterns = as_patterns(exclude_layers)
    sites = survey(module)
    check_patterns(patterns, sites)
    excluded = {}
    for site in sites:
        for pattern in patterns:
            if site_matches(pattern, site):
                excluded[site.name] = f"excluded by {pattern!r}"
    return excluded


def _without(by_layer: Mapping[str, T], excluded: Mapping[str, str]) -> dict[str, T]:
    return {name: value for name, value in by_layer.items() if name not in excluded}


def _layer_names(module: nn.Module, kinds: tuple[type, ...]) -> list[str]:
    """Return the names of the layers that would become one of `kinds`. There must be some."""
    names = [site.name for site in survey(module) if site.becomes(*kinds)]
    if not names:
        raise ValueError(f"this model has no {kinds[0].__name__.lstrip('Q')} layer to replace")
    return names


def _convert(
    module: nn.Module,
    formats: Mapping[str, QType | str],
    in_Q: QType | str | None,
    quant_grad: bool | QType | str,
    ratios: Mapping[str, float | str] | None = None,
    linear_class: type[QLinear] | None = None,
) -> None:
    """Give each layer in `formats` that weight format, and keep what else it had been given."""
    if isinstance(quant_grad, str):
        quant_grad = QType(quant_grad)  # a wrong name must raise before any layer has changed
    converted = quantized_layers(module)
    specs = {}
    follows = {}
    for name, w_Q in formats.items():
        spec, following = _present_settings(converted.get(name))
        spec = replace(spec, weight=QType(w_Q), grad=None, dx_grad=None, dw_grad=None)
        if in_Q is not None:
            spec = replace(spec, input=QType(in_Q))
            following -= {"input"}
        if ratios is not None:
            spec = replace(spec, sparsity=ratios[name], threshold=0)
        specs[name] = spec
        follows[name] = following

    layers = swap(module, specs, linear_class)
    for name, spec in specs.items():
        layers[name].configure(spec, follows[name])
        layers[name].set_quant_grad(quant_grad)
    if quant_grad is True and all(layers[name].spec.grad is None for name in specs):
        logger.warning(
            "No gradient is quantized: quant_grad=True takes the inputs' format, which is none. "
            "Give quant_grad a format to quantize gradients, or False."
        )


def _present_settings(layer: QuantizedLayer | None) -> tuple[LayerSpec, frozenset[str]]:
    """Return a layer's spec, and the operands that are to go on following another's format.

    The inputs of a layer that is not quantized yet follow its weights.
    """
    if layer is None:
        return LayerSpec(), frozenset({"input"})
    if type(layer) is SLinear:
        return layer.spec, frozenset({"input"})
    return layer.spec, layer.follows - {"grad"}


def _ratios(module: nn.Module, calibration: Ratios) -> dict[str, float | str]:
    """Return the sparsity of every linear layer. It is 0 where the calibration gives none."""
    ratios: dict[str, float | str] = dict.fromkeys(_layer_names(module, _LINEAR), 0.0)
    if calibration is None:
        return ratios
    calibrated = read_ratios(calibration)
    check_model(calibration, module)
    check_names(calibrated, ratios)
    return ratios | calibrated


def _default_ranking(qtype: QType) -> Path:
    """Find the ranking where `quant_cy` keeps it, under any of the format's names."""
    base, colon, options = qtype.desc.partition(":")
    aliases = [alias for alias, name in ALIASES.items() if name == base]
    paths = [
        Path(f"mix_fp/mixfp_err_{name}{colon}{options}{suffix}")
        for suffix in (".json", ".pt")
        for name in (base, *aliases)
    ]
    for path in paths:
        if path.is_file():
            return path
    raise ValueError(f"{paths[0]} does not exist; run `qat calibrate mixfp`, or pass `errors`")
