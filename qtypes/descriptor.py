"""`QType`, and the grammar of descriptors such as `nvfp4:16x16:sr`."""

import difflib
import re
from dataclasses import dataclass, field, replace
from functools import lru_cache

from qat.qtypes.elements import HIF8, minifloat
from qat.qtypes.rules import SCALE_TYPES, AbsMax, PowerOfTwo
from qat.qtypes.table import ALIASES, FORMATS, Format, microscaled

MAX_BLOCK = 65536
MAX_LENGTH = 100

_GENERIC = re.compile(r"e([0-9]+)m([0-9]+)k([0-9]+)b([0-9]+)(c?)", re.IGNORECASE)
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

    def __init__(self, desc: "str | QType") -> None:
        if isinstance(desc, QType):
            desc = desc.desc
        if not isinstance(desc, str):
            raise ValueError(f"a format is a QType or a descriptor such as 'nvfp4', not {desc!r}")
        canonical, parsed = parse(desc)
        object.__setattr__(self, "desc", canonical)
        object.__setattr__(self, "format", parsed)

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
        return f"QType({self.desc!r})"

    def __reduce__(self) -> tuple[type["QType"], tuple[str]]:
        return QType, (self.desc,)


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
        if e > 7 or not 1 <= e + m <= 15 or not 1 <= k <= 8:
            raise ValueError("e{E}m{M}k{K}b{B} needs E <= 7, 1 <= E + M <= 15 and 1 <= K <= 8")
        fmt = microscaled(minifloat(e, m), _block_size(b), k)
        if generic[5] == "C":
            return f"e{e}m{m}k{k}b{b}C", replace(fmt, exponent_rule="nearest")
        return f"e{e}m{m}k{k}b{b}c", fmt

    name = name.lower()
    grouped = _GROUPED.fullmatch(name)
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
    size = _block_size(int(grouped[2]))
    in_groups = replace(fmt, span="block", block=(1, size), scale_type="bf16")
    return (base if in_groups == fmt else f"{base}g{size}"), in_groups


def _by_aspect(options: list[str]) -> dict[str, str]:
    chosen: dict[str, str] = {}
    for option in options:
        aspect = next((a for a, names in _OPTIONS.items() if option in names), None)
        if tile := _TILE.fullmatch(option):
            aspect, option = "span", f"{int(tile[1])}x{int(tile[2])}"
        if aspect is None:
            known = [name for names in _OPTIONS.values() for name in names] + ["16x16"]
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
            across, along = (_block_size(int(n)) for n in option.split("x"))
            _block_size(across * along)
            return replace(fmt, span="block", block=(across, along), scale_type="fp32")
    elif option == "4over6":
        if fmt.tensor_top:
            return replace(fmt, four_over_six=True, tensor_top=6 * 256)
    elif aspect == "scale rule":
        if isinstance(fmt.rule, PowerOfTwo) and fmt.exponent_rule == "floor":
            return replace(fmt, exponent_rule=option)
    elif aspect == "scale type":
        if free:
            return replace(fmt, scale_type=option)
    elif fmt.element is not None:
        return replace(fmt, stochastic=True)
    raise ValueError(f":{option} does not apply to {name}. Did you mean {name!r}?")


def _block_size(size: int) -> int:
    if not 1 <= size <= MAX_BLOCK:
        raise ValueError(f"a block holds from 1 to {MAX_BLOCK} values, not {size}")
    return size


def _closest(word: str, known: list[str]) -> str:
    return f"Closest: {', '.join(difflib.get_close_matches(word, known, n=3, cutoff=0))}"
