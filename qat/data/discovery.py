"""This module finds the data files that a path, a folder or a glob stands for."""

import glob
import os
import re
from collections import Counter
from collections.abc import Iterator
from functools import cache
from itertools import takewhile
from pathlib import Path

_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_FILE_SUFFIX = re.compile(r"\.(txt|raw|md|jsonl?|ndjson|[ct]sv|parquet|arrow|gz)", re.IGNORECASE)
_DESCRIPTION = re.compile(
    r"(readme|licen[sc]e)(\..*)?|dataset_(infos?|dict)\.json|desktop\.ini", re.IGNORECASE
)
# `datasets` keeps these files beside the rows that it saved. Its caches would repeat them.
_DATASETS_INTERNAL = re.compile(r"state\.json|cache-\w+\.arrow")
_WEIGHTS = re.compile(r".*\.(safetensors|gguf|onnx)|(pytorch|adapter)_model.*\.bin")
_BESIDE_WEIGHTS = re.compile(
    r"(\w+_)?config(_\w+)?\.json|.*\.index\.json|.*\.(model|tiktoken|spm)|chat_template\.\w+"
    r"|(qat|tokenizer|vocab|added_tokens|special_tokens_map|modules|trainer_state)\.json"
    r"|(vocab|merges)\.txt|(modeling|configuration|tokenization)_\w+\.py|source_readme\..*",
    re.IGNORECASE,
)

# What a search passes over is counted under these descriptions.
_HIDDEN = "hidden files and folders"
_RUNS = "folders of runs"
_MODELS = "folders of models and exports"
_MODEL_FILES = "files of models and exports"


def local_path(name: str) -> Path:
    """Return a name as a path, with a leading `~` as the home folder."""
    # `Path.expanduser` raises for a name such as "~notes.txt".
    return Path(os.path.expanduser(name))  # noqa: PTH111


def is_saved_data_set(folder: Path) -> bool:
    """Return whether `datasets` wrote this folder with `save_to_disk`."""
    if (folder / "dataset_dict.json").is_file():
        return True
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def find_files(name: str, left_out: Counter[str]) -> list[Path]:
    """Return the files that a path, a folder or a glob stands for. A hub data set has none.

    Runs, models, exports and hidden folders that a search comes across are no data, so that what a
    run writes never changes what it reads. They are counted in `left_out`.
    """
    path = local_path(name)
    if path.is_file():
        return [path]
    if path.is_dir():
        if _is_run(path):
            raise ValueError(f"{name} is the folder of a run, not data; name the data's own files")
        files = list(_in_folder(path, left_out, visited={path.resolve()}))
    elif glob.has_magic(name):
        files = list(_matching(path, left_out))
    elif _could_be_on_hub(name):
        return []
    else:
        raise ValueError(f"{name}: no such file or folder")

    if not files and left_out:
        raise ValueError(f"{name} holds no data, only {', '.join(left_out)}")
    if not files:
        raise ValueError(f"{name} holds no files")
    return sorted(files)


def _in_folder(folder: Path, left_out: Counter[str], visited: set[Path]) -> Iterator[Path]:
    """Yield the data files in and below a folder. No link into a `visited` folder is followed."""
    try:
        paths = sorted(folder.iterdir())
    except PermissionError as error:
        raise ValueError(f"{folder} cannot be read: {error.strerror}") from None
    model_files = _model_files(folder)
    is_data_set = is_saved_data_set(folder)
    for path in paths:
        is_internal = is_data_set and _DATASETS_INTERNAL.fullmatch(path.name)
        if path.name.startswith("."):
            left_out[_HIDDEN] += 1
        elif path.is_dir():
            yield from _in_subfolder(path, left_out, visited)
        elif not path.is_file():
            left_out["broken links and special files"] += 1
        elif path.name in model_files:
            left_out[_MODEL_FILES] += 1
        elif is_internal or _DESCRIPTION.fullmatch(path.name):
            left_out["files that describe the data"] += 1
        else:
            yield path


