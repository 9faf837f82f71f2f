"""Calibration results as versioned, readable JSON."""

import math
import os
import pickle
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import torch

from qat.files import PathLike, check_version, read_settings, write_json
from qat.layers import LayerSpec

SPARSITY, RANKING, VERSION = "qat-sparsity", "qat-ranking", 1


def write_ratios(path: PathLike, ratios: Mapping[str, float], **about: Any) -> None:
    write_json(path, {"format": SPARSITY, "version": VERSION, **about, "ratios": dict(ratios)})


def write_ranking(path: PathLike, ranking: Iterable[tuple[str, float]], **about: Any) -> None:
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


def read_ranking(source: Iterable[tuple[str, float]] | PathLike) -> list[tuple[str, float]]:
    """Checked (layer, error) pairs, least harmed first, from pairs or a file."""
    where, errors = _contents(source, RANKING, "errors")
    for name, error in errors.items():
        if not isinstance(error, int | float | torch.Tensor) or math.isnan(error):
            raise ValueError(f"{where}: the error of {name} is {error!r}, not a number")
    return sorted(((name, float(error)) for name, error in errors.items()), key=lambda e: e[1])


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
