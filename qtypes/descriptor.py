"""`QType`, and the grammar of descriptors such as `nvfp4:16x16:sr`.

A descriptor is a name, followed by options after colons. The name is a row of `table.FORMATS`,
perhaps with a group size (`int4g32`), or it spells out a generic format (`e2m1k8b32c`).
"""

import difflib
import re
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from functools import lru_cache

from qat.qtypes.elements import E2M1, E4M3, HIF8, Element, minifloat, scale_float
from qat.qtypes.rules import SCALE_TYPES, AbsMax, GroupedAffine, Nvfp4, PowerOfTwo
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

MINIFLOAT = re.compile(r"e(?P<exponent>[0-9]+)m(?P<mantissa>[0-9]+)")
# A generic name ends in "c" or nothing to round the shared exponent down, or in "C" to round it
# to the nearest.
_GENERIC = re.compile(
    MINIFLOAT.pattern + r"k(?P<scale_bits>[0-9]+)b(?P<block>[0-9]+)(?P<carry>c?)", re.IGNORECASE
)
_GENERIC_TWO_LEVELS = re.compile(
    MINIFLOAT.pattern
    + r"K(?P<outer_bits>[0-9]+)k(?P<scale_bits>[0-9]+)B(?P<count>[0-9]+)b(?P<block>[0-9]+)"
    + r"(?P<carry>[Cc]?)(?:off(?P<offset>[0-9]+))?"
)
_GROUPED = re.compile(r"(?P<base>.+)g(?P<size>[0-9]+)")
_TILE = re.compile(r"(?P<across>[0-9]+)x(?P<along>[0-9]+)")
# Each option sets one aspect of a format. Canonical descriptors list the aspects in this order.
_OPTIONS = {
    "span": ("row", "tensor"),
    "scale rule": ("rceil", "ceil", "even", "4over6"),
    "scale type": tuple(SCALE_TYPES),
    "scale sign": ("pos",),
    "rounding": ("sr",),
}


@dataclass(frozen=True, init=False, repr=False)
class QType:
    """A number format, named by its descriptor. Spellings of one format compare equal."""

    desc: str
    """The canonical descriptor."""
    format: Format = field(compare=False)
    """What the descriptor means to the quantizer."""
    axis: int = field(default=-1, compare=False)
    """Where `fake_quantize` and `pack` run blocks by default. Layers choose for themselves."""

    def __init__(self, desc: "str | QType") -> None:
        if isinstance(desc, QType):
            desc = desc.desc
        if not isinstance(desc, str):
            raise ValueError(f"a format is a QType or a descriptor such as 'nvfp4', not {desc!r}")
        canonical, fmt = parse(desc)
        object.__setattr__(self, "desc", canonical)
        object.__setattr__(self, "format", fmt)

    def dim(self, axis: int) -> "QType":
        """Return a copy whose blocks run along `axis`."""
        return QType(self).dim_(axis)

    def dim_(self, axis: int) -> "QType":
        """Make this format's blocks run along `axis`, in place, and return it.

        The axis is no part of a format's hash, so a dictionary that holds it still finds it.
        """
        object.__setattr__(self, "axis", axis)
        return self

    def copy(self) -> "QType":
        """Return a copy with the same axis, which `dim_` can change apart from this one."""
        return self.dim(self.axis)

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
        if self.axis == -1:
            return f"QType({self.desc!r})"
        return f"QType({self.desc!r}).dim({self.axis})"

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle a user's format with its definition, which another process may not know."""
        custom_definitions = definitions([self])
        if custom_definitions or self.axis != -1:
            return _unpickled, (self.desc, custom_definitions, self.axis)
        return QType, (self.desc,)


def definitions(qtypes: Iterable[QType]) -> dict[str, dict[str, object]]:
    """Return `register_format`'s arguments, by name, for those of `qtypes` that a user defined.

    A file stores them beside the descriptors, so that it opens in any process.
    """
    arguments_by_name = {}
    for qtype in qtypes:
        name = qtype.desc.partition(":")[0]
        if name not in FORMATS:
            name = name.rpartition("g")[0]  # drop the group size
        if name in DEFINITIONS:
            arguments_by_name[name] = DEFINITIONS[name]
    return arguments_by_name


def _unpickled(desc: str, custom_definitions: object, axis: int) -> QType:
    """Rebuild a pickled `QType`. Pickles name this function, so it must keep its name."""
    from qat.qtypes.custom import register_all  # that module imports this one

    register_all(custom_definitions)
    return QType(desc).dim(axis)


@lru_cache(maxsize=1024)
def parse(desc: str) -> tuple[str, Format]:
    """Return the canonical spelling of a descriptor, and the format that it means."""
    if len(desc) > MAX_LENGTH:
        raise ValueError(f"a descriptor has at most {MAX_LENGTH} characters: {desc[:30]!r}...")
    name, *options = desc.strip().split(":")
    try:
        name, fmt = _parse_name(name)
        option_by_aspect = _group_by_aspect([option.lower() for option in options])
        canonical_parts = [name]
        for aspect in _OPTIONS:
            if aspect not in option_by_aspect:
                continue
            option = option_by_aspect[aspect]
            changed = _apply_option(fmt, name, aspect, option)
            if changed != fmt:  # the canonical spelling omits an option that changes nothing
                canonical_parts.append(option)
            fmt = changed
    except ValueError as error:
        raise ValueError(f"bad format {desc!r}: {error}") from None
    return ":".join(canonical_parts), fmt


