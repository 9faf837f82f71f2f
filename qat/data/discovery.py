"""Which files a path, a folder or a glob means as data."""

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
# What `datasets` keeps beside the rows that it saved. Its caches would repeat them.
_DATASETS_OWN = re.compile(r"state\.json|cache-\w+\.arrow")
_WEIGHTS = re.compile(r".*\.(safetensors|gguf|onnx)|(pytorch|adapter)_model.*\.bin")
_BESIDE_WEIGHTS = re.compile(
    r"(\w+_)?config(_\w+)?\.json|.*\.index\.json|.*\.(model|tiktoken|spm)|chat_template\.\w+"
    r"|(qat|tokenizer|vocab|added_tokens|special_tokens_map|modules|trainer_state)\.json"
    r"|(vocab|merges)\.txt|(modeling|configuration|tokenization)_\w+\.py|source_readme\..*",
    re.IGNORECASE,
)

_HIDDEN = "hidden files and folders"
_RUNS = "folders of runs"
_MODELS = "folders of models and exports"
_MODEL_FILES = "files of models and exports"


def local_path(name: str) -> Path:
    """The path, with a leading `~` as the home folder."""
    # `Path.expanduser` raises for a name such as "~notes.txt".
    return Path(os.path.expanduser(name))  # noqa: PTH111


def is_saved_data_set(folder: Path) -> bool:
    """Whether `datasets` wrote this folder with `save_to_disk`."""
    if (folder / "dataset_dict.json").is_file():
        return True
    return (folder / "state.json").is_file() and (folder / "dataset_info.json").is_file()


def find_files(name: str, left_out: Counter[str]) -> list[Path]:
    """The files that a file's name, a folder or a glob stands for. A hub data set has none.

    Runs, models, exports and hidden folders that a search comes across are no data, so that what a
    run writes never changes what it reads. They are counted in `left_out`.
    """
    path = local_path(name)
    if path.is_file():
        return [path]
    if path.is_dir():
        if _is_run(path):
            raise ValueError(f"{name} is the folder of a run, not data; name the data's own files")
        files = list(_in_folder(path, left_out, {path.resolve()}))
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
    try:
        paths = sorted(folder.iterdir())
    except PermissionError as error:
        raise ValueError(f"{folder} cannot be read: {error.strerror}") from None
    model_files = _model_files(folder)
    is_data_set = is_saved_data_set(folder)
    for path in paths:
        if path.name.startswith("."):
            left_out[_HIDDEN] += 1
        elif path.is_dir():
            kind = _kind_of_folder(path)
            if kind is not None:
                left_out[kind] += 1
            elif path.is_symlink() and _is_within(path, visited):
                left_out["links to folders that are read already"] += 1
            else:
                if path.is_symlink():
                    visited.add(path.resolve())
                yield from _in_folder(path, left_out, visited)
        elif not path.is_file():
            left_out["broken links and special files"] += 1
        elif path.name in model_files:
            left_out[_MODEL_FILES] += 1
        elif _DESCRIPTION.fullmatch(path.name) or (
            is_data_set and _DATASETS_OWN.fullmatch(path.name)
        ):
            left_out["files that describe the data"] += 1
        else:
            yield path


def _is_within(link: Path, folders: set[Path]) -> bool:
    return any(link.resolve().is_relative_to(folder) for folder in folders)


def _matching(pattern: Path, left_out: Counter[str]) -> Iterator[Path]:
    """The folders that the pattern spells out are meant. Those that a wildcard finds may not be."""
    root = Path(*takewhile(lambda part: not glob.has_magic(part), pattern.parts))
    kind_of_folder, model_files = cache(_kind_of_folder), cache(_model_files)
    passed_over = set()
    for path in set(map(Path, glob.glob(str(pattern), recursive=True))):  # noqa: PTH207
        if not path.is_file():
            continue
        downwards = [folder for folder in reversed(path.parents) if root in folder.parents]
        outermost = next(filter(kind_of_folder, downwards), None)
        if outermost is not None:
            passed_over.add(outermost)
        elif path.name in model_files(path.parent):
            left_out[_MODEL_FILES] += 1
        else:
            yield path
    left_out.update(filter(None, map(kind_of_folder, passed_over)))


def _kind_of_folder(folder: Path) -> str | None:
    """What a folder holds instead of data, as it is counted."""
    if _is_run(folder):
        return _RUNS
    if _is_model(folder):
        return _MODELS
    if (folder / "pyvenv.cfg").is_file() or folder.name == "__pycache__":
        return "folders of Python's own"
    return None


def _is_run(folder: Path) -> bool:
    """A run locks its folder before it writes its record. A classifier's has only metrics."""
    if (folder / ".lock").is_file() and (folder / "work").is_dir():
        return True
    for name, kind in (("run.json", b'"qat-run"'), ("metrics.json", b'"qat-classifier-metrics"')):
        if (folder / name).is_file():
            with (folder / name).open("rb") as file:
                if kind in file.read(2**20):
                    return True
    return False


def _is_model(folder: Path) -> bool:
    """Whether the folder is that of a model, an adapter, a tokenizer or an export."""
    if any((folder / name).is_file() for name in ("adapter_config.json", "tokenizer_config.json")):
        return True
    if not any((folder / name).is_file() for name in ("config.json", "qat.json")):
        return False
    return any(_WEIGHTS.fullmatch(path.name) for path in folder.iterdir())


def _model_files(folder: Path) -> set[str]:
    """The names of a model's or a GGUF export's files, in a folder that may also hold data."""
    names = [path.name for path in folder.iterdir()]
    model_files = set()
    if _is_model(folder):
        model_files.update(filter(_BESIDE_WEIGHTS.fullmatch, names))
    for name in filter(_WEIGHTS.fullmatch, names):
        model_files.update([name, f"{name}.md", "Modelfile", f"{Path(name).stem}.Modelfile"])
    return model_files


def _could_be_on_hub(name: str) -> bool:
    if not _HUB_NAME.fullmatch(name):
        return False
    path = Path(name)
    in_local_folder = len(path.parts) > 1 and path.parent.is_dir()
    return not _FILE_SUFFIX.fullmatch(path.suffix) and not in_local_folder
