"""Recognising unrecorded exports: those of earlier releases, which kept no list of their files."""

import re
from pathlib import Path

from qat.exporters.record import RUNTIME_FILES, files_in
from qat.exporters.source_card import README, front_matter, read_text, tags_of
from qat.storage import packed
from qat.storage.saved import MANIFEST, is_saved
from qat.utils.files import read_settings

_FRONT_KEYS = {
    "license",
    "license_name",
    "license_link",
    "tags",
    "base_model",
    "base_model_relation",
    "qat",
}
_WHOLE_CARD = re.compile(
    r"---\n(?s:.*?)\n---\n\n"
    r"# `.*`, (fine-tuned and )?quantized\n\n"
    r"A \S+ export that holds the very codes and scales that were trained\.\n\n"
    r"- \*\*Source:\*\* (`.*`|Not recorded)\n"
    r"- \*\*Licence:\*\* (.*`|The source states none; its terms still apply)\n"
    r"- \*\*Size:\*\* \S+ MB, \S+ bits for each quantized weight\n"
    r"- \*\*KL to the [\w -]+:\*\* "
    r"(Not measured|\S+ on held-out data, measured before the export)\n\n"
    r"## Formats\n\n(\|.*\|\n)+\n"
    r"## Running it\n\nFrom the folder that holds `.*`\.\n"
    r"(\n(### (qat|transformers|transformers, with qat|vLLM|llama\.cpp|Ollama)"
    r"|## The source's `.*`)"
    r"\n\n(?P<fence>`{3,})\n((?!(?P=fence)).*\n)*(?P=fence)\n)*"
    r"(\n## The source's own card\n\nIt is kept unchanged: `.*`\.\n)?"
)
# Other writers of GGUF begin with other keys, and llama-quantize moves two of these to the end.
_FIRST_GGUF_KEYS = [
    "general.architecture",
    "general.name",
    "general.file_type",
    "general.quantization_version",
]


def _card_of(export: Path) -> Path:
    if export.is_dir():
        return export / README
    return export.with_name(f"{export.name}.md")


def is_plain_card(path: Path) -> bool:
    """Tell whether the file is the card of an unrecorded export, with nothing added."""
    tags = tags_of(path)
    if len(tags) != 2 or tags[0] != "qat":
        return False
    has_known_keys = front_matter(path).keys() <= _FRONT_KEYS
    return has_known_keys and _WHOLE_CARD.fullmatch(read_text(path)) is not None


def exported_files(folder: Path) -> list[str]:
    """List the files of an unrecorded export. There are none unless it certainly is one."""
    if not (_is_packed(folder) or _is_compressed(folder)):
        return []
    names = list(filter(RUNTIME_FILES.fullmatch, files_in(folder)))
    if is_plain_card(folder / README):
        names.append(README)
    return [name for name in names if name != "adapter_config.json"]


def is_gguf_export(path: Path) -> bool:
    """Tell whether the file has the header of an unrecorded export, and its card beside it."""
    card = _card_of(path)
    if tags_of(card)[:2] != ["qat", "gguf"]:
        return False
    if f"**Size:** {path.stat().st_size / 1e6:,.1f} MB" not in read_text(card):
        return False
    try:
        import gguf

        keys = [key for key in gguf.GGUFReader(path).fields if not key.startswith("GGUF.")]
    except (ImportError, ValueError, IndexError):
        return False
    return keys[: len(_FIRST_GGUF_KEYS)] == _FIRST_GGUF_KEYS


def carded_model(export: Path) -> Path | None:
    """Return the saved model that an unrecorded export's card names, if it is still there."""
    entry = front_matter(_card_of(export)).get("qat")
    if not isinstance(entry, dict) or entry.get("version") != 1:
        return None
    folder = export.resolve().parent / str(entry.get("trained_model"))
    if not is_saved(folder):
        return None
    return folder


def quant_method(folder: Path) -> str | None:
    """Return what the folder's config says it is quantized with."""
    try:
        return str(read_settings(folder / "config.json")["quantization_config"]["quant_method"])
    except (ValueError, KeyError, TypeError):
        return None


def has_packed_manifest(folder: Path) -> bool:
    """Tell whether the folder's `qat.json` says that it is a packed export."""
    try:
        return bool(read_settings(folder / MANIFEST, max_bytes=2**28)["format"] == packed.FORMAT)
    except (ValueError, KeyError, TypeError):
        return False


def _is_packed(folder: Path) -> bool:
    """Tell whether the folder is a packed export, by the header of its weights too."""
    if not has_packed_manifest(folder):
        return False
    try:
        packed.read_manifest(folder)
    except ValueError:
        return False
    return True


def _is_compressed(folder: Path) -> bool:
    """Tell whether we wrote this compressed-tensors folder. Only the card shows whose it is."""
    card = folder / README
    if tags_of(card)[:2] not in (["qat", "compressed-tensors"], ["qat", "vllm"]):
        return False
    is_checkpoint = (folder / "trainer_state.json").exists()
    return quant_method(folder) == "compressed-tensors" and not is_checkpoint
