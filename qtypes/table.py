"""`Format`, and the table of the named formats. A new format is a new row."""

from dataclasses import dataclass, replace

from qat.qtypes import elements as el
from qat.qtypes import rules, two_level
from qat.qtypes.elements import Element, Grid
from qat.qtypes.scales import ScaleRule

_UNSCALED = rules.Unscaled()
_ABS_MAX = rules.AbsMax()


@dataclass(frozen=True)
class Format:
    """Everything that the quantizer needs to know about a number format."""

    element: Element | None
    """The values that a code can take. With None, values are left unchanged."""
    rule: ScaleRule = _UNSCALED
    """How a block's scale follows from its values."""
    span: str = "block"
    """What shares a scale: a "block", a "row" or the "tensor". With "element" there is no scale."""
    block: tuple[int, int] = (1, 1)
    """The size of a block (across, along) the caller's axis."""
    divisor: float = 1.0
    """The point on the element's grid to which the block's range is mapped."""
    scale_bits: int = 8
    """The bits of a scale that is stored as a code. With two levels, they are a sub-block's."""
    scale_type: str = "fp32"
    """The type to which a float scale is rounded."""
    exponent_rule: str = "floor"
    """How a power-of-two scale is rounded: floor, ceil, even, nearest or rceil."""
    tensor_top: float = 0.0
    """The value to which NVFP4's global scale maps the tensor's amax, or 0 for no global scale."""
    four_over_six: bool = False
    """Whether a block's amax is mapped to 4 instead of 6 where that gives less error."""
    positive_scales: bool = False
    """Whether the search for scales keeps to positive ones."""
    stochastic: bool = False
    """Whether elements are rounded stochastically."""
    scale_element: Element = el.E4M3
    """The element to which a minifloat scale is rounded."""
    lowest_exponent: int | None = None
    """The lowest exponent of a power-of-two scale, if its exponents are not centred on 0."""
    inner: "Format | None" = None
    """The format of the sub-blocks, if there are two levels of scales."""

    def __hash__(self) -> int:
        """Hash only a few fields, since the kernels look a format up at every call."""
        return hash((self.block, self.divisor))

    @property
    def elementwise(self) -> bool:
        """Whether a value's result is independent of its neighbours, given the tensor's range."""
        return self.span in ("element", "tensor")

    @property
    def has_tensor_scale(self) -> bool:
        """Whether quantizing needs the range of the entire tensor."""
        return self.span == "tensor" or self.tensor_top > 0


def microscaled(element: Element, block: int = 32, scale_bits: int = 8) -> Format:
    """Return an OCP Microscaling format, in which each block has a power-of-two scale."""
    return Format(element, rules.PowerOfTwo(), block=(1, block), scale_bits=scale_bits)


def with_minifloat_scale(fmt: Format, scale: Element, tensor_scale: bool) -> Format:
    """Return `fmt` with block scales of the minifloat `scale`, and a global scale if asked."""
    tensor_top = 0.0
    if tensor_scale:
        tensor_top = fmt.divisor * scale.highest
    return replace(
        fmt,
        rule=rules.Nvfp4(),
        tensor_top=tensor_top,
        scale_element=scale,
        scale_bits=scale.bits,
        scale_type="fp32",
    )


def two_levels(inner: Format, count: int, scale_bits: int) -> Format:
    """Return the format whose block is `count` blocks of `inner`, each with `scale_bits` bits."""
    rule: ScaleRule = two_level.SuperBlock()
    if isinstance(inner.rule, rules.PowerOfTwo):
        rule = two_level.SharedExponent()
    block = (1, count * inner.block[1])
    return Format(inner.element, rule, block=block, scale_bits=scale_bits, inner=inner)


def _per_row(element: Element, divisor: float, rule: ScaleRule = _ABS_MAX) -> Format:
    return Format(element, rule, span="row", divisor=divisor)


def _hifloat(bits: int) -> Format:
    scale_bits = 8 + 8 + 16  # the E6M2, and a doubling bit for each run of 8 and of 4
    return Format(el.hifloat(bits), rules.HiFloat(), block=(1, 64), scale_bits=scale_bits)


