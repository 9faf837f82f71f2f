"""A replacement for `nn.MultiheadAttention` with quantized projections."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer


class QMultiheadAttention(QuantizedLayer, nn.MultiheadAttention):
    """Quantizes the input projections, and calls `out_proj` so that it can be quantized too.

    Torch's own layer only reads the weight of `out_proj`.
    """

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
        is_batched = query.ndim == 3
        q, k, v = (self._to_batch_first(x) for x in self._project(query, key, value))

        batch, input_keys = k.shape[:2]
        k, v = self._append_extra_keys(k, v)
        mask = _merge_masks(attn_mask, key_padding_mask, batch, input_keys, q.dtype)
        if mask is not None:
            mask = F.pad(mask, (0, k.shape[1] - input_keys))  # every query sees the extra keys

        attended, weights = self._attend(q, k, v, mask, need_weights)
        if weights is not None:
            if average_attn_weights:
                weights = weights.mean(1)
            if not is_batched:
                weights = weights[0]
        if not is_batched:
            attended = attended[0]
        elif not self.batch_first:
            attended = attended.transpose(0, 1)
        return self.out_proj(attended), weights

    def _project(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        if self._qkv_same_embed_dim:
            return self._project_with_stacked_weight(query, key, value)
        biases: tuple[Tensor | None, ...] = (None, None, None)
        if self.in_proj_bias is not None:
            biases = self.in_proj_bias.chunk(3)
        quantizers = self.quantizers()
        projected = []
        for name, x, bias in zip(quantizers, (query, key, value), biases, strict=True):
            projected.append(quantizers[name](x, getattr(self, name), bias))
        return projected

    def _project_with_stacked_weight(
        self, query: Tensor, key: Tensor, value: Tensor
    ) -> list[Tensor]:
        """Multiply by all of the stacked weight, so its blocks are those of the stored tensor."""
        quantizer = self.quantizers()["in_proj_weight"]

        def project(x: Tensor) -> tuple[Tensor, ...]:
            y: Tensor = quantizer(x, self.in_proj_weight, self.in_proj_bias)
            return y.chunk(3, -1)

        # In self-attention the three are one tensor, which is projected once.
        thirds = project(query)
        q = thirds[0]
        if key is not query:
            thirds = project(key)
        k = thirds[1]
        if value is not key:
            thirds = project(value)
        return [q, k, thirds[2]]

    def _to_batch_first(self, x: Tensor) -> Tensor:
        if x.ndim == 2:
            return x[None]
        if self.batch_first:
            return x
        return x.transpose(0, 1)

    def _append_extra_keys(self, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor]:
        """Append the keys and values that `add_bias_kv` and `add_zero_attn` ask for."""
        if self.bias_k is not None and self.bias_v is not None:
            k = torch.cat((k, self.bias_k.expand(len(k), -1, -1).to(k.dtype)), 1)
            v = torch.cat((v, self.bias_v.expand(len(v), -1, -1).to(v.dtype)), 1)
        if self.add_zero_attn:
            k = F.pad(k, (0, 0, 0, 1))
            v = F.pad(v, (0, 0, 0, 1))
        return k, v

    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, need_weights: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return attention's output as [batch, tokens, width], and if asked each head's weights."""
        q, k, v = (x.unflatten(-1, (self.num_heads, -1)).transpose(1, 2) for x in (q, k, v))
        dropout = self.dropout if self.training else 0.0
        weights = None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.mT
            if mask is not None:
                scores = scores + mask
            weights = F.dropout(scores.softmax(-1), dropout)
            attended = weights @ v
        else:
            attended = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        return attended.transpose(1, 2).flatten(2), weights


def _merge_masks(
    attn_mask: Tensor | None,
    key_padding_mask: Tensor | None,
    batch: int,
    keys: int,
    dtype: torch.dtype,
) -> Tensor | None:
    """Return one mask to add to scores of [batch, heads, queries, keys], if there is any."""
    mask = None
    if attn_mask is not None:
        mask = _additive(attn_mask, dtype)
        if mask.ndim == 3:
            mask = mask.unflatten(0, (batch, -1))
    if key_padding_mask is None:
        return mask
    padding = _additive(key_padding_mask, dtype).view(batch, 1, 1, keys)
    if mask is None:
        return padding
    return mask + padding


def _additive(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """Return a mask as floats to add to the scores. True in a boolean mask hides the key."""
    if mask.is_floating_point():
        return mask.to(dtype)
    return torch.zeros_like(mask, dtype=dtype).masked_fill(mask, -torch.inf)
