"""Formats that users define."""

import inspect
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from qat.qtypes import elements, rules
from qat.qtypes.descriptor import MINIFLOAT, QType, block_size, checked_minifloat, parse, with_scale
from qat.qtypes.elements import Element
from qat.qtypes.table import DEFINITIONS, FORMATS, Format, two_levels

_RULES = {
    "absmax": rules.AbsMax(),
    "absmean": rules.AbsMean(),
    "minmax": rules.Affine(),
    "signed": rules.Ggml(),
}
_EXPONENT_RULES = ("floor", "ceil", "rceil", "even", "nearest")


def register_format(
    name: str,
    *,
    levels: Iterable[float] | None = None,
    element: str | None = None,
    block: int | str = 32,
    scale: str = "bf16",
    rule: str | None = None,
    second_level: int | str | None = None,
) -> QType:
    """Define a format, whose name then works wherever a descriptor does.

    Saved models, packed exports and plans carry the definition with them.

    Args:
        name: Letters, digits and underscores. Registering it again must say the same.
        levels: The values of the elements, from 2 to 256 of them.
        element: In place of `levels`: a minifloat such as "e2m1", or an integer such as "int4".
        block: How many values share a scale; or "row" or "tensor".
        scale: "fp32", "bf16" or "fp16"; a minifloat such as "e4m3"; a power of two such as
            "e8m0"; or, under a `second_level` of blocks, an integer such as "int6".
        rule: "absmax" (the default) maps the largest magnitude to the largest level. "signed" maps
            the extreme, with its sign, to the lowest level; "absmean" the mean magnitude to 1; and
            "minmax" both ends to those of the levels, with an offset. A power of two takes
            "floor" (its default), "ceil", "rceil", "even" or "nearest".
        second_level: "tensor" puts minifloat scales under one scale for the tensor, as NVFP4 does.
            A number puts that many integer scales under an fp16 factor, as K-quants do.

    Returns:
        The format.

    Raises:
        ValueError: The name is taken, or the parts do not go together.
    """
    try:
        if not isinstance(name, str) or not re.fullmatch(r"[a-z]\w{0,39}", name, re.ASCII | re.I):
            raise ValueError(
                "a name has up to 40 letters, digits and underscores, and no digit first"
            )
        name, listed = name.lower(), None if levels is None else _numbers(levels)
        fmt = _format(_element(listed, element), block, str(scale).lower(), rule, second_level)
        if (known := _meaning(name)) is not None and (name not in DEFINITIONS or known != fmt):
            raise ValueError("the name means another format already; choose a new one")
    except ValueError as error:
        raise ValueError(f"cannot define the format {name!r}: {error}") from None
    given = {"levels": listed, "element": element, "block": block, "scale": scale, "rule": rule}
    given |= {"second_level": second_level}
    FORMATS[name], DEFINITIONS[name] = fmt, {k: v for k, v in given.items() if v is not None}
    return QType(name)


def register_all(definitions: object) -> None:
    """From a file: `register_format`'s arguments for each name."""
    if not isinstance(definitions, Mapping):
        raise ValueError("'formats' maps each name to its definition")
    known = list(inspect.signature(register_format).parameters)[1:]
    for name, given in definitions.items():
        if not isinstance(given, Mapping) or not given.keys() <= set(known):
            raise ValueError(f"the format {name!r} is defined by {', '.join(known)}, not {given!r}")
        register_format(name, **given)


def _meaning(name: str) -> Format | None:
    try:
        return parse(name)[1]
    except ValueError:
        return None


def _numbers(levels: Iterable[float]) -> list[float]:
    try:
        values = [float(level) + 0.0 for level in levels]
    except (TypeError, ValueError):
        values = []
    if (
        isinstance(levels, str)
        or not 2 <= len(values) <= 256
        or not all(map(math.isfinite, values))
    ):
        raise ValueError("levels are a list of 2 to 256 finite numbers")
    if not (max(values) > 0 and 1e-6 <= max(map(abs, values)) <= 1e6):
        raise ValueError("a level must be positive, and the largest between 1e-6 and 1e6 in size")
    return values


def _element(levels: list[float] | None, name: str | None) -> Element:
    if (levels is None) == (name is None):
        raise ValueError("give either levels or an element")
    if levels is not None:
        if len((listed := elements.listing(levels)).listed) < len(levels):
            raise ValueError("a level is given twice")
        return listed
    if found := MINIFLOAT.fullmatch(str(name).lower()):
        return checked_minifloat(int(found[1]), int(found[2]))
    if found := re.fullmatch(r"(u?)int([2-8])", str(name).lower()):
        return (elements.unsigned if found[1] else elements.integer)(int(found[2]))
    raise ValueError(f"an element is such as e2m1, int4 or uint4, not {name!r}")


def _format(element: Element, block: Any, scale: str, rule: Any, second: Any) -> Format:
    if type(block) is not int and block not in ("row", "tensor"):
        raise ValueError(f"a block is a number of values, 'row' or 'tensor', not {block!r}")
    minifloat = MINIFLOAT.fullmatch(scale.replace("fp8", "e4m3"))
    integer = re.fullmatch(r"u?int([2-8])", scale)
    if not (minifloat or integer or scale in rules.SCALE_TYPES):
        raise ValueError(f"a scale is such as bf16, e4m3, e8m0 or int6, not {scale!r}")
    powers = minifloat is not None and not int(minifloat[2])
    choices = _EXPONENT_RULES if powers else ("absmax",) if minifloat else tuple(_RULES)
    if (rule := rule or choices[0]) not in choices:
        raise ValueError(f"with {scale} scales the rule is {' or '.join(choices)}, not {rule!r}")
    if integer and type(second) is not int:
        raise ValueError("integer scales need a second_level: how many blocks share a factor")
    if not integer and second not in (None, "tensor" if minifloat and not powers else None):
        raise ValueError("second_level is 'tensor' for minifloat scales, or a number for integers")
    if type(block) is not int and (minifloat or integer or rule in ("minmax", "signed")):
        raise ValueError(f"one scale for a {block} is a float, by the rule absmax or absmean")

    fmt = _one_level(element, block, _RULES.get(rule, _RULES["absmax"]))
    if minifloat:
        fmt = with_scale(fmt, int(minifloat[1]), int(minifloat[2]), second == "tensor")
        return replace(fmt, exponent_rule=rule) if powers else fmt
    if integer:
        block_size(second * block)
        return two_levels(fmt, second, int(integer[1]))
    if rule == "signed" and scale != "fp16":
        raise ValueError("the rule 'signed' takes fp16 scales, or integers")
    return replace(fmt, scale_type=scale)


def _one_level(element: Element, block: int | str, rule: rules.ScaleRule) -> Format:
    divisor = element.highest if element.sign_bit else max(element.highest, -element.lowest)
    if isinstance(rule, rules.AbsMean):
        divisor = 1
    elif isinstance(rule, rules.Affine):
        if element.lowest:  # the offset stands for the lowest level
            values = elements.signed_levels(element)
            if len(values) > 256:
                raise ValueError("the rule 'minmax' takes elements of up to 8 bits")
            element = elements.listing((values - element.lowest).tolist())
        divisor = element.highest
    elif isinstance(rule, rules.Ggml):
        if (divisor := element.lowest) >= 0:
            raise ValueError("the rule 'signed' needs a negative level")
    elif not (element.sign_bit or element.listed) and element.lowest:
        divisor = (element.highest - element.lowest) / 2  # as `int4` has it
    if isinstance(block, str):
        return Format(element, rule, block, divisor=divisor)
    return Format(element, rule, block=(1, block_size(block)), divisor=divisor)
