"""Explains in one line each of the many ways in which opening a model can fail."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
"""Matches what could be the name of a repository on the hub."""


@contextmanager
def explaining(name: str, what: str = "model") -> Iterator[None]:
    """Turn any error in opening `name`, a folder or a name on the hub, into a short ValueError."""
    path = Path(name)
    if path.is_file() or not (path.is_dir() or HUB_NAME.fullmatch(name)):
        raise ValueError(f"cannot open the {what} {name}: there is no such folder")
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"cannot open the {what} {name}: {_reason(error)}") from error


def one_line(error: BaseException) -> str:
    """Return an error's whole message, without its line breaks and indents."""
    return " ".join(str(error).split())


def _reason(error: BaseException) -> str:
    # Transformers wraps the hub's errors, whose classes tell what has happened.
    kinds = " ".join(type(cause).__name__ for cause in _chain_of_causes(error))
    if "GatedRepo" in kinds:
        return "it is gated; accept its terms on the hub, and run `hf auth login`"
    if "RepositoryNotFound" in kinds:
        return "there is no such folder, and the hub has no public model of that name"
    if "RevisionNotFound" in kinds:
        return "the hub has no such revision of it"
    if re.search("Connect|Offline|Timeout|LocalEntryNotFound", kinds):
        return "it is not a folder or in the cache, and the hub cannot be reached or refuses it"
    if "trust_remote_code" in str(error):
        return "it needs its own code to run; allow that with --trust-remote-code"
    return str(error).strip().split("\n")[0]


def _chain_of_causes(error: BaseException) -> list[BaseException]:
    chain = []
    cause: BaseException | None = error
    while cause is not None and cause not in chain:
        chain.append(cause)
        cause = cause.__cause__ or cause.__context__
    return chain
