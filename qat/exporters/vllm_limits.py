"""Where the hardware, the number of GPUs or vLLM's version decides whether an export runs."""

from typing import TYPE_CHECKING

from torch import nn

from qat.exporters.weights import base_name, rounded_layers, weight_shape
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.experts import QExperts

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_GPU_COUNTS = (2, 4, 8)
_GROUPS = (128, 64, 32)
# Tensor parallelism splits the input channels of the linear layers with these names.
_ROW_PARALLEL = ("o_proj", "out_proj", "down_proj", "dense", "dense_4h_to_h", "fc2")


def limits(model: "PreTrainedModel") -> list[str]:
    """Return a sentence on each such limit of this model."""
    sentences = []
    for spec in dict.fromkeys(layer.spec for layer in rounded_layers(model).values()):
        sentences += _limits_of_formats(spec)
    sentences += _limits_of_splitting(model)
    return list(dict.fromkeys(sentences))


def _limits_of_formats(spec: LayerSpec) -> list[str]:
    weight, inputs = base_name(spec.weight), base_name(spec.input)
    sentences = []
    if spec.input is None and weight.startswith("mx"):
        sentences.append(f"On Blackwell, vLLM also rounds the inputs of {spec.weight} layers.")
    if inputs.startswith("int8"):
        sentences.append(
            "On Blackwell, vLLM has no int8 product and stops; fp8 weights and inputs run there."
        )
    if weight.startswith("int4") and inputs.startswith("fp8"):
        sentences.append(
            "vLLM runs int4 weights with fp8 inputs on Hopper only, and rounds their scales to FP8 "
            "as it loads them, so it does not compute with exactly the trained weights."
        )
    if weight == "nvfp4" and 16 <= spec.rotation <= 128:
        sentences.append("Serve rotated nvfp4 with vLLM 0.36 or later; 0.32 computes it otherwise.")
    return sentences


def _limits_of_splitting(model: "PreTrainedModel") -> list[str]:
    """Name the first layer whose groups the fewest GPUs would cut, if there is one."""
    heads = getattr(model.config.get_text_config(), "num_attention_heads", None)
    if not isinstance(heads, int):
        return []
    counts = [count for count in _GPU_COUNTS if heads % count == 0]
    for count in counts:
        for name, layer in rounded_layers(model).items():
            assert layer.spec.weight is not None
            width = _split_width(name, layer)
            group = layer.spec.weight.format.block[1]
            if width is None or group == 1 or width % (count * group) == 0:
                continue
            return [
                f"With --tensor-parallel-size {count} or more, vLLM refuses {name}, whose width of "
                f"{width} does not split into groups of {group}{_ways_out(layer, width, count)}."
            ]
    return []


def _split_width(name: str, layer: QuantizedLayer) -> int | None:
    """Return the number of a layer's input channels, if tensor parallelism splits those."""
    if isinstance(layer, QExperts):
        return weight_shape(layer, "down_proj")[-1]
    if isinstance(layer, nn.Linear) and name.rpartition(".")[2] in _ROW_PARALLEL:
        return layer.in_features
    return None


def _ways_out(layer: QuantizedLayer, width: int, count: int) -> str:
    """Return the end of the sentence, with what lets `count` GPUs serve the layer."""
    ways = []
    if isinstance(layer, QExperts):
        ways.append("serve it with --enable-expert-parallel")
    fitting = [group for group in _GROUPS if width % (count * group) == 0]
    if fitting and "int" in base_name(layer.spec.weight):
        ways.append(f"train with groups of {fitting[0]}")
    if not ways:
        return ""
    return f"; for {count} GPUs, {', or '.join(ways)}"
