"""One line for each of the many ways in which opening a model can fail."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


@contextmanager
def explaining(name: str, what: str = "model") -> Iterator[None]:
    """Turns the many ways in which opening `name` can fail into one line."""
    path = Path(name)
    on_hub = re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name)
    if path.is_file() or not (path.is_dir() or on_hub):
        raise ValueError(f"cannot open the {what} {name}: there is no such folder")
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:
        raise ValueError(f"cannot open the {what} {name}: {_reason(error)}") from error


def _reason(error: BaseException) -> str:
    causes: list[BaseException] = [error]
    while (cause := causes[-1].__cause__ or causes[-1].__context__) and cause not in causes:
        causes.append(cause)
    kinds = " ".join(type(cause).__name__ for cause in causes)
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
