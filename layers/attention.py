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


def bloom_attention(
    module: Any,
    hidden_states: Tensor,
    residual: Tensor,
    alibi: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> Any:
    """The `forward` of Bloom's attention. ALiBi's bias joins the mask."""
    if kwargs.get("output_attentions") or (module.pretraining_tp > 1 and module.slow_but_exact):
        return type(module).forward(
            module, hidden_states, residual, alibi, attention_mask, **kwargs
        )
    joint = module.query_key_value(hidden_states).unflatten(-1, (module.num_heads, 3, -1))
    query, key, value = joint.permute(3, 0, 2, 1, 4)
    if (cache := kwargs.get("layer_past")) is not None:
        key, value = cache.update(key, value, module.layer_idx)
    bias = module.beta * alibi.unflatten(0, (-1, module.num_heads))
    bias = bias if attention_mask is None else bias + attention_mask
    dropout = module.attention_dropout.p if module.training else 0.0
    output = module.dense(_attend(query, key, value, bias, dropout))
    return residual + F.dropout(output, module.hidden_dropout, module.training), None


def baichuan_attention(
    module: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    """The `forward` of Baichuan's attention, without a cache. The 7B model has rotary positions,
    and the 13B one brings ALiBi's bias in its mask."""
    unusual = kwargs.get("use_cache") or kwargs.get("output_attentions")
    if unusual or attention_mask is None or kwargs.get("past_key_value") is not None:
        return type(module).forward(module, hidden_states, attention_mask, **kwargs)
    joint = module.W_pack(hidden_states).unflatten(-1, (3, module.num_heads, -1))
    query, key, value = joint.permute(2, 0, 3, 1, 4)
    if hasattr(module, "rotary_emb"):
        tables = module.rotary_emb(value, seq_len=key.shape[-2])
        cos, sin = (table.flatten(0, -2)[kwargs["position_ids"]][:, None] for table in tables)
        query, key = (_rotated(x, cos, sin) for x in (query, key))
    bias = attention_mask[..., -query.shape[-2] :, :]
    return module.o_proj(_attend(query, key, value, bias, 0.0)), None, None


def _attend(query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float) -> Tensor:
    """With the heads joined again."""
    bias = bias.to(query.dtype).clamp(min=torch.finfo(query.dtype).min / 2)
    mixed = F.scaled_dot_product_attention(query, key, value, bias, dropout)
    return mixed.transpose(1, 2).flatten(2)


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat((-second, first), -1) * sin).to(x.dtype)