def checked_block_size(size: int) -> int:
    """Return `size`, or raise ValueError if no block can hold that many values."""
    if not 1 <= size <= MAX_BLOCK:
        raise ValueError(f"a block holds from 1 to {MAX_BLOCK} values, not {size}")
    return size


def checked_minifloat(exponent: int, mantissa: int) -> Element:
    """Return the minifloat with these bits, or raise ValueError if it is too wide or narrow."""
    if exponent > 7 or not 1 <= exponent + mantissa <= 15:
        raise ValueError("a minifloat needs E <= 7 and 1 <= E + M <= 15")
    return minifloat(exponent, mantissa)


def with_scale(fmt: Format, exponent: int, mantissa: int, tensor_scale: bool) -> Format:
    """Return `fmt` with its block scales stored as the minifloat e{exponent}m{mantissa}.

    The scales of `fmt` must follow each block's amax. With no mantissa bits the new scales are
    powers of two, chosen as in Microscaling; otherwise `tensor_scale` puts a global scale above
    them, as in NVFP4.
    """
    element = fmt.element
    assert element is not None
    if not 2 <= exponent <= 8 - mantissa:
        raise ValueError("a scale e{E}m{M} needs E >= 2 and E + M <= 8")
    if isinstance(fmt.rule, PowerOfTwo):
        if mantissa == 0:
            return replace(fmt, scale_bits=exponent)
        fmt = Format(element, block=fmt.block, divisor=element.highest)
    if mantissa == 0:
        return replace(microscaled(element, scale_bits=exponent), block=fmt.block)
    return with_minifloat_scale(fmt, scale_float(exponent, mantissa), tensor_scale)


def _parse_name(name: str) -> tuple[str, Format]:
    """Return the canonical spelling and the format of a descriptor that has no options."""
    match = _GENERIC.fullmatch(name)
    if match:
        return _parse_generic(match)
    match = _GENERIC_TWO_LEVELS.fullmatch(name)
    if match:
        return _parse_generic_two_levels(match)
    return _parse_table_name(name.lower())


def _parse_generic(match: re.Match[str]) -> tuple[str, Format]:
    """Parse a name such as `e2m1k8b32c`: minifloats under a power of two for each block."""
    exponent, mantissa, scale_bits, block = map(int, match.groups()[:4])
    carry = match["carry"] or "c"
    if not 1 <= scale_bits <= 8:
        raise ValueError("e{E}m{M}k{K}b{B} needs E <= 7, 1 <= E + M <= 15 and 1 <= K <= 8")
    name = f"e{exponent}m{mantissa}k{scale_bits}b{block}{carry}"
    return name, _generic_format(exponent, mantissa, scale_bits, block, carry)


def _parse_generic_two_levels(match: re.Match[str]) -> tuple[str, Format]:
    """Parse a name such as `e2m1K5k2B4b8c`, in which B blocks share their largest exponent."""
    exponent, mantissa, outer_bits, scale_bits, count, block = map(int, match.groups()[:6])
    carry = match["carry"] or "c"
    offset = int(match["offset"] or 0)
    if outer_bits > 8 or not 1 <= scale_bits <= 6 or offset > 127:
        raise ValueError("two levels need K <= 8, 1 <= k <= 6 and off <= 127")
    name = f"e{exponent}m{mantissa}K{outer_bits}k{scale_bits}B{count}b{block}{carry}"
    inner = _generic_format(exponent, mantissa, outer_bits + scale_bits, block, carry)
    if match["offset"] is not None:
        name += f"off{offset}"
        inner = replace(inner, lowest_exponent=-offset)
    checked_block_size(count * block)
    return name, two_levels(inner, count, scale_bits)


def _generic_format(
    exponent: int, mantissa: int, scale_bits: int, block: int, carry: str
) -> Format:
    fmt = microscaled(checked_minifloat(exponent, mantissa), checked_block_size(block), scale_bits)
    if carry == "C":
        return replace(fmt, exponent_rule="nearest")
    return fmt


def _parse_table_name(name: str) -> tuple[str, Format]:
    """Parse the name or alias of a row of `FORMATS`, which may end in a group size."""
    base = name
    group_size = None
    grouped = _GROUPED.fullmatch(name)
    if grouped and name not in FORMATS:
        base = grouped["base"]
        group_size = int(grouped["size"])
    base = ALIASES.get(base, base)
    if base not in FORMATS:
        known = [*FORMATS, *ALIASES, "int4g32", "int4g128", "uint4g128", "int3g64", "e2m1k8b32c"]
        raise ValueError(f"unknown name. {_suggest(name, known)}")

    fmt = FORMATS[base]
    if group_size is None:
        return base, fmt
    if not (fmt.rule.is_free or isinstance(fmt.rule, GroupedAffine)):
        raise ValueError(f"{base} takes no group size. Did you mean {base!r}?")
    checked_block_size(group_size)
    in_groups = replace(fmt, span="block", block=(1, group_size), scale_type="bf16")
    if in_groups == fmt:
        return base, in_groups
    return f"{base}g{group_size}", in_groups


