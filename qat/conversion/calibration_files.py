"""Reads and writes the results of `qat calibrate`: sparsity ratios, and rankings of layers.

We write versioned JSON. The plain mappings that `quant_cy` writes, as JSON or `.pt`, open too.
"""

import math
import os
import pickle
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from qat.layers import LayerSpec
from qat.utils.files import PathLike, check_version, read_settings, write_json

SPARSITY = "qat-sparsity"
RANKING = "qat-ranking"
VERSION = 1


def write_sparsity(
    path: PathLike,
    ratios: Mapping[str, float],
    thresholds: Mapping[str, float] | None,
    **about: object,
) -> None:
    """Write each layer's sparsity ratio, and its threshold if given. `about` names the model."""
    contents = {"format": SPARSITY, "version": VERSION, **about, "ratios": ratios}
    if thresholds is not None:
        contents["thresholds"] = thresholds
    write_json(path, contents)


def write_ranking(path: PathLike, ranking: Iterable[tuple[str, float]], **about: object) -> None:
    """Write (layer, error) pairs. `about` names the model."""
    write_json(path, {"format": RANKING, "version": VERSION, **about, "errors": dict(ranking)})


def read_ratios(source: Mapping[str, Any] | PathLike) -> dict[str, float | str]:
    """Return each layer's checked sparsity ratio or pattern, from a mapping or a file."""
    ratios = {}
    for name, ratio in _values_by_layer(source, SPARSITY, "ratios").items():
        if isinstance(ratio, Tensor):
            ratio = float(ratio)
        ratios[name] = _checked_spec(source, name, sparsity=ratio).sparsity
    return ratios


def read_sparsity(path: PathLike) -> dict[str, LayerSpec]:
    """Return a spec for each layer in a file: with its threshold if it has one, else its ratio."""
    specs = {name: LayerSpec(sparsity=ratio) for name, ratio in read_ratios(path).items()}
    thresholds = dict(_versioned_contents(path).get("thresholds") or {})
    for name, threshold in thresholds.items():
        specs[name] = _checked_spec(path, name, threshold=threshold)
    return specs


def read_ranking(
    source: Iterable[tuple[str, float]] | Mapping[str, Any] | PathLike,
) -> list[tuple[str, float]]:
    """Return checked (layer, error) pairs with the smallest error first, from pairs or a file."""
    ranking = []
    for name, error in _values_by_layer(source, RANKING, "errors").items():
        if not isinstance(error, int | float | Tensor) or math.isnan(error):
            raise ValueError(f"{_label(source)}: the error of {name} is {error!r}, not a number")
        ranking.append((name, float(error)))
    return sorted(ranking, key=lambda pair: pair[1])


def shapes_of(model: nn.Module) -> str:
    """Return a hash of the matrices' shapes, which tells apart models with the same layer names."""
    shapes = [tuple(parameter.shape) for parameter in model.parameters() if parameter.ndim > 1]
    return f"{zlib.crc32(repr(sorted(shapes)).encode()):08x}"


def check_model(source: object, model: nn.Module) -> None:
    """Refuse `source` if it is a file, or a file's contents, that records another model."""
    contents = _versioned_contents(source)
    if "shapes" in contents and contents["shapes"] != shapes_of(model):
        raise ValueError(f"{_label(source)} was made for another model, {contents.get('model')}")


def check_names(names: Iterable[str], layers: Mapping[str, object]) -> None:
    """Refuse a calibration whose `names` are not all among the model's `layers`."""
    unknown = [name for name in names if name not in layers]
    if unknown:
        raise ValueError(
            f"the calibration names {len(unknown)} layers that this model lacks, such as "
            f"{unknown[0]!r}; was it made for another model?"
        )


def _label(source: object) -> str:
    """Return what error messages call `source`."""
    if isinstance(source, str | os.PathLike):
        return str(source)
    return "the calibration"


def _checked_spec(source: object, layer_name: str, **fields: Any) -> LayerSpec:
    try:
        return LayerSpec(**fields)
    except ValueError as error:
        raise ValueError(f"{_label(source)}: {layer_name}: {error}") from None


def _versioned_contents(source: Any) -> dict[str, Any]:
    """Return all that is in a file of ours, which may be loaded already. Others give nothing."""
    contents = source
    if isinstance(source, str | os.PathLike) and not str(source).endswith(".pt"):
        contents = read_settings(source)
    if not _is_versioned(contents):
        return {}
    return contents


def _values_by_layer(source: Any, kind: str, key: str) -> dict[str, Any]:
    """Return `source` as a dict. A file of ours must be of this `kind`, and has it under `key`."""
    values = source
    if isinstance(source, str | os.PathLike):
        values = _read_file(source)
    if _is_versioned(values):
        check_version(values, kind, VERSION, _label(source))
        values = values.get(key)
    try:
        return dict(values)
    except (TypeError, ValueError):
        raise ValueError(f"{_label(source)} must give a number for each layer's name") from None


def _is_versioned(contents: object) -> bool:
    return isinstance(contents, dict) and isinstance(contents.get("format"), str)


def _read_file(path: PathLike) -> Any:
    if not str(path).endswith(".pt"):
        return read_settings(path)
    try:
        return torch.load(Path(path), map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        raise ValueError(f"{path} is missing, damaged, or holds more than plain data") from None
