"""Settings that stop a runtime which would load an export and then compute something else.

SGLang and transformers skip the tensors and settings that they do not know. Each guard is a setting
that only one of them reads, with a value that it refuses. vLLM reads neither.
"""

from typing import TYPE_CHECKING, Any

from torch import nn

from qat.exporters import compressed_rules
from qat.exporters.weights import base_name, rounded_layers
from qat.layers.experts import QExperts

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# In these families, SGLang gives the head the checkpoint's scheme.
_QUANTIZED_HEAD_IN_SGLANG = ("llama", "mistral", "qwen2", "qwen3", "qwen3_moe")


def guards(model: "PreTrainedModel") -> dict[str, Any]:
    """Return the entries to add to the model's `quantization_config`."""
    entries: dict[str, Any] = {}
    skipped = _skipped_by_sglang(model)
    if skipped is not None:  # SGLang's error quotes this value.
        message = f"(SGLang would skip {skipped} of this checkpoint; serve it with vLLM)"
        entries["linear_fp8_config"] = {"activation_scheme": message}
    if compressed_rules.is_misread(model):  # It reads this inner config in place of the outer.
        entries["quantization_config"] = {"config_groups": "for vLLM only"}
    return entries


def limits(model: "PreTrainedModel") -> list[str]:
    """Return a sentence on each guard, for the card."""
    sentences = []
    skipped = _skipped_by_sglang(model)
    if skipped is not None:
        sentences.append(f"SGLang would skip {skipped}, so config.json makes it refuse the model.")
    if compressed_rules.is_misread(model):
        sentences.append(
            "transformers would misread the weights, so config.json makes it refuse the model."
        )
    return sentences


def _skipped_by_sglang(model: "PreTrainedModel") -> str | None:
    """Name a part of the export that SGLang would leave out without an error."""
    holds_head = model.config.model_type in _QUANTIZED_HEAD_IN_SGLANG
    for layer in rounded_layers(model).values():
        if isinstance(layer, nn.Embedding):
            return "the quantized embedding"
        if layer.spec.rotation:
            return "the rotations"
        if isinstance(layer, QExperts) and base_name(layer.spec.weight) == "mxfp4":
            return "the MXFP4 experts"
        if layer is model.get_output_embeddings() and not holds_head:
            return "the quantized head"
    return None
