"""Lists the side files of a model: what belongs to it beside its weights and `config.json`.

A model's folder may also hold a user's data, scripts and secrets. So a file counts only if a
library gives it that very name, or if another file that counts refers to it.
"""

import ast
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from qat.storage.json_files import read_json

CONFIG = "config.json"
GENERATION = "generation_config.json"
TOKENIZER_CONFIG = "tokenizer_config.json"

# Each of these expressions matches the paths of one kind of file within a model's folder.
VOCABULARY = re.compile(
    r"tokenizer(\.\d+(\.\d+)*)?\.json|tokenizer\.model(\.v\d+)?|tekken\.json|tiktoken\.model"
    r"|vocab\.(json|txt)|merges\.txt|bpe\.codes|dict\.txt|prophetnet\.tokenizer"
    r"|(spiece|sentencepiece|sentencepiece\.bpe|spm|spm_char)\.model|(source|target)\.spm"
    r"|(entity_vocab|target_vocab|vocab-src|vocab-tgt|word_shape|word_pronunciation)\.json"
    r"|(normalizer|emoji|byte_maps)\.json"
)
TEMPLATE = re.compile(r"chat_template\.jinja|additional_chat_templates/[\w.-]+\.jinja")
TOKENIZER = re.compile(
    rf"{VOCABULARY.pattern}|{TEMPLATE.pattern}"
    r"|(tokenizer_config|special_tokens_map|added_tokens)\.json"
)
PROCESSOR = re.compile(
    r"(preprocessor|video_preprocessor|processor|audio_tokenizer)_config\.json|chat_template\.json"
    rf"|\w+_tokenizer/({TOKENIZER.pattern})"
)
LICENCE = re.compile(
    r"(adapter_)?((model|code|weights|third[-_]party|acceptable)[-_ ])?"
    r"(licen[cs]es?|copying|notices?|(prohibited_)?use_policy)"
    r"([-_. ](model|code|weights|agreement|en|zh|cn|mit|(apache|llama|gemma|qwen|cc-by)[\w.-]*?))?"
    r"(\.(txt|md|rst|pdf))?"
    r"|[\w .-]*(community license|license agreement)[\w .-]*",
    re.IGNORECASE,
)
CARD = re.compile(r"(source_|adapter_)?readme(\.\d+)?(\.(md|txt|rst))?", re.IGNORECASE)
_OTHER = re.compile(
    r"generation_config\.json|custom_generate/(generate\.py|requirements\.txt)"
    # These are sentence-transformers'.
    r"|(modules|config_sentence_transformers|sentence_\w+_config|1_Pooling/config)\.json"
)
_KINDS = (TOKENIZER, PROCESSOR, LICENCE, CARD, _OTHER)
_SUBFOLDER = re.compile(r"additional_chat_templates|custom_generate|1_Pooling|\w+_tokenizer")

_FILES_WITH_AUTO_MAP = (
    CONFIG,
    TOKENIZER_CONFIG,
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "processor_config.json",
)
_SENTENCE_MODULE_FILES = (CONFIG, "model.safetensors", "pytorch_model.bin")


def has_known_name(name: str) -> bool:
    """Return whether a file counts by its path within the model's folder alone."""
    return any(kind.fullmatch(name) for kind in _KINDS)


def known_files(folder: Path) -> dict[str, Path]:
    """Return the files in `folder` that count, by their paths within it."""
    paths = list(folder.iterdir())
    for subfolder in folder.iterdir():
        if _SUBFOLDER.fullmatch(subfolder.name) and subfolder.is_dir():
            paths += subfolder.iterdir()
    names = {path.relative_to(folder).as_posix() for path in paths}
    names = set(filter(has_known_name, names)) | referenced_names(folder)
    return {name: folder / name for name in sorted(names) if (folder / name).is_file()}


def referenced_names(folder: Path) -> set[str]:
    """Return the files that the configs, code and card in `folder` name. Some may not exist."""
    names = set(_linked_licence(folder))
    classes: list[str] = []
    for name in _FILES_WITH_AUTO_MAP:
        if (folder / name).is_file():
            classes += _auto_classes(read_json(folder / name))
    for module in _sentence_modules(folder):
        classes.append(str(module.get("type")))
        if module.get("path"):
            names.update(f"{module['path']}/{name}" for name in _SENTENCE_MODULE_FILES)

    # "owner/repository--module.Class" names code that lies in another repository.
    modules = [name.rpartition(".")[0] for name in classes if "--" not in name]
    code_files = [f"{module.replace('.', '/')}.py" for module in modules]
    names |= _with_dependencies(folder, code_files)
    return set(filter(_stays_inside, names))


def _with_dependencies(folder: Path, code_files: list[str]) -> set[str]:
    """Return these Python files, and all that they need, directly or through other code."""
    names = set()
    pending = list(code_files)
    while pending:
        name = pending.pop()
        if name in names or not _stays_inside(name):
            continue
        names.add(name)
        if name.endswith(".py") and (folder / name).is_file():
            pending += _needed_by_code(folder, name)
    return names


def _stays_inside(name: str) -> bool:
    """Return whether a relative path leads neither out of its folder nor to a hidden file."""
    path = PurePosixPath(name.replace("\\", "/"))
    return not path.is_absolute() and not any(part.startswith(".") for part in path.parts)


def _auto_classes(settings: object) -> Iterator[str]:
    """Yield the classes in every `auto_map`, nested configs included."""
    if not isinstance(settings, dict):
        return
    auto_map = settings.get("auto_map") or {}
    entries = [auto_map]  # older tokenizers give their one entry bare
    if isinstance(auto_map, dict):
        entries = list(auto_map.values())
    for entry in entries:
        if isinstance(entry, list):  # a tokenizer's slow and fast class
            yield from filter(None, entry)
        elif isinstance(entry, str):
            yield entry
    for value in settings.values():
        yield from _auto_classes(value)


def _sentence_modules(folder: Path) -> list[dict[str, object]]:
    """Return the modules that sentence-transformers runs, in order."""
    path = folder / "modules.json"
    if not path.is_file():
        return []
    modules = read_json(path, list)
    if not all(isinstance(module, dict) for module in modules):
        raise ValueError(f"{path} is no list of sentence-transformers' modules; mend or remove it")
    return list(modules)


def _linked_licence(folder: Path) -> list[str]:
    """Return the file that the card's front matter gives as `license_link`, if it gives one."""
    if not (folder / "README.md").is_file():
        return []
    card = (folder / "README.md").read_text(encoding="utf-8", errors="replace")
    return re.findall(r"^license_link: *[\"']?(?:\./)?([^\"':/\r\n]+?)[\"']?\s*$", card, re.M)


def _needed_by_code(folder: Path, name: str) -> Iterator[str]:
    """Yield what a Python file imports from beside it, and the vocabularies that it declares."""
    try:
        tree = ast.parse((folder / name).read_bytes())
    except (SyntaxError, ValueError) as error:
        raise ValueError(f"{folder / name} is not valid Python ({error}); mend it") from None
    parents = PurePosixPath(name).parents
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom) and 0 < node.level <= len(parents):
            module = parents[node.level - 1].joinpath(*(node.module or "").split("."))
            for imported in (module, *(module / alias.name for alias in node.names)):
                yield f"{imported}.py"
                yield str(imported / "__init__.py")
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Dict):
            if ast.unparse(node.targets[0]).lower() != "vocab_files_names":
                continue
            for value in node.value.values:
                if isinstance(value, ast.Constant):
                    yield str(value.value)
