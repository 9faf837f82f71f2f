"""Matches the patterns of plans against the names of layers. `Plan` describes their syntax."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import lru_cache


def matches(pattern: str, name: str, role: str | None = None, *, to_end: bool = False) -> bool:
    """Return whether `pattern` matches a layer.

    Args:
        pattern: Parts between dots, as in `^model.layers.[0-3].@mlp_down`.
        name: The layer's name in the model.
        role: The layer's role in its family, which a last part with `@` must match.
        to_end: Whether the pattern must name the layer itself, and not a module around it. One
            that ends in `*` names nothing.
    """
    name_parts = name.split(".")
    # A plan may have a rule for each layer, so most patterns must be turned down quickly.
    if not _literal_parts(pattern).issubset(name_parts):
        return False
    pattern_parts = pattern.removeprefix("^").split(".")
    if pattern_parts[-1].startswith("@"):
        role_pattern = pattern_parts.pop().removeprefix("@")
        if role is None or not fnmatchcase(role, role_pattern):
            return False
    elif to_end and pattern_parts[-1] == "*":
        return False

    starts = set(range(len(name_parts)))
    if pattern.startswith("^"):
        starts = {0}
    ends = _match_ends(pattern_parts, name_parts, starts)
    if to_end:
        return len(name_parts) in ends
    return bool(ends)


@lru_cache(2**16)
def _literal_parts(pattern: str) -> frozenset[str]:
    """Return the parts of a pattern that a name must hold as they are."""
    parts = pattern.removeprefix("^").split(".")
    return frozenset(part for part in parts if set(part).isdisjoint("*?[@"))


def _match_ends(
    pattern_parts: Sequence[str], name_parts: Sequence[str], starts: set[int]
) -> set[int]:
    """Return the positions in `name_parts` at which a match from one of `starts` can end."""
    length = len(name_parts)
    positions = starts
    for part in pattern_parts:
        if part == "*":  # it stands for one or more parts
            positions = set(range(min(positions, default=length) + 1, length + 1))
        else:
            positions = {
                position + 1
                for position in positions
                if position < length and fnmatchcase(name_parts[position], part)
            }
    return positions
