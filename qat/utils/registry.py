"""A table of classes by name, each of which is imported only when it is asked for."""

import difflib
import pkgutil
from typing import Generic, TypeVar

T = TypeVar("T")


class Registry(Generic[T]):
    """Maps names to classes. Each row is a name, "module:Class", and then any aliases."""

    def __init__(self, kind: str, *rows: tuple[str, ...]) -> None:
        self.kind = kind
        """What error messages call an entry, such as "task"."""
        self.rows = list(rows)

    @property
    def names(self) -> list[str]:
        return [row[0] for row in self.rows]

    def name_of(self, alias: str) -> str:
        """Return the name of the row that has this name or alias, in any letter case."""
        names = {}
        for name, _, *aliases in self.rows:
            for spelling in (name, *aliases):
                names[spelling] = name
        key = str(alias).strip().lower()
        if key not in names:
            closest = difflib.get_close_matches(key, names, n=1, cutoff=0)[0]
            raise ValueError(
                f"there is no {self.kind} {alias!r}; choose from {', '.join(self.names)}. "
                f"Did you mean {closest!r}?"
            )
        return names[key]

    def __getitem__(self, alias: str) -> type[T]:
        name = self.name_of(alias)
        location = next(row[1] for row in self.rows if row[0] == name)
        cls: type[T] = pkgutil.resolve_name(location)
        return cls
