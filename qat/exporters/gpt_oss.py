"""gpt-oss with quantized experts, in the MXFP4 layout of its own checkpoints.

compressed-tensors has no safe place for these experts. transformers and SGLang skip them there, and
at this family's widths vLLM 0.32 takes an integer kernel that drops their biases. All three run the
family's own layout, in which only the experts are quantized.
"""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from qat.exporters.weights import base_name, key_value_quantizers, rounded_layers
from qat.layers.base import QuantizedLayer
from qat.layers.experts import QExperts

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_BLOCK = 32
_WAY_OUT = "use --weights mxfp4 --exclude self_attn, or export to 'packed'"


def is_family(model: nn.Module) -> bool:
    """Tell whether `model` is a gpt-oss."""
    return getattr(getattr(model, "config", None), "model_type", None) == "gpt_oss"


def has_quantized_experts(model: nn.Module) -> bool:
    """Tell whether `model` is a gpt-oss that is to be stored in its family's layout."""
    if not is_family(model):
        return False
    return any(isinstance(layer, QExperts) for layer in rounded_layers(model).values())


def obstacle(layer: QuantizedLayer) -> str | None:
    """Say why the layout has no place for a layer."""
    spec = layer.spec
    if not isinstance(layer, QExperts):
        return f"{spec.weight} beside the quantized experts of gpt-oss; {_WAY_OUT}"
    if base_name(spec.weight) != "mxfp4" or spec.input is not None:
        return f"experts of gpt-oss other than mxfp4 with float inputs; {_WAY_OUT}"
    if layer.hidden_size % _BLOCK or layer.intermediate_size % _BLOCK:  # type: ignore[operator]
        return f"experts whose widths are no multiples of {_BLOCK}; export to 'packed'"
    return None


def objection(model: "PreTrainedModel") -> str | None:
    """Say why the layout cannot describe the model as a whole."""
    quantized = rounded_layers(model)
    for name, module in model.named_modules():
        if QExperts.accepts(module) and name not in quantized:
            return f"the experts of gpt-oss have one format in all blocks, but {name} is in float"
    if key_value_quantizers(model):
        return "beside the quantized experts of gpt-oss, a cache has no scales; leave out `kv`"
    return None


def encode(layer: QuantizedLayer, name: str) -> dict[str, Tensor]:
    """Return the codes and the scales of one stack of experts, by their names in the layer.

    The codes are [experts, rows, blocks, 16 bytes], and the scales [experts, rows, blocks].
    """
    codes = []
    scales = []
    for matrix in layer.pack(name):
        rows = matrix.shape[0]
        codes.append(matrix.parts["codes"].view(rows, -1, _BLOCK // 2).cpu())
        scales.append(matrix.parts["scales"].view(rows, -1).cpu())
    return {f"{name}_blocks": torch.stack(codes), f"{name}_scales": torch.stack(scales)}


def decode(tensors: dict[str, Tensor], name: str) -> Tensor:
    """Decode the stack of experts `name` to bf16, with transformers' own code."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    stack: Tensor = convert_moe_packed_tensors(tensors[f"{name}_blocks"], tensors[f"{name}_scales"])
    return stack


def quantization_config() -> dict[str, Any]:
    """Return what `config.json` says of this layout."""
    in_float = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens"]
    return {"quant_method": "mxfp4", "modules_to_not_convert": [*in_float, "lm_head"]}
