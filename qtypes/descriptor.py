"""`QType`, and the grammar of descriptors such as `nvfp4:16x16:sr`."""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache

from qat.qtypes.elements import E2M1, E4M3, HIF8, Element, minifloat, scale_float
from qat.qtypes.rules import SCALE_TYPES, AbsMax, Nvfp4, PowerOfTwo
from qat.qtypes.table import (
    ALIASES,
    DEFINITIONS,
    FORMATS,
    Format,
    microscaled,
    two_levels,
    with_minifloat_scale,
)

MAX_BLOCK = 65536
MAX_LENGTH = 100

_GENERIC = re.compile(r"e([0-9]+)m([0-9]+)k([0-9]+)b([0-9]+)(c?)", re.IGNORECASE)
_TWO_LEVELS = re.compile(
    r"e([0-9]+)m([0-9]+)K([0-9]+)k([0-9]+)B([0-9]+)b([0-9]+)([Cc]?)(?:off([0-9]+))?"
)
MINIFLOAT = re.compile(r"e([0-9]+)m([0-9]+)")
_GROUPED = re.compile(r"(.+)g([0-9]+)")
_TILE = re.compile(r"([0-9]+)x([0-9]+)")
# Each option sets one aspect of a format. Canonical descriptors list the aspects in this order.
_OPTIONS = {
    "span": ("row", "tensor"),
    "scale rule": ("rceil", "ceil", "even", "4over6"),
    "scale type": tuple(SCALE_TYPES),
    "rounding": ("sr",),
}


@dataclass(frozen=True, init=False, repr=False)
class QType:
    """A number format, named by its descriptor. Spellings of one format compare equal."""

    desc: str
    """The canonical descriptor."""
    format: Format = field(compare=False)
    axis: int = field(default=-1, compare=False)
    """Where `fake_quantize` and `pack` run blocks by default. Layers choose for themselves."""

    def __init__(self, desc: "str | QType") -> None:
        if isinstance(desc, QType):
            desc = desc.desc
        if not isinstance(desc, str):
            raise ValueError(f"a format is a QType or a descriptor such as 'nvfp4', not {desc!r}")
        canonical, parsed = parse(desc)
        object.__setattr__(self, "desc", canonical)
        object.__setattr__(self, "format", parsed)

    def dim(self, axis: int) -> "QType":
        """A copy whose blocks run along `axis`."""
        turned = QType(self)
        object.__setattr__(turned, "axis", axis)
        return turned

    @property
    def bits(self) -> float:
        """Stored bits for each value, block scales included. Row and tensor scales count as 0."""
        fmt = self.format
        if fmt.element is None:
            return 32.0
        if fmt.span != "block":
            return float(fmt.element.bits)
        return fmt.element.bits + fmt.rule.bits(fmt) / (fmt.block[0] * fmt.block[1])

    def __str__(self) -> str:
        return self.desc

    def __repr__(self) -> str:
        return f"QType({self.desc!r})" + f".dim({self.axis})" * (self.axis != -1)

    def __reduce__(self) -> tuple[object, ...]:
        if (own := definitions([self])) or self.axis != -1:
            return _unpickled, (self.desc, own, self.axis)
        return QType, (self.desc,)


def definitions(qtypes: Iterable[QType]) -> dict[str, dict[str, object]]:
    """What `register_format` was told of these formats, to store beside their descriptors."""
    names = (qtype.desc.partition(":")[0] for qtype in qtypes)
    bases = (name if name in FORMATS else name.rpartition("g")[0] for name in names)
    return {name: DEFINITIONS[name] for name in bases if name in DEFINITIONS}


def _unpickled(desc: str, own: object, axis: int) -> QType:
    from qat.qtypes.custom import register_all

    register_all(own)
    return QType(desc).dim(axis)


@lru_cache(maxsize=1024)
def parse(desc: str) -> tuple[str, Format]:
    """The canonical spelling and the meaning of a descriptor."""
    if len(desc) > MAX_LENGTH:
        raise ValueError(f"a descriptor has at most {MAX_LENGTH} characters: {desc[:30]!r}...")
    name, *options = desc.strip().split(":")
    try:
        name, fmt = _parse_name(name)
        chosen = _by_aspect([option.lower() for option in options])
        spelled = [name]
        for aspect in _OPTIONS:
            if aspect in chosen:
                before, fmt = fmt, _apply(fmt, name, aspect, chosen[aspect])
                if fmt != before:
                    spelled.append(chosen[aspect])
    except ValueError as error:
        raise ValueError(f"bad format {desc!r}: {error}") from None
    return ":".join(spelled), fmt


