"""`scaled_dot_product_attention` for the families that ignore transformers' attention interface.

Each function stands in for a method, and takes the module as its first argument.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def gpt_neo_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None
) -> tuple[Tensor, None]:
    """GPT-Neo's `_attn`: unscaled scores in fp32, under its causal or local window."""
    queries, keys = query.shape[-2], key.shape[-2]
    visible = module.bias[:, :, keys - queries : keys, :keys]
    lowest = torch.finfo(torch.float32).min
    mask = torch.where(visible, 0.0, lowest)
    if attention_mask is not None:
        # Half the range: a query that sees nothing then keeps finite scores under any kernel.
        mask = (mask + attention_mask).clamp(min=lowest / 2)
    dropout = module.attn_dropout.p if module.training else 0.0
    with torch.autocast(query.device.type, enabled=False):
        mixed = F.scaled_dot_product_attention(
            query.float(), key.float(), value.float(), mask, dropout, scale=1.0
        )
    return mixed.to(value.dtype), None


def megatron_bert_attention(
    module: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    """The `forward` of MegatronBert's self-attention, for an encoder."""
    unusual = ("encoder_hidden_states", "cache", "past_key_values")
    if kwargs.get("output_attentions") or any(kwargs.get(name) is not None for name in unusual):
        return type(module).forward(module, hidden_states, attention_mask, **kwargs)
    query, key, value = (
        layer(hidden_states).unflatten(-1, (-1, module.attention_head_size)).transpose(1, 2)
        for layer in (module.query, module.key, module.value)
    )
    mask = None if attention_mask is None else attention_mask.to(query.dtype)
    dropout = module.dropout.p if module.training else 0.0
    mixed = F.scaled_dot_product_attention(query, key, value, mask, dropout)
    return mixed.transpose(1, 2).flatten(2), None
