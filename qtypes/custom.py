"""`register_format`, which builds a user's own format and adds it to the table."""

import inspect
import math
import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

from qat.qtypes import elements, rules
from qat.qtypes.descriptor import (
    MINIFLOAT,
    QType,
    checked_block_size,
    checked_minifloat,
    parse,
    with_scale,
)
from qat.qtypes.elements import Element
from qat.qtypes.scales import ScaleRule
from qat.qtypes.table import DEFINITIONS, FORMATS, Format, two_levels

_RULES = {
    "absmax": rules.AbsMax(),
    "absmean": rules.AbsMean(),
    "minmax": rules.Affine(),
    "signed": rules.Ggml(),
}
_EXPONENT_RULES = ("floor", "ceil", "rceil", "even", "nearest")
_NAME = re.compile(r"[a-z]\w{0,39}", re.ASCII | re.IGNORECASE)
_INTEGER = re.compile(r"(?P<unsigned>u?)int(?P<bits>[2-8])")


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
        if not isinstance(name, str) or not _NAME.fullmatch(name):
            raise ValueError(
                "a name has up to 40 letters, digits and underscores, and no digit first"
            )
        name = name.lower()
        level_values = None
        if levels is not None:
            level_values = _checked_levels(levels)
        built_element = _build_element(level_values, element)
        fmt = _build_format(built_element, block, str(scale).lower(), rule, second_level)
        _check_name_is_free(name, fmt)
    except ValueError as error:
        raise ValueError(f"cannot define the format {name!r}: {error}") from None

    arguments = {
        "levels": level_values,
        "element": element,
        "block": block,
        "scale": scale,
        "rule": rule,
        "second_level": second_level,
    }
    FORMATS[name] = fmt
    DEFINITIONS[name] = {key: value for key, value in arguments.items() if value is not None}
    return QType(name)


def register_all(definitions: object) -> None:
    """Register the formats that a file defines, as `register_format`'s arguments by name."""
    if not isinstance(definitions, Mapping):
        raise ValueError("'formats' maps each name to its definition")
    keywords = list(inspect.signature(register_format).parameters)[1:]
    for name, arguments in definitions.items():
        if not isinstance(arguments, Mapping) or not arguments.keys() <= set(keywords):
            raise ValueError(
                f"the format {name!r} is defined by {', '.join(keywords)}, not {arguments!r}"
            )
        register_format(name, **arguments)


def _check_name_is_free(name: str, fmt: Format) -> None:
    """Refuse a name that has a meaning, unless a user has registered it as this same format."""
    try:
        _, existing = parse(name)
    except ValueError:
        return
    if name not in DEFINITIONS or existing != fmt:
        raise ValueError("the name means another format already; choose a new one")


def _checked_levels(levels: Iterable[float]) -> list[float]:
    try:
        values = [float(level) + 0.0 for level in levels]  # adding 0 turns -0 into +0
    except (TypeError, ValueError):
        values = []
    all_finite = all(math.isfinite(value) for value in values)
    if isinstance(levels, str) or not 2 <= len(values) <= 256 or not all_finite:
        raise ValueError("levels are a list of 2 to 256 finite numbers")
    amax = max(abs(value) for value in values)
    if max(values) <= 0 or not 1e-6 <= amax <= 1e6:
        raise ValueError("a level must be positive, and the largest between 1e-6 and 1e6 in size")
    return values


def _build_element(levels: list[float] | None, name: str | None) -> Element:
    """Return the element that has these levels, or this name."""
    if (levels is None) == (name is None):
        raise ValueError("give either levels or an element")
    if levels is not None:
        element = elements.from_levels(levels)
        if len(element.listed) < len(levels):
            raise ValueError("a level is given twice")
        return element

    minifloat = MINIFLOAT.fullmatch(str(name).lower())
    if minifloat:
        return checked_minifloat(int(minifloat["exponent"]), int(minifloat["mantissa"]))
    integer = _INTEGER.fullmatch(str(name).lower())
    if not integer:
        raise ValueError(f"an element is such as e2m1, int4 or uint4, not {name!r}")
    if integer["unsigned"]:
        return elements.unsigned(int(integer["bits"]))
    return elements.integer(int(integer["bits"]))


