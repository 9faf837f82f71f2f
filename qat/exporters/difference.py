"""Naming the first difference between two nests of settings."""

from collections.abc import Collection, Mapping

_LONGEST_SHOWN = 40


def first_difference(
    actual: object,
    expected: object,
    ignored: Collection[str] = (),
    only_shared: bool = False,
    key: str = "",
) -> str | None:
    """Describe the first value that differs, by its dotted key. A missing key counts as None.

    Keys in `ignored` are passed over at any depth, and with `only_shared` so are missing ones.
    """
    if isinstance(actual, Mapping) and isinstance(expected, Mapping):
        for name in dict.fromkeys((*expected, *actual)):
            if name in ignored or (only_shared and not (name in actual and name in expected)):
                continue
            inner = f"{key}.{name}".removeprefix(".")
            pair = actual.get(name), expected.get(name)
            difference = first_difference(*pair, ignored, only_shared, inner)
            if difference is not None:
                return difference
        return None
    if actual == expected or (actual != actual and expected != expected):  # NaN differs from NaN.
        return None
    if max(len(repr(actual)), len(repr(expected))) <= _LONGEST_SHOWN:
        return f"{key or 'it'} is {actual!r}, not {expected!r}"
    if actual is None:
        return f"{key or 'it'} is missing"
    return f"{key or 'it'} differs"
