"""Tables of parts that are imported when they are asked for."""

import difflib
import pkgutil
from typing import Generic, TypeVar

T = TypeVar("T")


class Registry(Generic[T]):
    """Each row is a name, "module:Class", and any other names that it goes by."""

    def __init__(self, kind: str, *rows: tuple[str, ...]) -> None:
        self.kind, self.rows = kind, list(rows)

    @property
    def names(self) -> list[str]:
        return [row[0] for row in self.rows]

    def name_of(self, given: str) -> str:
        known = {alias: name for name, _, *aliases in self.rows for alias in (name, *aliases)}
        if (key := str(given).strip().lower()) not in known:
            closest = difflib.get_close_matches(key, known, 1, 0)[0]
            raise ValueError(
                f"there is no {self.kind} {given!r}; choose from {', '.join(self.names)}. "
                f"Did you mean {closest!r}?"
            )
        return known[key]

    def __getitem__(self, given: str) -> type[T]:
        name = self.name_of(given)
        found: type[T] = pkgutil.resolve_name(next(row[1] for row in self.rows if row[0] == name))
        return found
