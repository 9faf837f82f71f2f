"""Writing the trained codes and scales for a runtime."""

from typing import TYPE_CHECKING

from qat.utils.registry import Registry

if TYPE_CHECKING:
    from qat.exporters.base import Exporter

EXPORTERS: Registry["Exporter"] = Registry(
    "export format",
    ("packed", "qat.exporters.packed:Packed"),
    ("compressed-tensors", "qat.exporters.compressed:CompressedTensors"),
    ("vllm", "qat.exporters.compressed:Vllm"),
    ("gguf", "qat.exporters.gguf.exporter:Gguf"),
)
