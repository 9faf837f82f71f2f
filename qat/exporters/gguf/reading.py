"""Reading a GGUF file's tensors back, to compare them with the model."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import gguf
import torch
from torch import Tensor

from qat.exporters.gguf.tensor_set import TensorSet, scale_name
from qat.exporters.gguf.tensors import tensors_of
from qat.exporters.weights import confirm

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# We divide each block's scale by the global scale. llama.cpp multiplies by its reciprocal, and
# last. Each way rounds twice in fp32, whereas the next code or scale is 6% away.
_ROUNDING_OF_A_TENSOR_SCALE = 4 * torch.finfo(torch.float32).eps


def check_values(tensors: TensorSet, path: Path) -> None:
    """Raise unless the gguf library decodes the file to the values that the model computes with."""
    unchecked = _stored_tensors(path)
    for name, trained, has_tensor_scale in tensors.trained():
        values = _decoded(unchecked.pop(name))
        if has_tensor_scale:
            values = _scaled(values, _decoded(unchecked.pop(scale_name(name))), trained)
        confirm(name, values, trained)
    if unchecked:
        raise ValueError(f"the file has {min(unchecked)}, which the trained model has not")


def code_differences(model: "PreTrainedModel", path: Path) -> Iterator[str]:
    """Name the tensors whose codes or scales are not the model's, even if their values are."""
    stored = _stored_tensors(path)
    for entry in tensors_of(model).encoded_layers():
        if stored[entry.name].data.tobytes() != entry.data.numpy().tobytes():
            yield f"{entry.name} has other codes or scales than were trained"


def _stored_tensors(path: Path) -> dict[str, gguf.ReaderTensor]:
    return {tensor.name: tensor for tensor in gguf.GGUFReader(path).tensors}


def _decoded(stored: gguf.ReaderTensor) -> Tensor:
    return torch.tensor(gguf.dequantize(stored.data, stored.tensor_type))


def _scaled(values: Tensor, scales: Tensor, trained: Tensor) -> Tensor:
    """Apply each matrix's tensor scale. If only rounding parts it from `trained`, return that."""
    scaled = (values.reshape(len(scales), -1) * scales[:, None]).view(values.shape)
    if scaled.shape != trained.shape:
        return scaled
    if torch.allclose(scaled, trained, rtol=_ROUNDING_OF_A_TENSOR_SCALE, atol=0):
        return trained
    return scaled