def _normal_float(element: Element) -> Format:
    return Format(element, _ABS_MAX, block=(1, 64), scale_type="bf16")


def _ggml(element: Element, divisor: float, block: int = 32) -> Format:
    return Format(element, rules.Ggml(), block=(1, block), divisor=divisor, scale_type="fp16")


def _affine(bits: int, block: int = 32, scale_type: str = "fp32") -> Format:
    element = el.unsigned(bits)
    return Format(
        element, rules.Affine(), block=(1, block), divisor=element.highest, scale_type=scale_type
    )


def _grouped_affine(bits: int) -> Format:
    return replace(_affine(bits, block=64, scale_type="bf16"), rule=rules.GroupedAffine())


FORMATS: dict[str, Format] = {
    "mxfp4": microscaled(el.E2M1),
    "mxfp6e2m3": microscaled(el.minifloat(2, 3)),
    "mxfp6e3m2": microscaled(el.minifloat(3, 2)),
    "mxfp8e4m3": microscaled(el.E4M3),
    "mxfp8e5m2": microscaled(el.E5M2),
    "mxint8": microscaled(el.MXINT8),
    "nvfp4": Format(el.E2M1, rules.Nvfp4(), block=(1, 16), divisor=6, tensor_top=6 * 448),
    "nvf4": Format(el.E2M1, rules.Nvfp4(), block=(1, 16), divisor=6),
    "hifx2": _hifloat(2),
    "hifx3": _hifloat(3),
    "hif4": _hifloat(4),
    "hifx5": _hifloat(5),
    # A scale, if asked for, maps the range to 15: the top of HiFloat8's most precise binades.
    "hif8": Format(el.HIF8, span="element", divisor=15),
    **{f"int{n}": _per_row(el.integer(n), 2 ** (n - 1) - 0.5) for n in range(2, 9)},
    # These store signed codes, with a zero point on the same grid.
    **{f"uint{n}": _per_row(el.integer(n), 2**n - 1, rules.MinMax()) for n in range(2, 9)},
    **{f"affine{n}": _grouped_affine(n) for n in (2, 3, 4, 5, 6, 8)},
    "int1": _per_row(el.from_levels((-1, 1)), 1, rules.AbsMean()),
    "int8sym": _per_row(el.integer(8, symmetric=True), 127),
    "ternary": _per_row(el.integer(2, symmetric=True), 1, rules.AbsMean()),
    "fp8e4m3": _per_row(el.E4M3, el.E4M3.highest),
    "fp8e5m2": _per_row(el.E5M2, el.E5M2.highest),
    "nf4": _normal_float(el.NF4),
    "nf2": _normal_float(el.normal_float(2)),
    "nf3": _normal_float(el.normal_float(3)),
    "q4_0": _ggml(el.integer(4, grid=Grid.UP), -8),
    "q5_0": _ggml(el.integer(5, grid=Grid.UP), -16),
    "q4_1": _affine(4, scale_type="fp16"),
    "q5_1": _affine(5, scale_type="fp16"),
    "iq4_nl": _ggml(el.IQ4, -127),
    "iq4_xs": two_levels(_ggml(el.IQ4, -127), count=8, scale_bits=6),
    "q2_k": two_levels(_affine(2, block=16), count=16, scale_bits=4),
    "q3_k": two_levels(_ggml(el.integer(3), -4, block=16), count=16, scale_bits=6),
    "q4_k": two_levels(_affine(4), count=8, scale_bits=6),
    "q5_k": two_levels(_affine(5), count=8, scale_bits=6),
    "q6_k": two_levels(_ggml(el.integer(6), -32, block=16), count=16, scale_bits=8),
    "q8_0": _ggml(el.integer(8, symmetric=True, grid=Grid.AWAY), 127),
    "bf16": Format(el.BF16, span="element"),
    "fp16": Format(el.FP16, span="element"),
    "none": Format(None, span="element"),
}

ALIASES = {"mxfp8": "mxfp8e4m3", "hifx4": "hif4", "fp8": "fp8e4m3", "fp32": "none"}

DEFINITIONS: dict[str, dict[str, object]] = {}
"""The arguments behind the rows that `register_format` has added."""
