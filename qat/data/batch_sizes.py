"""How many rows a model can generate at once, from its config alone."""

import inspect
from typing import TYPE_CHECKING

import torch

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# Some CUDA kernels take no larger batch, and some no more elements.
_MAX_ROWS = 2**15
_MAX_LOGITS = 2**31 - 1
# The model's logits, their fp32 copy and the probabilities, beside those of the step before.
_BYTES_A_LOGIT = 16
_KEPT_BITS = 3


def rows_at_once(
    model: "PreTrainedModel", dtype: torch.dtype, length: int, memory: int, prefill: int = 1
) -> int:
    """Return how many rows of `length` tokens fit in `memory` bytes, and at least one.

    The number is rounded down coarsely. The last bits of the logits depend on it, and they should
    not change with every byte that happens to be free.
    """
    vocabulary = _setting(model, "vocab_size")
    rows = memory // row_bytes(model, dtype, length, prefill)
    rows = max(min(rows, _MAX_ROWS, _MAX_LOGITS // vocabulary), 1)
    dropped_bits = max(rows.bit_length() - _KEPT_BITS, 0)
    return rows >> dropped_bits << dropped_bits


def row_bytes(model: "PreTrainedModel", dtype: torch.dtype, length: int, prefill: int = 1) -> int:
    """Return what one row takes: its KV cache, its logits, and the activations of one block.

    Its first `prefill` tokens go through the model in one call.
    """
    width = _setting(model, "hidden_size")
    heads = _setting(model, "num_attention_heads")
    mlp_width = _setting(model, "intermediate_size", 4 * width)
    activations = prefill * (8 * width + 3 * mlp_width) * dtype.itemsize
    # The config has no public name for this.
    if getattr(model.config.get_text_config(), "_attn_implementation", None) == "eager":
        activations += 12 * heads * prefill * length

    logits = _BYTES_A_LOGIT * _setting(model, "vocab_size")
    if "logits_to_keep" not in inspect.signature(model.forward).parameters:
        logits *= prefill
    return length * token_bytes(model, dtype) + activations + logits


def token_bytes(model: "PreTrainedModel", dtype: torch.dtype) -> int:
    """Return the size of one token's keys and values, in all the layers."""
    heads = _setting(model, "num_attention_heads")
    head_width = _setting(model, "head_dim", max(_setting(model, "hidden_size") // heads, 1))
    # Latent attention has keys and values of different widths.
    widths = _setting(model, "qk_head_dim", head_width) + _setting(model, "v_head_dim", head_width)
    cached_heads = _setting(model, "num_key_value_heads", heads)
    return _setting(model, "num_hidden_layers") * cached_heads * widths * dtype.itemsize


def _setting(model: "PreTrainedModel", name: str, default: int = 1) -> int:
    """Return a size in the model's config. Of one that differs by layer, it is the largest."""
    value = getattr(model.config.get_text_config(), name, None) or default
    if isinstance(value, list | tuple):
        return int(max(value))
    return int(value)