def _parse_name(name: str) -> tuple[str, Format]:
    if generic := _GENERIC.fullmatch(name):
        e, m, k, b = map(int, generic.groups()[:4])
        if not 1 <= k <= 8:
            raise ValueError("e{E}m{M}k{K}b{B} needs E <= 7, 1 <= E + M <= 15 and 1 <= K <= 8")
        return f"e{e}m{m}k{k}b{b}{generic[5] or 'c'}", _generic(e, m, k, b, generic[5])
    if generic := _TWO_LEVELS.fullmatch(name):
        e, m, outer, k, count, b = map(int, generic.groups()[:6])
        off = None if generic[8] is None else int(generic[8])
        if outer > 8 or not 1 <= k <= 6 or (off or 0) > 127:
            raise ValueError("two levels need K <= 8, 1 <= k <= 6 and off <= 127")
        inner = replace(_generic(e, m, outer + k, b, generic[7]), lowest_exponent=off and -off)
        block_size(count * b)
        name = f"e{e}m{m}K{outer}k{k}B{count}b{b}{generic[7] or 'c'}"
        return name + f"off{off}" * (off is not None), two_levels(inner, count, k)

    name = name.lower()
    grouped = None if name in FORMATS else _GROUPED.fullmatch(name)
    base = grouped[1] if grouped else name
    base = ALIASES.get(base, base)
    if base not in FORMATS:
        known = [*FORMATS, *ALIASES, "int4g32", "int4g128", "uint4g128", "int3g64", "e2m1k8b32c"]
        raise ValueError(f"unknown name. {_closest(name, known)}")
    fmt = FORMATS[base]
    if not grouped:
        return base, fmt
    if not fmt.rule.is_free:
        raise ValueError(f"{base} takes no group size. Did you mean {base!r}?")
    size = block_size(int(grouped[2]))
    in_groups = replace(fmt, span="block", block=(1, size), scale_type="bf16")
    return (base if in_groups == fmt else f"{base}g{size}"), in_groups


def _generic(exponent: int, mantissa: int, scale_bits: int, block: int, carry: str) -> Format:
    fmt = microscaled(checked_minifloat(exponent, mantissa), block_size(block), scale_bits)
    return replace(fmt, exponent_rule="nearest") if carry == "C" else fmt


def checked_minifloat(exponent: int, mantissa: int) -> Element:
    if exponent > 7 or not 1 <= exponent + mantissa <= 15:
        raise ValueError("a minifloat needs E <= 7 and 1 <= E + M <= 15")
    return minifloat(exponent, mantissa)


def with_scale(fmt: Format, exponent: int, mantissa: int, tensor_scale: bool) -> Format:
    """Of a format whose scales follow the blocks' largest magnitudes. Without mantissa bits they
    are powers of two, chosen as in Microscaling."""
    element = fmt.element
    assert element is not None
    if not 2 <= exponent <= 8 - mantissa:
        raise ValueError("a scale e{E}m{M} needs E >= 2 and E + M <= 8")
    if isinstance(fmt.rule, PowerOfTwo):
        if not mantissa:
            return replace(fmt, scale_bits=exponent)
        fmt = Format(element, block=fmt.block, divisor=element.highest)
    if not mantissa:
        return replace(microscaled(element, 1, exponent), block=fmt.block)
    return with_minifloat_scale(fmt, scale_float(exponent, mantissa), tensor_scale)


def _by_aspect(options: list[str]) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for option in options:
        aspect = next((a for a, names in _OPTIONS.items() if option in names), None)
        if tile := _TILE.fullmatch(option):
            aspect, option = "span", f"{int(tile[1])}x{int(tile[2])}"
        if option == "fp8" or MINIFLOAT.fullmatch(option):
            aspect, option = "scale type", option.replace("fp8", "e4m3")
        if aspect is None:
            known = [name for names in _OPTIONS.values() for name in names] + ["16x16", "e4m3"]
            raise ValueError(f"unknown option {option!r}. {_closest(option, known)}")
        if aspect in chosen:
            raise ValueError(f":{chosen[aspect]} and :{option} both set the {aspect}; keep one")
        chosen[aspect] = option
    return chosen


def _apply(fmt: Format, name: str, aspect: str, option: str) -> Format:
    free = fmt.rule.is_free
    ungrouped = free and not _GROUPED.fullmatch(name)
    if option in _OPTIONS["span"]:
        if ungrouped or fmt.element == HIF8:
            rule = fmt.rule if free else AbsMax()
            return replace(fmt, rule=rule, span=option, block=(1, 1), scale_type="fp32")
    elif aspect == "span":
        if ungrouped or fmt.rule.takes_tiles:
            across, along = (block_size(int(n)) for n in option.split("x"))
            block_size(across * along)
            return replace(fmt, span="block", block=(across, along), scale_type="fp32")
    elif option == "4over6":
        if fmt.tensor_top and (fmt.element, fmt.scale_element) == (E2M1, E4M3):
            return replace(fmt, four_over_six=True, tensor_top=6 * 256)
    elif aspect == "scale rule":
        if isinstance(fmt.rule, PowerOfTwo) and fmt.exponent_rule == "floor":
            return replace(fmt, exponent_rule=option)
    elif scale := MINIFLOAT.fullmatch(option):
        plain = type(fmt.rule) in (AbsMax, Nvfp4, PowerOfTwo) and not fmt.four_over_six
        if plain and fmt.span == "block" and fmt.exponent_rule == "floor":
            tensor_scale = bool(fmt.tensor_top) or not isinstance(fmt.rule, Nvfp4)
            return with_scale(fmt, int(scale[1]), int(scale[2]), tensor_scale)
    elif aspect == "scale type":
        if free:
            return replace(fmt, scale_type=option)
    elif fmt.element is not None:
        return replace(fmt, stochastic=True)
    raise ValueError(f":{option} does not apply to {name}. Did you mean {name!r}?")


def block_size(size: int) -> int:
    if not 1 <= size <= MAX_BLOCK:
        raise ValueError(f"a block holds from 1 to {MAX_BLOCK} values, not {size}")
    return size


def _closest(word: str, known: list[str]) -> str:
    return f"Closest: {', '.join(difflib.get_close_matches(word, known, n=3, cutoff=0))}"