def _build_format(element: Element, block: Any, scale: str, rule: Any, second_level: Any) -> Format:
    """Check that the arguments of `register_format` go together, and return their format."""
    has_blocks = type(block) is int  # a bool is no block size
    if not has_blocks and block not in ("row", "tensor"):
        raise ValueError(f"a block is a number of values, 'row' or 'tensor', not {block!r}")
    minifloat = MINIFLOAT.fullmatch(scale.replace("fp8", "e4m3"))
    integer = _INTEGER.fullmatch(scale)
    if not (minifloat or integer or scale in rules.SCALE_TYPES):
        raise ValueError(f"a scale is such as bf16, e4m3, e8m0 or int6, not {scale!r}")
    is_power_of_two = minifloat is not None and int(minifloat["mantissa"]) == 0

    allowed_rules: tuple[str, ...] = tuple(_RULES)
    if is_power_of_two:
        allowed_rules = _EXPONENT_RULES
    elif minifloat:
        allowed_rules = ("absmax",)
    rule = rule or allowed_rules[0]
    if rule not in allowed_rules:
        choices = " or ".join(allowed_rules)
        raise ValueError(f"with {scale} scales the rule is {choices}, not {rule!r}")

    has_tensor_scale = second_level == "tensor" and minifloat is not None and not is_power_of_two
    if integer and type(second_level) is not int:
        raise ValueError("integer scales need a second_level: how many blocks share a factor")
    if not integer and second_level is not None and not has_tensor_scale:
        raise ValueError("second_level is 'tensor' for minifloat scales, or a number for integers")
    if not has_blocks and (minifloat or integer or rule in ("minmax", "signed")):
        raise ValueError(f"one scale for a {block} is a float, by the rule absmax or absmean")

    # Every exponent rule starts from the block's amax.
    fmt = _one_level_format(element, block, _RULES.get(rule, _RULES["absmax"]))
    if minifloat:
        exponent, mantissa = int(minifloat["exponent"]), int(minifloat["mantissa"])
        fmt = with_scale(fmt, exponent, mantissa, has_tensor_scale)
        if is_power_of_two:
            fmt = replace(fmt, exponent_rule=rule)
        return fmt
    if integer:
        checked_block_size(second_level * block)
        return two_levels(fmt, second_level, int(integer["bits"]))
    if rule == "signed" and scale != "fp16":
        raise ValueError("the rule 'signed' takes fp16 scales, or integers")
    return replace(fmt, scale_type=scale)


def _one_level_format(element: Element, block: int | str, rule: ScaleRule) -> Format:
    """Return the format that has one fp32 scale for each block, row or tensor."""
    if isinstance(rule, rules.Affine) and element.lowest != 0:
        # The block's offset stands for the lowest level, so the levels must start at 0.
        values = elements.signed_levels(element)
        if len(values) > 256:
            raise ValueError("the rule 'minmax' takes elements of up to 8 bits")
        element = elements.from_levels((values - element.lowest).tolist())
    divisor = _divisor(element, rule)
    if isinstance(block, str):
        return Format(element, rule, span=block, divisor=divisor)
    return Format(element, rule, block=(1, checked_block_size(block)), divisor=divisor)


def _divisor(element: Element, rule: ScaleRule) -> float:
    """Return the point on the element's grid to which `rule` maps a block's range."""
    if isinstance(rule, rules.AbsMean):
        return 1
    if isinstance(rule, rules.Affine):
        return element.highest
    if isinstance(rule, rules.Ggml):
        if element.lowest >= 0:
            raise ValueError("the rule 'signed' needs a negative level")
        return element.lowest
    if element.sign_bit:
        return element.highest
    is_signed_integer = not element.listed and element.lowest != 0
    if is_signed_integer:
        return (element.highest - element.lowest) / 2  # as the built-in `int4` has it
    return max(element.highest, -element.lowest)
