"""Calibration results as versioned, readable JSON."""

import math
import os
import pickle
import zlib
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from qat.layers import LayerSpec
from qat.utils.files import PathLike, check_version, read_settings, write_json

SPARSITY, RANKING, VERSION = "qat-sparsity", "qat-ranking", 1


def write_sparsity(
    path: PathLike,
    ratios: Mapping[str, float],
    thresholds: Mapping[str, float] | None,
    **about: object,
) -> None:
    found = {"ratios": ratios} | ({} if thresholds is None else {"thresholds": thresholds})
    write_json(path, {"format": SPARSITY, "version": VERSION, **about, **found})


def write_ranking(path: PathLike, ranking: Iterable[tuple[str, float]], **about: object) -> None:
    write_json(path, {"format": RANKING, "version": VERSION, **about, "errors": dict(ranking)})


def read_ratios(source: Mapping[str, float | str] | PathLike) -> dict[str, float | str]:
    """Checked sparsity ratios, from a mapping or a file."""
    where, ratios = _contents(source, SPARSITY, "ratios")
    checked = {}
    for name, ratio in ratios.items():
        try:
            number = isinstance(ratio, torch.Tensor)
            checked[name] = LayerSpec(sparsity=float(ratio) if number else ratio).sparsity
        except ValueError as error:
            raise ValueError(f"{where}: {name}: {error}") from None
    return checked


def read_sparsity(path: PathLike) -> dict[str, LayerSpec]:
    """A file's thresholds if it has any, or else its ratios."""
    specs = {name: LayerSpec(sparsity=ratio) for name, ratio in read_ratios(path).items()}
    for name, threshold in dict(_about(path).get("thresholds") or {}).items():
        try:
            specs[name] = LayerSpec(threshold=threshold)
        except ValueError as error:
            raise ValueError(f"{path}: {name}: {error}") from None
    return specs


def read_ranking(source: Iterable[tuple[str, float]] | PathLike) -> list[tuple[str, float]]:
    """Checked (layer, error) pairs, least harmed first, from pairs or a file."""
    where, errors = _contents(source, RANKING, "errors")
    for name, error in errors.items():
        if not isinstance(error, int | float | torch.Tensor) or math.isnan(error):
            raise ValueError(f"{where}: the error of {name} is {error!r}, not a number")
    return sorted(((name, float(error)) for name, error in errors.items()), key=lambda e: e[1])


def shapes_of(model: nn.Module) -> str:
    """Tells apart models whose layers have the same names."""
    shapes = [tuple(p.shape) for p in model.parameters() if p.ndim > 1]
    return f"{zlib.crc32(repr(sorted(shapes)).encode()):08x}"


def check_model(source: object, model: nn.Module) -> None:
    """Refuse a file that records another model."""
    about = _about(source) if isinstance(source, str | os.PathLike) else {}
    if about.get("shapes", shapes_of(model)) != shapes_of(model):
        raise ValueError(f"{source} was made for another model, {about.get('model')}")


def check_names(names: Iterable[str], layers: Mapping[str, object]) -> None:
    if unknown := [name for name in names if name not in layers]:
        raise ValueError(
            f"the calibration names {len(unknown)} layers that this model lacks, such as "
            f"{unknown[0]!r}; was it made for another model?"
        )


def _about(path: PathLike) -> dict[str, Any]:
    contents = {} if str(path).endswith(".pt") else read_settings(path)
    return contents if isinstance(contents, dict) and "format" in contents else {}


def _contents(source: Any, kind: str, key: str) -> tuple[str, dict[str, Any]]:
    where = "the calibration"
    if isinstance(source, str | os.PathLike):
        where = str(source)
        source = _read_tensor_file(Path(source)) if where.endswith(".pt") else read_settings(source)
        if isinstance(source, dict) and "format" in source:  # else plain, as quant_cy writes it
            check_version(source, kind, VERSION, where)
            source = source.get(key)
    try:
        return where, dict(source)
    except (TypeError, ValueError):
        raise ValueError(f"{where} must give a number for each layer's name") from None


def _read_tensor_file(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except (OSError, RuntimeError, EOFError, pickle.UnpicklingError):
        raise ValueError(f"{path} is missing, damaged, or holds more than plain data") from None
