"""`nn.MultiheadAttention` with quantized projections."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer


class QMultiheadAttention(QuantizedLayer, nn.MultiheadAttention):
    """Quantizes the input projections, and calls `out_proj`, which torch's own layer only reads."""

    def weight_names(self) -> tuple[str, ...]:
        if self._qkv_same_embed_dim:
            return ("in_proj_weight",)
        return ("q_proj_weight", "k_proj_weight", "v_proj_weight")

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        if is_causal and attn_mask is None:
            raise ValueError("is_causal is only a hint about attn_mask, which must be given too")
        batched = query.ndim == 3
        q, k, v = (self._batch_first(t, batched) for t in self._project(query, key, value))
        batch, keys = k.shape[:2]
        if self.bias_k is not None and self.bias_v is not None:
            k = torch.cat((k, self.bias_k.expand(batch, -1, -1).to(k.dtype)), 1)
            v = torch.cat((v, self.bias_v.expand(batch, -1, -1).to(v.dtype)), 1)
        if self.add_zero_attn:
            k, v = F.pad(k, (0, 0, 0, 1)), F.pad(v, (0, 0, 0, 1))
        q, k, v = (t.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for t in (q, k, v))

        mask = None
        if attn_mask is not None:
            mask = _additive(attn_mask, q.dtype)
            mask = mask.unflatten(0, (batch, -1)) if mask.ndim == 3 else mask
        if key_padding_mask is not None:
            padding = _additive(key_padding_mask, q.dtype).view(batch, 1, 1, keys)
            mask = padding if mask is None else mask + padding
        if mask is not None:
            mask = F.pad(mask, (0, k.shape[2] - keys))

        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            weights = F.dropout((scores if mask is None else scores + mask).softmax(-1), dropout)
            mixed = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if batched else weights[0]
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        mixed = mixed.transpose(1, 2).flatten(2)
        return self.out_proj(self._batch_first(mixed, True) if batched else mixed[0]), weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        quantizers = self.quantizers()
        if not self._qkv_same_embed_dim:
            biases = [None] * 3 if self.in_proj_bias is None else self.in_proj_bias.chunk(3)
            parts = zip(quantizers.items(), (query, key, value), biases, strict=True)
            return [run(x, getattr(self, name), bias) for (name, run), x, bias in parts]

        # The stacked weight is quantized whole, so that its blocks are those of the stored tensor.
        def project(x: Tensor) -> tuple[Tensor, ...]:
            y: Tensor = quantizers["in_proj_weight"](x, self.in_proj_weight, self.in_proj_bias)
            return y.chunk(3, -1)

        of_query = project(query)
        of_key = of_query if key is query else project(key)
        of_value = of_key if value is key else project(value)
        return [of_query[0], of_key[1], of_value[2]]

    def _batch_first(self, x: Tensor, batched: bool) -> Tensor:
        if not batched:
            return x[None]
        return x if self.batch_first else x.transpose(0, 1)


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
