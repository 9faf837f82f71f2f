"""Embeddings with a quantized table."""

import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers.base import QuantizedLayer
from qat.qtypes.ops import straight_through


class QEmbedding(QuantizedLayer, nn.Embedding):
    """An `nn.Embedding` that looks up rounded rows.

    Blocks run along the embedding's width, so a tied head of the same format rounds alike.
    """

    def forward(self, input: Tensor) -> Tensor:
        rounded = self.quantizer.weight_operand(self.weight, self.weight.dtype).quantized
        table = straight_through(self.weight, rounded)
        return F.embedding(
            input,
            table,
            padding_idx=self.padding_idx,
            norm_type=self.norm_type,
            scale_grad_by_freq=self.scale_grad_by_freq,
            sparse=self.sparse,
        )


class QScaledEmbedding(QEmbedding):
    """Gemma's embedding, which multiplies the rows that it looks up by `embed_scale`."""

    embed_scale: Tensor

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input) * self.embed_scale.to(self.weight.dtype)
