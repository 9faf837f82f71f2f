"""Writing the trained codes and scales for a runtime.

`exporting.export` is the way in. It asks the target's `Exporter` (`base.py`) for its `Problem`s,
has it write and verify a draft, adds the card, and moves the result to its `Destination`.
"""

from typing import TYPE_CHECKING

from qat.utils.registry import Registry

if TYPE_CHECKING:
    from qat.exporters.base import Exporter

EXPORTERS: Registry["Exporter"] = Registry(
    "export format",
    ("packed", "qat.exporters.packed:Packed"),
    ("compressed-tensors", "qat.exporters.compressed:CompressedTensors"),
    ("vllm", "qat.exporters.compressed:Vllm"),
    ("gguf", "qat.exporters.gguf.exporter:Gguf", "llama.cpp", "ollama"),
    ("onnx", "qat.exporters.onnx.exporter:Onnx", "onnxruntime"),
    ("mlx", "qat.exporters.mlx.exporter:Mlx", "mlx-lm"),
)
