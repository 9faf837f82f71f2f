"""The table of formats. A new format is a new row."""

from dataclasses import dataclass, replace

from qat.qtypes import elements as el
from qat.qtypes import rules, two_level
from qat.qtypes.elements import Element, Grid
from qat.qtypes.scales import ScaleRule

_UNSCALED, _ABS_MAX = rules.Unscaled(), rules.AbsMax()


@dataclass(frozen=True)
class Format:
    """Everything that the quantizer needs to know."""

    element: Element | None  # None leaves values unchanged
    rule: ScaleRule = _UNSCALED
    span: str = "block"  # what shares a scale: "block", "row", "tensor", or "element" (no scale)
    block: tuple[int, int] = (1, 1)  # (across, along) the caller's axis
    divisor: float = 1.0  # where the block's range lands on the element's grid
    scale_bits: int = 8
    scale_type: str = "fp32"  # what a float scale is rounded to
    exponent_rule: str = "floor"  # of a power of two: floor, ceil, even, nearest or rceil
    tensor_top: float = 0.0  # NVFP4: where the tensor's range lands; 0 for no tensor scale
    four_over_six: bool = False
    stochastic: bool = False
    scale_element: Element = el.E4M3  # what a minifloat scale is rounded to
    lowest_exponent: int | None = None  # of a power of two, if its range is not centred on 1
    inner: "Format | None" = None  # of the small blocks, in a format of two levels

    def __hash__(self) -> int:
        """Of a few fields only, since the kernels look a format up at every call."""
        return hash((self.block, self.divisor))

    @property
    def elementwise(self) -> bool:
        """Whether a value's result is independent of its neighbours, given the tensor's range."""
        return self.span in ("element", "tensor")

    @property
    def has_tensor_scale(self) -> bool:
        return self.span == "tensor" or self.tensor_top > 0


def microscaled(element: Element, block: int = 32, scale_bits: int = 8) -> Format:
    return Format(element, rules.PowerOfTwo(), block=(1, block), scale_bits=scale_bits)


def with_minifloat_scale(fmt: Format, scale: Element, tensor_scale: bool) -> Format:
    top = fmt.divisor * scale.highest if tensor_scale else 0.0
    scales = {"scale_element": scale, "scale_bits": scale.bits, "scale_type": "fp32"}
    return replace(fmt, rule=rules.Nvfp4(), tensor_top=top, **scales)  # type: ignore[arg-type]


def two_levels(inner: Format, count: int, scale_bits: int) -> Format:
    """`count` blocks go together, and each keeps `scale_bits` of its own."""
    powers = isinstance(inner.rule, rules.PowerOfTwo)
    rule = two_level.SharedExponent() if powers else two_level.SuperBlock()
    block = 1, count * inner.block[1]
    return Format(inner.element, rule, block=block, scale_bits=scale_bits, inner=inner)


def _per_row(element: Element, divisor: float, rule: ScaleRule = _ABS_MAX) -> Format:
    return Format(element, rule, "row", divisor=divisor)


def _ggml(element: Element, divisor: float, block: int = 32) -> Format:
    return Format(element, rules.Ggml(), block=(1, block), divisor=divisor, scale_type="fp16")


def _affine(bits: int, block: int = 32, scale_type: str = "fp32") -> Format:
    element = el.unsigned(bits)
    return Format(
        element, rules.Affine(), "block", (1, block), element.highest, scale_type=scale_type
    )


FORMATS: dict[str, Format] = {
    "mxfp4": microscaled(el.E2M1),
    "mxfp6e2m3": microscaled(el.minifloat(2, 3)),
    "mxfp6e3m2": microscaled(el.minifloat(3, 2)),
    "mxfp8e4m3": microscaled(el.E4M3),
    "mxfp8e5m2": microscaled(el.E5M2),
    "mxint8": microscaled(el.MXINT8),
    "nvfp4": Format(el.E2M1, rules.Nvfp4(), block=(1, 16), divisor=6, tensor_top=6 * 448),
    "nvf4": Format(el.E2M1, rules.Nvfp4(), block=(1, 16), divisor=6),
    **{
        "hif4" if n == 4 else f"hifx{n}": Format(
            el.hifloat(n), rules.HiFloat(), block=(1, 64), scale_bits=8 + 8 + 16
        )
        for n in range(2, 6)
    },
    # A scale, if asked for, maps the range to 15: the top of HiFloat8's most precise binades.
    "hif8": Format(el.HIF8, span="element", divisor=15),
    **{f"int{n}": _per_row(el.integer(n), 2 ** (n - 1) - 0.5) for n in range(2, 9)},
    **{f"uint{n}": _per_row(el.integer(n), 2**n - 1, rules.MinMax()) for n in range(2, 9)},
    "int1": _per_row(el.listing((-1, 1)), 1, rules.AbsMean()),
    "int8sym": _per_row(el.integer(8, symmetric=True), 127),
    "ternary": _per_row(el.integer(2, symmetric=True), 1, rules.AbsMean()),
    "fp8e4m3": _per_row(el.E4M3, el.E4M3.highest),
    "fp8e5m2": _per_row(el.E5M2, el.E5M2.highest),
    "nf4": Format(el.NF4, _ABS_MAX, block=(1, 64), scale_type="bf16"),
    **{
        f"nf{n}": Format(el.normal_float(n), _ABS_MAX, block=(1, 64), scale_type="bf16")
        for n in (2, 3)
    },
    "q4_0": _ggml(el.integer(4, grid=Grid.UP), -8),
    "q5_0": _ggml(el.integer(5, grid=Grid.UP), -16),
    "q4_1": _affine(4, scale_type="fp16"),
    "q5_1": _affine(5, scale_type="fp16"),
    "iq4_nl": _ggml(el.IQ4, -127),
    "iq4_xs": two_levels(_ggml(el.IQ4, -127), 8, 6),
    "q2_k": two_levels(_affine(2, 16), 16, 4),
    "q3_k": two_levels(_ggml(el.integer(3), -4, 16), 16, 6),
    "q4_k": two_levels(_affine(4), 8, 6),
    "q5_k": two_levels(_affine(5), 8, 6),
    "q6_k": two_levels(_ggml(el.integer(6), -32, 16), 16, 8),
    "q8_0": _ggml(el.integer(8, symmetric=True, grid=Grid.AWAY), 127),
    "bf16": Format(el.BF16, span="element"),
    "fp16": Format(el.FP16, span="element"),
    "none": Format(None, span="element"),
}

ALIASES = {"mxfp8": "mxfp8e4m3", "hifx4": "hif4", "fp8": "fp8e4m3", "fp32": "none"}


DEFINITIONS: dict[str, dict[str, object]] = {}
"""The arguments behind the rows that `register_format` has added."""
