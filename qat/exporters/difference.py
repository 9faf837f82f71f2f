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
            inner_key = f"{key}.{name}".removeprefix(".")
            difference = first_difference(
                actual.get(name), expected.get(name), ignored, only_shared, inner_key
            )
            if difference is not None:
                return difference
        return None
    are_both_nan = actual != actual and expected != expected
    if actual == expected or are_both_nan:
        return None
    subject = key or "it"
    if max(len(repr(actual)), len(repr(expected))) <= _LONGEST_SHOWN:
        return f"{subject} is {actual!r}, not {expected!r}"
    if actual is None:
        return f"{subject} is missing"
    return f"{subject} differs"
