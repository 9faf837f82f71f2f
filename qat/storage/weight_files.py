"""Weights in any of their forms, as plain tensors and JSON for a safetensors file."""

from collections.abc import Mapping
from typing import NotRequired, TypedDict

import torch
from torch import Tensor

from qat.qtypes import QType
from qat.storage.weights import Coded, Edited, Weight, Weights
from qat.structure.edits import Edit, EditKind


class _EditRecord(TypedDict):
    kind: EditKind
    transposed: bool


class FormRecord(TypedDict):
    """How the tensors `NAME/...` of a file make the weight `NAME`."""

    edits: NotRequired[list[_EditRecord]]
    format: NotRequired[str]
    shape: NotRequired[list[int]]
    matrix_shape: NotRequired[list[int]]
    parts: NotRequired[dict[str, str]]
    """The dtype of each. They are stored as bytes, since safetensors lacks some."""


def flatten(
    weights: Mapping[str, Weight], source: Mapping[str, Weight]
) -> tuple[dict[str, Tensor], dict[str, FormRecord]]:
    """Return the tensors and the records that state `weights`, but for what `source` holds."""
    tensors: dict[str, Tensor] = {}
    records: dict[str, FormRecord] = {}
    for name, weight in weights.items():
        if isinstance(weight, Coded):
            records[name] = _flatten_coded(name, weight, tensors)
        elif isinstance(weight, Edited):
            if not _is_same_tensor(weight.base, source.get(name)):
                tensors[f"{name}/base"] = weight.base
            records[name] = _flatten_edits(name, weight, tensors)
        elif not _is_same_tensor(weight, source.get(name)):
            tensors[name] = weight
    return tensors, records


def unflatten(
    tensors: Mapping[str, Tensor], records: Mapping[str, FormRecord], source: Mapping[str, Weight]
) -> Weights:
    """Return the weights that `flatten` has stated."""
    weights: Weights = {}
    for name, tensor in tensors.items():
        # A slash alone does not tell, since a module's name may have one.
        is_part_of_form = name.rpartition("/")[0] in records
        if not is_part_of_form:
            weights[name] = tensor
    for name, record in records.items():
        if "parts" in record:
            parts = {
                part: tensors[f"{name}/{part}"].view(getattr(torch, dtype))
                for part, dtype in record["parts"].items()
            }
            qtype = QType(record["format"])
            weights[name] = Coded(
                qtype, tuple(record["shape"]), tuple(record["matrix_shape"]), parts
            )
            continue
        base = tensors.get(f"{name}/base", source.get(name))
        if not isinstance(base, Tensor):
            raise KeyError(name)
        edits = []
        for index, edit in enumerate(record["edits"]):
            operand = tensors[f"{name}/operand-{index}"]
            rows = tensors.get(f"{name}/rows-{index}")
            edits.append(Edit(edit["kind"], operand, rows, edit["transposed"]))
        weights[name] = Edited(base, tuple(edits))
    return weights


def _flatten_coded(name: str, weight: Coded, tensors: dict[str, Tensor]) -> FormRecord:
    dtypes = {}
    for part, values in weight.parts.items():
        tensors[f"{name}/{part}"] = values.view(torch.uint8)
        dtypes[part] = str(values.dtype).removeprefix("torch.")
    return {
        "format": weight.qtype.desc,
        "shape": list(weight.shape),
        "matrix_shape": list(weight.matrix_shape),
        "parts": dtypes,
    }


def _flatten_edits(name: str, weight: Edited, tensors: dict[str, Tensor]) -> FormRecord:
    edits: list[_EditRecord] = []
    for index, edit in enumerate(weight.edits):
        tensors[f"{name}/operand-{index}"] = edit.operand
        if edit.rows is not None:
            tensors[f"{name}/rows-{index}"] = edit.rows
        edits.append({"kind": edit.kind, "transposed": edit.transposed})
    return {"edits": edits}


def _is_same_tensor(tensor: Tensor, other: Weight | None) -> bool:
    if not isinstance(other, Tensor):
        return False
    place = tensor.device, tensor.data_ptr(), tensor.dtype, tensor.shape
    return place == (other.device, other.data_ptr(), other.dtype, other.shape)
