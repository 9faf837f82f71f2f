"""`TensorSet`: some of a model's parameters as the tensors of one GGUF file."""

import re
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import torch
from gguf import GGMLQuantizationType as GgmlType
from gguf import GGUFWriter
from torch import Tensor

from qat.exporters.gguf.blocks import as_blocks, kind_of
from qat.exporters.gguf.layout import Layout, role_of
from qat.exporters.weights import base_name, float_state, rounded_layers
from qat.layers.base import QuantizedLayer
from qat.layers.experts import QExperts

if TYPE_CHECKING:
    from transformers import PreTrainedConfig as Config
    from transformers import PreTrainedModel

_NARROW_FLOATS = {torch.bfloat16: GgmlType.BF16, torch.float16: GgmlType.F16}
# A router needs fp32, since llama.cpp would round its input to the weight's type. The others are no
# plain products, and their kernels take nothing else.
_FP32_ROLES = re.compile(
    r"ffn_gate_inp.*|ssm_conv1d|ssm_norm|shortconv\.conv|v\.(patch|position)_embd|mm\.input_projection"
)


class Entry(NamedTuple):
    """A tensor as the file stores it."""

    name: str
    data: Tensor
    """Bytes, or fp32 values."""
    kind: GgmlType
    quantized_weights: int = 0
    """How many weights it holds as codes."""

    @property
    def quantized_bytes(self) -> int:
        if self.quantized_weights:
            return self.data.nbytes
        return 0


class Trained(NamedTuple):
    """The fp32 values that a tensor of the file must decode to."""

    name: str
    values: Tensor
    has_tensor_scale: bool = False


class TensorSet(ABC):
    """The parameters whose keys `is_kept` accepts, under llama.cpp's names and in its arrangement.

    Making one, and asking for names or objections, also works on a meta model.
    """

    def __init__(
        self,
        model: "PreTrainedModel",
        config: "Config",
        layout: Layout,
        is_kept: Callable[[str], bool],
    ) -> None:
        self.model = model
        self.config = config
        self._layout = layout
        self._floats = {key: tensor for key, tensor in float_state(model).items() if is_kept(key)}
        self._quantized: dict[str, QuantizedLayer] = {}
        for name, layer in rounded_layers(model).items():
            keys = [f"{name}.{weight_name}" for weight_name in layer.weight_names()]
            self._quantized |= dict.fromkeys(filter(is_kept, keys), layer)

    @abstractmethod
    def names(self, key: str) -> list[str]:
        """Name the tensors that the parameter `key` becomes. Raise if llama.cpp has none."""

    @abstractmethod
    def _other_values(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the name and the fp32 values of each tensor that is no parameter of the model."""

    def write(self, writer: GGUFWriter, folder: Path) -> tuple[int, int]:
        """Finish the writer's file, and return the bytes of quantized weights and their number."""
        nbytes = count = 0
        # The library would spool the tensors in the system's folder, which may be small or in RAM.
        with tempfile.TemporaryFile(dir=folder) as spool:
            writer.use_temp_file = True
            writer.temp_file = spool  # type: ignore[assignment]
            try:
                for entry in self.encoded():
                    writer.add_tensor(entry.name, entry.data.numpy(), raw_dtype=entry.kind)
                    nbytes += entry.quantized_bytes
                    count += entry.quantized_weights
                writer.write_header_to_file()
                writer.write_kv_data_to_file()
                writer.write_tensors_to_file()
            finally:
                writer.close()
        return nbytes, count

    def encoded(self) -> Iterator[Entry]:
        """Yield every tensor of the file, one at a time."""
        for name, values in self._float_values():
            yield _float_entry(name, values)
        yield from self.encoded_layers()

    def encoded_layers(self) -> Iterator[Entry]:
        """Yield the blocks and tensor scales of quantized weights. Unpacked ones are encoded."""
        for key, layer in self._quantized.items():
            matrices = layer.pack(key.rpartition(".")[2])
            names = self.names(key)
            if has_tensor_scale(layer):  # llama.cpp applies it to the product.
                global_scales = torch.cat([m.parts["gain"].cpu().flatten() for m in matrices])
                for name in names:
                    yield _float_entry(scale_name(name), global_scales.reciprocal())
            blocks = torch.stack([as_blocks(matrix) for matrix in matrices])
            if not isinstance(layer, QExperts):
                blocks = blocks[0]
            count = len(matrices) * torch.Size(matrices[0].shape).numel() // len(names)
            for name, rows in self._split(key, blocks):
                yield Entry(name, rows, kind_of(layer.spec.weight), count)

    def trained(self) -> Iterator[Trained]:
        """Yield what the model computes with, one tensor at a time. This encodes nothing."""
        for name, values in self._float_values():
            yield Trained(name, values)
        for key, layer in self._quantized.items():
            rounded = layer.rounded(key.rpartition(".")[2], torch.float32).cpu()
            for name, values in self._split(key, self._as_matrices(key, rounded)):
                yield Trained(name, values, has_tensor_scale(layer))

    def _float_values(self) -> Iterator[tuple[str, Tensor]]:
        for key, tensor in self._floats.items():
            yield from self._converted(key, self._as_matrices(key, tensor.detach().cpu()))
        yield from self._other_values()

    def _converted(self, key: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Yield the name and the fp32 values of each tensor that a float parameter becomes."""
        for name, values in self._split(key, tensor.float()):
            yield name, self._layout.converted(self.config, role_of(name), values).contiguous()

    def _as_matrices(self, key: str, values: Tensor) -> Tensor:
        """Return weights as [out, in]. GPT-2's layers and gpt-oss's experts keep [in, out]."""
        module = self.model.get_submodule(key.rpartition(".")[0])
        is_conv1d = values.ndim == 2 and hasattr(module, "nx")
        if is_conv1d or (values.ndim == 3 and getattr(module, "is_transposed", False)):
            return values.mT
        return values

    def _split(self, key: str, rows: Tensor) -> Iterator[tuple[str, Tensor]]:
        """Divide a parameter among its tensors in the file, and arrange each of those."""
        names = self.names(key)
        parts: Sequence[Tensor] = (rows,)
        if len(names) > 1:
            parts = self._layout.halves(rows)
        for name, part in zip(names, parts, strict=True):
            yield name, self._layout.arranged(self.config, role_of(name), part).contiguous()


def scale_name(name: str) -> str:
    """Name the tensor that holds the tensor scale of the weight `name`."""
    return name.removesuffix("weight") + "scale"


def has_tensor_scale(layer: QuantizedLayer) -> bool:
    return base_name(layer.spec.weight) == "nvfp4"


def needs_fp32(name: str) -> bool:
    """Tell whether llama.cpp takes a tensor in fp32 only, even if it has several dimensions."""
    return not name.endswith(".weight") or _FP32_ROLES.fullmatch(role_of(name)) is not None


def _float_entry(name: str, values: Tensor) -> Entry:
    """Store a matrix in 16 bits where that loses nothing."""
    if values.ndim > 1 and not needs_fp32(name):
        for dtype, kind in _NARROW_FLOATS.items():
            narrow = values.to(dtype)
            if torch.equal(narrow.float(), values):
                return Entry(name, narrow.view(torch.uint8), kind)
    return Entry(name, values, GgmlType.F32)
