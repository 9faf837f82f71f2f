"""A `Quantizer` holds the formats and the state that go with one weight parameter."""

from collections.abc import Callable, Hashable
from typing import Any, Self

import torch
from torch import Tensor, nn

from qat.layers import core, low_bit
from qat.layers.adapter import Adapter
from qat.layers.cache import SharedInput, WeightCache
from qat.layers.core import Operand
from qat.layers.products import MATMUL, Convolution, Matmul, flatten_tokens
from qat.layers.ranges import Observer
from qat.layers.scaled_mm import ScaledMatmul, encode
from qat.layers.sources import Source, source_of
from qat.layers.sparsity import sparsify
from qat.layers.spec import LayerSpec
from qat.qtypes import PackedTensor, pack
from qat.qtypes.hadamard import rotate_channels
from qat.qtypes.ops import detached, matrix_ranges, straight_through, tensor_range


class Quantizer(Observer):
    """Runs one product of a layer, with the operands rounded as its `LayerSpec` says.

    Training, evaluation and export all take the quantized weight from here, so they cannot
    disagree. The layer owns the weight, and passes it to each call.

    A parameter may be a stack of matrices, such as experts, each with its own ranges. The argument
    `slot` is then the index of the matrix that is passed, or None if it is the whole stack.
    """

    RANGES = ("input_range", "output_range", "weight_range", "block_ranges")
    # These three are the frozen amax behind each operand's tensor scale.
    input_range: Tensor | None
    output_range: Tensor | None
    weight_range: Tensor | None
    # These are the searched or learned ranges behind the scales of the weight's blocks.
    block_ranges: Tensor | None

    def __init__(self) -> None:
        super().__init__()
        self.spec = LayerSpec()
        # In fast-forward mode, the rounded weight is kept in `cache` until the weight changes.
        self.fastforward = False
        self.cache = WeightCache()
        # If set, the products run on real low-bit operands where the device can do that.
        self.low_bit = False
        # The weights of these layers, which include this one, share one tensor scale.
        self.peers: tuple[Any, ...] = ()
        # Layers that read the same input quantize it once, through this.
        self.shared_input: SharedInput | None = None
        # An adapter trains in place of the weight, and gives the values that are rounded.
        self.adapter: Adapter | None = None
        # A packed layer holds its weight here, as a `PackedWeight`, and nowhere else.
        self.stored: nn.Module | None = None
        # These are the names of the methods that have fitted the weight to its format.
        self.history: tuple[str, ...] = ()

    @property
    def input_treatment(self) -> Hashable:
        """A key that is equal for layers that do the same to their input."""
        return self.spec.input, self.spec.sparsity, self.spec.threshold, self.spec.rotation

    def configure(self, spec: LayerSpec) -> None:
        """Take a new spec, and forget the state that was found for other formats."""
        old = self.spec
        self.spec = spec
        weight_changed = spec.weight != old.weight
        input_changed = spec.input != old.input
        rotation_changed = spec.rotation != old.rotation
        if weight_changed or rotation_changed:
            self.weight_range = None
            self.block_ranges = None
            self.history = ()
        if input_changed or rotation_changed:
            self.input_range = None
        if weight_changed or input_changed:
            self.low_bit = False
        if spec.output != old.output:
            self.output_range = None
        self.cache.clear()
        for peer in self.peers:
            peer.quantizer.cache.clear()

    def forward(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        product: Matmul = MATMUL,
        slot: int | None = 0,
    ) -> Tensor:
        """Round `x` and `weight`, multiply them, and round the output if it has a format."""
        spec = self.spec
        x_dtype, weight_dtype = _operand_dtypes(x, weight)
        is_linear = type(product) is Matmul
        source = None
        if x.requires_grad and not spec.changes_input:
            source = source_of(x)

        real = None
        if self.low_bit and product is MATMUL and self.stored is None and x.numel() > 0:
            real = low_bit.products_for(spec, x.device, x_dtype)
        if real is not None:
            y = self._multiply_low_bit(x, weight, bias, x_dtype, real, source)
        else:
            y = core.multiply(
                self._shared_input_operand(x, x_dtype, product, is_linear),
                self.weight_operand(weight, weight_dtype, product, slot),
                bias,
                spec,
                product,
                keep_quantized=self.fastforward or self.stored is not None,
                source=source,
                forward_product=self._product_on_codes(weight),
            )

        if spec.output is not None:
            amax = self.activation_range("output_range", y, spec.output)
            y = straight_through(y, core.cast_activation(y, spec.output, product, y.dtype, amax))
        if is_linear:
            y = y.reshape(*x.shape[:-1], y.shape[-1])
        return y

    def input_operand(
        self, x: Tensor, dtype: torch.dtype, product: Matmul = MATMUL, flat: bool = True
    ) -> Operand:
        """Sparsify, rotate and round the input. With `flat`, its tokens are put on one axis."""
        x, amax = self._input_to_round(x, product, flat)
        return Operand(x, core.cast_activation(x, self.spec.input, product, dtype, amax), amax)

    def weight_operand(
        self, weight: Tensor, dtype: torch.dtype, product: Matmul = MATMUL, slot: int | None = 0
    ) -> Operand:
        """Round the weight, or in fast-forward mode take it from the cache.

        Under an adapter, the operand's `value` may be rounded too. `latent` gives the float values.
        """
        if self.stored is not None:  # the layer has unpacked it for this call
            return Operand(weight, weight.to(dtype))
        if not self._may_cache_weight():
            return self._round_weight(weight, dtype, product, slot)

        def round_for_cache() -> Operand:
            # The latent values may be a copy of the weight, which the cache must not keep alive.
            operand = self._round_weight(weight, dtype, product, slot)
            return operand._replace(value=operand.quantized, source=None)

        operand = self.cache.get(slot, weight, self._dependencies(weight), dtype, round_for_cache)
        if not torch.is_grad_enabled():
            return operand
        if self.adapter is not None and self._adapter_rounds(weight, product):
            value = self.adapter.straight_through(self._rotated(weight), operand.quantized)
        else:
            value, _ = self.latent(weight)
        return operand._replace(value=value)

    def latent(self, weight: Tensor, slot: int | None = 0) -> tuple[Tensor, Tensor | None]:
        """Return the float values that are rounded, and their blocks' ranges if those are state.

        The values are the weight after the spec's rotation and the adapter.
        """
        latent = self._rotated(weight)
        if self.adapter is None:
            return latent, _ranges_of_slot(self.block_ranges, slot, matrix_ndim=4)
        return self.adapter(latent, self.block_ranges)

    def round(self, latent: Tensor) -> Tensor:
        """Round a latent matrix to the grid of the current scales."""
        amax = self.tensor_amax(latent)
        return core.cast_weight(
            latent, self.spec.weight, MATMUL, latent.dtype, amax, self.block_ranges
        )

    def tensor_amax(self, latent: Tensor, slot: int | None = 0) -> Tensor | None:
        """Return the amax behind the weight's tensor scale, or None if its format has none.

        Unless it is frozen, it is the largest of this weight's and of its peers' in that format.
        """
        qtype = self.spec.weight
        if qtype is None or not qtype.format.has_tensor_scale:
            return None
        if self.weight_range is not None:
            return _ranges_of_slot(self.weight_range, slot, matrix_ndim=1)

        amax = matrix_ranges(latent, qtype) if slot is None else tensor_range(latent, qtype)
        for peer in self.peers:
            peer_qtype = peer.quantizer.spec.weight
            if peer.quantizer is self or peer_qtype is None or peer_qtype.desc != qtype.desc:
                continue
            peer_latent, _ = peer.quantizer.latent(detached(peer.matrix()))
            amax = torch.maximum(amax, tensor_range(peer_latent, qtype))
        return amax

    @torch.no_grad()
    def pack(self, weight: Tensor, product: Matmul = MATMUL, slot: int | None = 0) -> PackedTensor:
        """Return the codes and scales of the very weight that `forward` multiplies by."""
        qtype = self.spec.weight
        assert qtype is not None
        latent, block_ranges = self.latent(weight, slot)
        amax = self.tensor_amax(latent, slot)
        matrices = product.to_matrices(latent, qtype)
        return pack(matrices, qtype, whole_range=amax, block_ranges=block_ranges)

    def prepare_to_load(
        self, state: dict[str, Tensor], prefix: str, weight: Tensor, replaces_weight: bool
    ) -> None:
        super().prepare_to_load(state, prefix, weight, replaces_weight)
        if replaces_weight:
            self.history = ()  # it described the weight that is being replaced

    def extra_repr(self) -> str:
        return str(self.spec)

    def _rotated(self, weight: Tensor) -> Tensor:
        if hasattr(self.adapter, "compact"):  # the adapter holds the weight, and rotates it
            return weight
        return rotate_channels(weight, self.spec.rotation)

    def _input_to_round(
        self, x: Tensor, product: Matmul, flat: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Return the input after sparsity and rotation, and the amax behind its tensor scale."""
        spec = self.spec
        if flat:
            x = flatten_tokens(x)
        if spec.changes_input and not isinstance(product, Convolution):
            x = rotate_channels(sparsify(x, spec), spec.rotation)
        return x, self.activation_range("input_range", x, spec.input)

    def _shared_input_operand(
        self, x: Tensor, dtype: torch.dtype, product: Matmul, flat: bool
    ) -> Operand:
        return self._shared(x, (dtype, flat), lambda: self.input_operand(x, dtype, product, flat))

    def _shared(self, x: Tensor, form: Hashable, quantize: Callable[[], Operand]) -> Operand:
        """Return `quantize()`, or a sibling layer's operand for the same `x` in the same `form`."""
        if self.shared_input is None or not self._may_share_input():
            return quantize()
        return self.shared_input.get(x, (self.input_treatment, form), self.input_range, quantize)

    def _may_share_input(self) -> bool:
        if self.observed is not None:  # during calibration, each layer must see its input
            return False
        if torch.compiler.is_compiling():  # the compiler finds common work itself
            return False
        return self.spec.input is None or not self.spec.input.format.stochastic

    def _may_cache_weight(self) -> bool:
        if not self.fastforward or torch.compiler.is_compiling():
            return False
        return self.spec.weight is not None and not self.spec.weight.format.stochastic

    def _dependencies(self, weight: Tensor) -> list[Tensor]:
        """Return the tensors beside `weight` that its rounding depends on."""
        tensors = [self.weight_range, self.block_ranges]
        if self.weight_range is None:  # then the tensor scale is measured on the peers too
            tensors.extend(peer.weight for peer in self.peers)
        if self.adapter is not None:
            tensors.extend(self.adapter.parameters())
        return [tensor for tensor in tensors if tensor is not None and tensor is not weight]

    def _round_weight(
        self, weight: Tensor, dtype: torch.dtype, product: Matmul, slot: int | None
    ) -> Operand:
        if self.adapter is not None and self._adapter_rounds(weight, product):
            qtype, amax = self.spec.weight, self.tensor_amax(weight, slot)
            return self.adapter.rounded(
                self._rotated(weight), qtype, amax, self.block_ranges, dtype
            )
        latent, block_ranges = self.latent(weight, slot)
        amax = self.tensor_amax(latent, slot)
        rounded = core.cast_weight(latent, self.spec.weight, product, dtype, amax, block_ranges)
        return Operand(latent, rounded, amax, block_ranges)

    def _adapter_rounds(self, weight: Tensor, product: Matmul) -> bool:
        """Return whether the adapter rounds the weight itself, as nothing needs it in float."""
        if self.adapter is None or product is not MATMUL or self.spec.dx_weight is not None:
            return False
        qtype = self.spec.weight
        if qtype is not None:
            measures_amax = qtype.format.has_tensor_scale and self.weight_range is None
            if measures_amax or qtype.format.stochastic:
                return False
        return self.adapter.can_round(weight)

    def _multiply_low_bit(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtype: torch.dtype,
        real: low_bit.LowBitProducts,
        source: Source | None,
    ) -> Tensor:
        """Multiply the codes of `x` and `weight`, with no simulated operands beside them."""
        nothing = x.new_empty(0, dtype=dtype)

        def encode_input() -> Operand:
            tokens, amax = self._input_to_round(x, MATMUL, flat=True)
            return Operand(tokens, nothing, amax, encoded=encode(tokens, real.y.left, 1, amax))

        x_operand = self._shared(x, (dtype, real.y.left), encode_input)
        assert x_operand.encoded is not None
        latent, block_ranges = self.latent(weight)
        amax = self.tensor_amax(latent)
        encoded_weight = encode(latent, real.y.right, 1, amax, block_ranges)
        return core.multiply(
            x_operand,
            Operand(latent, nothing, amax, block_ranges),
            bias,
            self.spec,
            MATMUL,
            source=source,
            forward_product=ScaledMatmul(x_operand.encoded, encoded_weight),
            low_bit=real,
        )

    def _product_on_codes(self, weight: Tensor) -> Matmul | None:
        """Return a forward product that reads the packed weight, if the layer left it packed."""
        if self.stored is not None and weight.numel() == 0:
            return self.stored.product()  # type: ignore[operator]
        return None

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        self.cache.clear()  # the model is being moved or cast
        return super()._apply(fn, recurse)


def _operand_dtypes(x: Tensor, weight: Tensor) -> tuple[torch.dtype, torch.dtype]:
    """Return the dtypes in which `x` and `weight` are multiplied: autocast's, or their own."""
    device = x.device.type
    if device != "meta" and torch.is_autocast_enabled(device) and x.dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
        return dtype, dtype
    return x.dtype, weight.dtype


def _ranges_of_slot(ranges: Tensor | None, slot: int | None, matrix_ndim: int) -> Tensor | None:
    """Return one matrix's ranges. A stack's have one more axis than the `matrix_ndim` of those."""
    if ranges is None or slot is None or ranges.ndim <= matrix_ndim:
        return ranges
    return ranges[slot]
