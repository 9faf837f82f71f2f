"""`Quantizer`: the settings and state that go with one weight matrix."""

from collections.abc import Callable, Hashable
from typing import Any, Self

import torch
from torch import Tensor, nn

from qat.layers import core, low_bit
from qat.layers.adapter import Adapter
from qat.layers.cache import SharedInput, WeightCache
from qat.layers.core import Operand
from qat.layers.products import MATMUL, Convolution, Matmul
from qat.layers.ranges import Observer
from qat.layers.sources import source_of
from qat.layers.sparsity import sparsify
from qat.layers.spec import LayerSpec
from qat.qtypes import PackedTensor, pack
from qat.qtypes.hadamard import rotate_channels
from qat.qtypes.ops import detached, matrix_ranges, straight_through, tensor_range


class Quantizer(Observer):
    """Runs one product of a layer as its `LayerSpec` says. Training, evaluation and export all
    take the quantized weight from here."""

    RANGES = ("input_range", "output_range", "weight_range", "block_ranges")
    input_range: Tensor | None
    output_range: Tensor | None
    weight_range: Tensor | None
    block_ranges: Tensor | None
    low_bit = False
    """Whether the forward product runs on real low-bit operands, where the device can."""

    def __init__(self) -> None:
        super().__init__()
        self.spec = LayerSpec()
        self.fastforward = False
        # The layers, this one's included, whose weights share one tensor scale.
        self.peers: tuple[Any, ...] = ()
        self.shared_input: SharedInput | None = None
        # Maps (weight, block ranges) to what is quantized in their place, while it trains.
        self.adapter: Adapter | None = None
        # The packed weight, in a layer that holds nothing else.
        self.stored: nn.Module | None = None
        self.cache = WeightCache()
        # The methods that have fitted this weight to its format, by name.
        self.history: tuple[str, ...] = ()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"history": (), **state})  # the first release kept none

    @property
    def input_treatment(self) -> Hashable:
        """Equal for layers that do the same to their input."""
        return self.spec.input, self.spec.sparsity, self.spec.threshold, self.spec.rotation

    def configure(self, spec: LayerSpec) -> None:
        """Take a new spec, and forget the ranges that were found for another."""
        old, self.spec = self.spec, spec
        if (old.weight, old.rotation) != (spec.weight, spec.rotation):
            self.weight_range = self.block_ranges = None
            self.history = ()
        if (old.input, old.rotation) != (spec.input, spec.rotation):
            self.input_range = None
        self.low_bit = self.low_bit and (old.weight, old.input) == (spec.weight, spec.input)
        if old.output != spec.output:
            self.output_range = None
        for quantizer in (self, *(peer.quantizer for peer in self.peers)):
            quantizer.cache.clear()

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        product: Matmul = MATMUL,
        slot: int | None = 0,
    ) -> Tensor:
        """`slot` tells apart the matrices of a stack, such as experts, each with its own ranges.
        None stands for the whole stack."""
        spec, device = self.spec, "cpu" if x.is_cpu else x.device.type
        x_dtype, w_dtype = x.dtype, weight.dtype
        if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
            x_dtype = w_dtype = torch.get_autocast_dtype(device)
        source = source_of(x) if x.requires_grad and not spec.changes_input else None
        flat = type(product) is Matmul and self._needs_matrix(x)

        if self.shared_input is not None and self._may_share():
            how, frozen = (self.input_treatment, x_dtype, flat), self._buffers["input_range"]
            x_operand = self.shared_input.get(
                x, how, frozen, lambda: self.input_operand(x, x_dtype, product, flat)
            )
        else:
            x_operand = self.input_operand(x, x_dtype, product, flat)
        w_operand = self.weight_operand(weight, w_dtype, product, slot)
        keep = self.fastforward or self.stored is not None
        real = None
        if not weight.numel() and self.stored is not None:
            real = self.stored.product()  # type: ignore[operator]
        elif self.low_bit and product is MATMUL and spec.weight is not None:
            cached = w_operand.value is w_operand.quantized
            latent = w_operand._replace(value=self.latent(weight)[0]) if cached else w_operand
            real = low_bit.product_for(x_operand, latent, spec)
        y = core.multiply(x_operand, w_operand, bias, spec, product, keep, source, real)

        if spec.output is not None:
            whole = self.activation_range("output_range", y, spec.output)
            y = straight_through(y, core.cast_activation(y, spec.output, product, y.dtype, whole))
        return y.reshape(*x.shape[:-1], y.shape[-1]) if flat else y

    def input_operand(
        self, x: Tensor, dtype: torch.dtype, product: Matmul = MATMUL, flat: bool = True
    ) -> Operand:
        spec = self.spec
        if flat:
            x = x.flatten(0, -2) if x.ndim > 1 else x[None]
        if spec.changes_input and not isinstance(product, Convolution):
            x = rotate_channels(sparsify(x, spec), spec.rotation)
        whole = self.activation_range("input_range", x, spec.input)
        return Operand(x, core.cast_activation(x, spec.input, product, dtype, whole), whole)

    def weight_operand(
        self, weight: Tensor, dtype: torch.dtype, product: Matmul = MATMUL, slot: int | None = 0
    ) -> Operand:
        qtype = self.spec.weight
        if self.stored is not None:
            return Operand(weight, weight.to(dtype))
        fresh = not self.fastforward or qtype is None or qtype.format.stochastic
        if fresh or torch.compiler.is_compiling():
            return self._round_weight(weight, dtype, product, slot)

        ranges = self._buffers  # a module's attributes are slow to look up, for one token
        others = [r for r in (ranges["weight_range"], ranges["block_ranges"]) if r is not None]
        if ranges["weight_range"] is None:
            others += [w for w in map(_weight_of, self.peers) if w is not weight]
        if self.adapter is not None:
            others += self.adapter.parameters()

        def make() -> Operand:
            made = self._round_weight(weight, dtype, product, slot)
            return made._replace(value=made.quantized)

        cached = self.cache.get(slot, weight, others, dtype, make)
        return cached._replace(value=self.latent(weight)[0]) if torch.is_grad_enabled() else cached

    def latent(self, weight: Tensor, slot: int | None = 0) -> tuple[Tensor, Tensor | None]:
        """The float values that are rounded, and their blocks' ranges if those are state."""
        compact = getattr(self.adapter, "compact", None)
        weight = rotate_channels(weight, self.spec.rotation) if compact is None else compact()
        if self.adapter is None:
            return weight, _part(self.block_ranges, slot, 4)
        adapted: tuple[Tensor, Tensor | None] = self.adapter(weight, self.block_ranges)
        return adapted

    def round(self, latent: Tensor) -> Tensor:
        """A latent matrix on the grid of the current scales."""
        whole = self.tensor_amax(latent)
        return core.cast_weight(
            latent, self.spec.weight, MATMUL, latent.dtype, whole, self.block_ranges
        )

    def tensor_amax(self, latent: Tensor, slot: int | None = 0) -> Tensor | None:
        """The range behind the weight's tensor scale, if its format has one."""
        qtype = self.spec.weight
        if qtype is None or not qtype.format.has_tensor_scale:
            return None
        if self.weight_range is not None:
            return _part(self.weight_range, slot, 1)
        whole = tensor_range(latent, qtype) if slot is not None else matrix_ranges(latent, qtype)
        for peer in self.peers:
            other = peer.quantizer
            if other is not self and other.spec.weight is not None:
                if other.spec.weight.desc != qtype.desc:
                    continue
                theirs = other.latent(detached(peer.matrix()))[0]
                whole = torch.maximum(whole, tensor_range(theirs, qtype))
        return whole

    @torch.no_grad()
    def pack(self, weight: Tensor, product: Matmul = MATMUL, slot: int | None = 0) -> PackedTensor:
        """The codes and scales of the very weight that `forward` multiplies by."""
        qtype = self.spec.weight
        assert qtype is not None
        value, blocks = self.latent(weight, slot)
        matrices = product.to_matrices(value, qtype)
        return pack(matrices, qtype, whole_range=self.tensor_amax(value, slot), block_ranges=blocks)

    def _round_weight(
        self, weight: Tensor, dtype: torch.dtype, product: Matmul, slot: int | None
    ) -> Operand:
        value, blocks = self.latent(weight, slot)
        whole = self.tensor_amax(value, slot)
        rounded = core.cast_weight(value, self.spec.weight, product, dtype, whole, blocks)
        return Operand(value, rounded, whole, blocks)

    def _needs_matrix(self, x: Tensor) -> bool:
        """Whether the tokens must be put on one axis, which for a single token costs as much as
        rounding it. Backward needs that, and so do blocks that span tokens."""
        if (
            torch.is_grad_enabled()
            or self.low_bit
            or type(x) is not Tensor
            or x.ndim != 3
            or not x.is_contiguous()
        ):
            return True
        qtype = self.spec.input
        return self.spec.output is not None or (qtype is not None and qtype.format.block[0] > 1)

    def _may_share(self) -> bool:
        if self.observed is not None or torch.compiler.is_compiling():
            return False  # the compiler finds common work itself
        return self.spec.input is None or not self.spec.input.format.stochastic

    def adopt_ranges(
        self, state: dict[str, Tensor], prefix: str, like: Tensor, whole: bool
    ) -> None:
        super().adopt_ranges(state, prefix, like, whole)
        self.history = () if whole else self.history  # it was that of other weights

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.cache.clear()
        return super()._apply(fn, recurse)

    def extra_repr(self) -> str:
        return str(self.spec)


def _part(ranges: Tensor | None, slot: int | None, ndim: int) -> Tensor | None:
    """The ranges of a stack of matrices have one more axis than the `ndim` of a single one's."""
    return ranges if ranges is None or slot is None or ranges.ndim <= ndim else ranges[slot]


def _weight_of(layer: Any) -> Tensor:
    weight: Tensor | None = layer._parameters.get("weight")
    return layer.weight if weight is None else weight