def _in_subfolder(folder: Path, left_out: Counter[str], visited: set[Path]) -> Iterator[Path]:
    """Yield the data files of a folder that the search came across, unless it is to be skipped."""
    reason = _reason_to_skip(folder)
    if reason is not None:
        left_out[reason] += 1
        return
    if folder.is_symlink():
        target = folder.resolve()
        if any(target.is_relative_to(other) for other in visited):
            left_out["links to folders that are read already"] += 1
            return
        visited.add(target)
    yield from _in_folder(folder, left_out, visited)


def _matching(pattern: Path, left_out: Counter[str]) -> Iterator[Path]:
    """Yield the data files that match a glob.

    The folders that the pattern spells out are always searched. Those that a wildcard finds may be
    skipped.
    """
    root = Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts))
    reason_to_skip = cache(_reason_to_skip)
    model_files = cache(_model_files)
    skipped_folders: dict[Path, str] = {}
    matches = {Path(name) for name in glob.glob(str(pattern), recursive=True)}  # noqa: PTH207
    for path in matches:
        if not path.is_file():
            continue
        folders_below_root = [folder for folder in reversed(path.parents) if root in folder.parents]
        outermost_skipped = next(filter(reason_to_skip, folders_below_root), None)
        if outermost_skipped is not None:
            skipped_folders[outermost_skipped] = str(reason_to_skip(outermost_skipped))
        elif path.name in model_files(path.parent):
            left_out[_MODEL_FILES] += 1
        else:
            yield path
    left_out.update(skipped_folders.values())


def _reason_to_skip(folder: Path) -> str | None:
    """Return the description under which a folder is left out, or None if it may hold data."""
    if _is_run(folder):
        return _RUNS
    if _is_model(folder):
        return _MODELS
    if (folder / "pyvenv.cfg").is_file() or folder.name == "__pycache__":
        return "folders of Python's own"
    return None


def _is_run(folder: Path) -> bool:
    """Return whether a folder is that of a run."""
    # A run locks its folder before it writes its record.
    if (folder / ".lock").is_file() and (folder / "work").is_dir():
        return True
    if _names_format(folder / "run.json", "qat-run"):
        return True
    # A classifier's run writes only metrics.
    return _names_format(folder / "metrics.json", "qat-classifier-metrics")


def _names_format(path: Path, format_name: str) -> bool:
    """Return whether a JSON file exists, and names this format within its first megabyte."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return f'"{format_name}"'.encode() in file.read(2**20)


def _is_model(folder: Path) -> bool:
    """Return whether a folder is that of a model, an adapter, a tokenizer or an export."""
    if any((folder / name).is_file() for name in ("adapter_config.json", "tokenizer_config.json")):
        return True
    if not any((folder / name).is_file() for name in ("config.json", "qat.json")):
        return False
    return any(_WEIGHTS.fullmatch(path.name) for path in folder.iterdir())


def _model_files(folder: Path) -> set[str]:
    """Return the names of a model's or a GGUF export's files, which may lie beside data."""
    names = [path.name for path in folder.iterdir()]
    model_files: set[str] = set()
    if _is_model(folder):
        model_files.update(filter(_BESIDE_WEIGHTS.fullmatch, names))
    for name in filter(_WEIGHTS.fullmatch, names):
        model_files.update([name, f"{name}.md", "Modelfile", f"{Path(name).stem}.Modelfile"])
    return model_files


def _could_be_on_hub(name: str) -> bool:
    """Return whether a name that is no local path looks like a data set's, not a file's."""
    if not _HUB_NAME.fullmatch(name):
        return False
    path = Path(name)
    in_local_folder = len(path.parts) > 1 and path.parent.is_dir()
    return not _FILE_SUFFIX.fullmatch(path.suffix) and not in_local_folder