def _group_by_aspect(options: list[str]) -> dict[str, str]:
    """Return the canonical spelling of each option, under the aspect that it sets."""
    option_by_aspect: dict[str, str] = {}
    for spelling in options:
        aspect, option = _parse_option(spelling)
        if aspect in option_by_aspect:
            earlier = option_by_aspect[aspect]
            raise ValueError(f":{earlier} and :{option} both set the {aspect}; keep one")
        option_by_aspect[aspect] = option
    return option_by_aspect


def _parse_option(option: str) -> tuple[str, str]:
    """Return the aspect that an option sets, and the option's canonical spelling."""
    tile = _TILE.fullmatch(option)
    if tile:
        return "span", f"{int(tile['across'])}x{int(tile['along'])}"
    if option == "fp8":
        return "scale type", "e4m3"
    if MINIFLOAT.fullmatch(option):
        return "scale type", option
    known: list[str] = []
    for aspect, names in _OPTIONS.items():
        if option in names:
            return aspect, option
        known += names
    known += ["16x16", "e4m3"]
    raise ValueError(f"unknown option {option!r}. {_suggest(option, known)}")


def _apply_option(fmt: Format, name: str, aspect: str, option: str) -> Format:
    """Return `fmt`, whose name is `name`, as an option changes it."""
    changed = None
    if aspect == "span":
        changed = _with_span(fmt, name, option)
    elif aspect == "scale rule":
        changed = _with_scale_rule(fmt, option)
    elif aspect == "scale type":
        changed = _with_scale_type(fmt, option)
    elif aspect == "scale sign" and type(fmt.rule) is AbsMax:
        changed = replace(fmt, positive_scales=min(fmt.rule.search_factors(fmt)) < 0)
    elif aspect == "rounding" and fmt.element is not None:
        changed = replace(fmt, stochastic=True)
    if changed is None:
        raise ValueError(f":{option} does not apply to {name}. Did you mean {name!r}?")
    return changed


def _with_span(fmt: Format, name: str, option: str) -> Format | None:
    """Apply `:row`, `:tensor` or a tile such as `:16x16`. Return None if `fmt` cannot take it."""
    span_is_open = fmt.rule.is_free and not _GROUPED.fullmatch(name)
    if option in _OPTIONS["span"]:
        if not span_is_open and fmt.element != HIF8:
            return None
        if not fmt.rule.is_free:  # HiFloat8 has no scale until an option asks for one
            fmt = replace(fmt, rule=AbsMax())
        return replace(fmt, span=option, block=(1, 1), scale_type="fp32")

    if not span_is_open and not fmt.rule.takes_tiles:
        return None
    across, along = (checked_block_size(int(side)) for side in option.split("x"))
    checked_block_size(across * along)
    return replace(fmt, span="block", block=(across, along), scale_type="fp32")


def _with_scale_rule(fmt: Format, option: str) -> Format | None:
    """Apply `:4over6` or a rule for exponents. Return None if `fmt` cannot take it."""
    if option == "4over6":
        if fmt.tensor_top and fmt.element == E2M1 and fmt.scale_element == E4M3:
            # Block scales stop at 256, so that one that is 6/4 as large still fits in E4M3.
            return replace(fmt, four_over_six=True, tensor_top=6 * 256)
        return None
    if isinstance(fmt.rule, PowerOfTwo) and fmt.exponent_rule == "floor":
        return replace(fmt, exponent_rule=option)
    return None


def _with_scale_type(fmt: Format, option: str) -> Format | None:
    """Apply a scale type such as `:bf16` or `:e4m3`. Return None if `fmt` cannot take it."""
    scale = MINIFLOAT.fullmatch(option)
    if not scale:
        if fmt.rule.is_free:
            return replace(fmt, scale_type=option)
        return None

    follows_amax = type(fmt.rule) in (AbsMax, Nvfp4, PowerOfTwo) and not fmt.four_over_six
    if not follows_amax or fmt.span != "block" or fmt.exponent_rule != "floor":
        return None
    # Minifloat scales get a global scale, unless the format has such scales without one (`nvf4`).
    tensor_scale = bool(fmt.tensor_top) or not isinstance(fmt.rule, Nvfp4)
    return with_scale(fmt, int(scale["exponent"]), int(scale["mantissa"]), tensor_scale)


def _suggest(word: str, known: list[str]) -> str:
    """Return the sentence of an error message that offers the three nearest spellings."""
    closest = difflib.get_close_matches(word, known, n=3, cutoff=0)
    return f"Closest: {', '.join(closest)}"
