"""Fused attention (SDPA) for the families that ignore transformers' attention interface.

Each public function replaces a method, and takes the module as its first argument. It hands the
calls that SDPA cannot serve back to the module's own class.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def gpt_neo_attention(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Tensor | None = None
) -> tuple[Tensor, None]:
    """Replace GPT-Neo's `_attn`, whose scores are unscaled fp32, under a causal or local window."""
    queries = query.shape[-2]
    keys = key.shape[-2]
    visible = module.bias[:, :, keys - queries : keys, :keys]
    mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
    if attention_mask is not None:
        mask = _clamp_mask(mask + attention_mask, torch.float32)
    dropout = _dropout_rate(module, module.attn_dropout)
    with torch.autocast(query.device.type, enabled=False):
        attended = F.scaled_dot_product_attention(
            query.float(), key.float(), value.float(), mask, dropout, scale=1.0
        )
    return attended.to(value.dtype), None


def megatron_bert_attention(
    module: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    """Replace the `forward` of MegatronBert's self-attention, where it serves as an encoder."""
    decoder_arguments = ("encoder_hidden_states", "cache", "past_key_values")
    is_decoder = any(kwargs.get(name) is not None for name in decoder_arguments)
    if is_decoder or kwargs.get("output_attentions"):
        return type(module).forward(module, hidden_states, attention_mask, **kwargs)

    query = _split_heads(module.query(hidden_states), module.attention_head_size)
    key = _split_heads(module.key(hidden_states), module.attention_head_size)
    value = _split_heads(module.value(hidden_states), module.attention_head_size)
    if attention_mask is not None:
        attention_mask = attention_mask.to(query.dtype)
    dropout = _dropout_rate(module, module.dropout)
    attended = F.scaled_dot_product_attention(query, key, value, attention_mask, dropout)
    return _join_heads(attended), None


def bloom_attention(
    module: Any,
    hidden_states: Tensor,
    residual: Tensor,
    alibi: Tensor,
    attention_mask: Tensor | None,
    **kwargs: Any,
) -> Any:
    """Replace the `forward` of Bloom's attention. ALiBi's bias is added to the mask."""
    sums_in_slices = module.pretraining_tp > 1 and module.slow_but_exact
    if sums_in_slices or kwargs.get("output_attentions"):
        return type(module).forward(
            module, hidden_states, residual, alibi, attention_mask, **kwargs
        )

    qkv = module.query_key_value(hidden_states).unflatten(-1, (module.num_heads, 3, -1))
    query, key, value = qkv.permute(3, 0, 2, 1, 4)
    cache = kwargs.get("layer_past")
    if cache is not None:
        key, value = cache.update(key, value, module.layer_idx)
    bias = module.beta * alibi.unflatten(0, (-1, module.num_heads))
    if attention_mask is not None:
        bias = bias + attention_mask
    dropout = _dropout_rate(module, module.attention_dropout)
    output = module.dense(_attend_with_bias(query, key, value, bias, dropout))
    return residual + F.dropout(output, module.hidden_dropout, module.training), None


def baichuan_attention(
    module: Any, hidden_states: Tensor, attention_mask: Tensor | None = None, **kwargs: Any
) -> Any:
    """Replace the `forward` of Baichuan's attention, for calls without a cache.

    The 7B model has rotary positions, and the 13B one brings ALiBi's bias in its mask.
    """
    has_cache = kwargs.get("use_cache") or kwargs.get("past_key_value") is not None
    if has_cache or attention_mask is None or kwargs.get("output_attentions"):
        return type(module).forward(module, hidden_states, attention_mask, **kwargs)

    qkv = module.W_pack(hidden_states).unflatten(-1, (3, module.num_heads, -1))
    query, key, value = qkv.permute(2, 0, 3, 1, 4)
    if hasattr(module, "rotary_emb"):
        positions = kwargs["position_ids"]
        cos_table, sin_table = module.rotary_emb(value, seq_len=key.shape[-2])
        cos = cos_table.flatten(0, -2)[positions][:, None]
        sin = sin_table.flatten(0, -2)[positions][:, None]
        query = _apply_rotary(query, cos, sin)
        key = _apply_rotary(key, cos, sin)
    bias = attention_mask[..., -query.shape[-2] :, :]
    return module.o_proj(_attend_with_bias(query, key, value, bias, dropout=0.0)), None, None


def _attend_with_bias(
    query: Tensor, key: Tensor, value: Tensor, bias: Tensor, dropout: float
) -> Tensor:
    """Return attention's output as [batch, tokens, width], with `bias` added to the scores."""
    bias = _clamp_mask(bias.to(query.dtype), query.dtype)
    return _join_heads(F.scaled_dot_product_attention(query, key, value, bias, dropout))


def _clamp_mask(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Limit a mask to half the range, so that a query that sees no key keeps finite scores."""
    return mask.clamp(min=torch.finfo(dtype).min / 2)


def _dropout_rate(module: Any, dropout: torch.nn.Dropout) -> float:
    if module.training:
        return dropout.p
    return 0.0


def _split_heads(x: Tensor, head_size: int) -> Tensor:
    return x.unflatten(-1, (-1, head_size)).transpose(1, 2)


def _join_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


def _apply_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return (x * cos + torch.cat((-second, first), -1) * sin).to(x.dtype)
