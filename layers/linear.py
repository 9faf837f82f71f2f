"""Linear layers that are quantized, sparse or both, and GPT-2's transposed kind."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from qat.layers.base import QuantizedLayer
from qat.layers.products import Matmul


class Projection(QuantizedLayer):
    """A quantized layer that is one matrix product."""

    packed_product: Matmul | None = None
    """A packed layer sets this for the length of a call in which the quantizer has nothing to do.
    For one token on a CPU, going past the quantizer saves a good part of the time."""

    def matrix(self) -> Tensor:
        """Return the weight as [out, in]."""
        return self.weight

    def matrices(self, name: str) -> tuple[Tensor, ...]:
        return (self.matrix(),)

    def forward(self, input: Tensor) -> Tensor:
        if self.packed_product is not None:
            # The product holds the codes, and ignores the empty weight that it is passed.
            return self.packed_product.output(input, self.weight, self.bias)
        y: Tensor = self.quantizer(input, self.matrix(), self.bias)
        return y


class QLinear(Projection, nn.Linear):
    """An `nn.Linear` with quantized operands. It computes in float until it is given a format."""

    def __init__(self, in_features: int, out_features: int, bias: bool = True, **kwargs: Any):
        nn.Linear.__init__(self, in_features, out_features, bias, **kwargs)
        self._add_quantizers()


class _SparseLinear(Projection, nn.Linear):
    """The base of `SLinear` and `QSLinear`, which gives them their `sparse_ratio`."""

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        sparse_ratio: float | str = 0.0,
        **kwargs: Any,
    ):
        nn.Linear.__init__(self, in_features, out_features, bias, **kwargs)
        self._add_quantizers()
        self.sparse_ratio = sparse_ratio

    @property
    def sparse_ratio(self) -> float | str:
        """The share of each token's inputs that is zeroed, or a pattern such as "2:4"."""
        return self.spec.sparsity

    @sparse_ratio.setter
    def sparse_ratio(self, value: float | str) -> None:
        self.configure(replace(self.spec, sparsity=value, threshold=0.0), self.follows)


class SLinear(_SparseLinear):
    """An `nn.Linear` that zeroes the `int(sparse_ratio * in_features)` smallest inputs of each
    token."""


class QSLinear(_SparseLinear, QLinear):
    """A `QLinear` that zeroes inputs as `SLinear` does, before it quantizes them."""


class QConv1D(Projection):
    """Replaces transformers' `Conv1D`, which is a linear layer whose weight is [in, out]."""

    def matrix(self) -> Tensor:
        return self.weight.t()

    def from_matrices(self, matrices: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
        return matrices[0].T
