"""Opens the tokenizer or processor of a model's source."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from qat.storage import known_files as known
from qat.storage.errors import explaining
from qat.storage.json_files import read_json
from qat.storage.places import Place
from qat.storage.provenance import source_files, source_of
from qat.storage.side_files import check_readable
from qat.storage.tokenizer_files import write_files

if TYPE_CHECKING:
    from transformers import PreTrainedModel, PreTrainedTokenizerBase


def load_processor(
    name: str,
    auto_class: str = "AutoTokenizer",
    trust_remote_code: bool = False,
    revision: str | None = None,
) -> "PreTrainedTokenizerBase":
    """Open the tokenizer or processor in the folder `name`, or that `revision` on the hub."""
    options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    if revision is not None:
        options["revision"] = revision
    with explaining(name, _noun(auto_class)):
        files = {}
        if Path(name).is_dir():
            files = known.known_files(Path(name))
        return _open(name, files, auto_class, options)


def source_processor(
    places: Sequence[Place], auto_class: str = "AutoTokenizer", trust_remote_code: bool = False
) -> "PreTrainedTokenizerBase":
    """Open a source's tokenizer or processor. An adapter's files come before those of its base."""
    base = places[0]
    options = {"trust_remote_code": trust_remote_code}
    files = source_files(places, follow_links=True)
    base_files = base.files()
    if all(base_files.get(name) == path for name, path in _processor_files(files).items()):
        with explaining(base.address, _noun(auto_class)):
            return _open(base.address, files, auto_class, options | base.hub_options())

    # Transformers reads one folder, so the files of both are put in one.
    folder = Path(tempfile.mkdtemp())
    try:
        with explaining(places[-1].address, _noun(auto_class)):
            write_files(files | {known.CONFIG: base.folder / known.CONFIG}, folder)
            processor = _open(str(folder), files, auto_class, options)
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(processor, shutil.rmtree, folder, ignore_errors=True)
    if hasattr(processor, "name_or_path"):
        processor.name_or_path = places[-1].name
    return processor


def own_tokenizer(model: "PreTrainedModel") -> "PreTrainedTokenizerBase | None":
    """Open the tokenizer of the model's source, unless it has none or its code may not run."""
    places = source_of(model)
    files = source_files(places, follow_links=True)
    config_file = files.get(known.TOKENIZER_CONFIG)
    has_code = config_file is not None and "auto_map" in read_json(config_file)
    # The user has trusted the source's code if the model itself runs some.
    is_trusted = type(model).__module__.startswith("transformers_modules.")
    if has_code and not is_trusted:
        return None
    if not has_code and not any(map(known.VOCABULARY.fullmatch, files)):
        return None
    return source_processor(places, "AutoTokenizer", is_trusted)


def _open(
    address: str, files: Mapping[str, Path], auto_class: str, options: Mapping[str, Any]
) -> "PreTrainedTokenizerBase":
    """Open a processor through transformers. If one of its `files` is broken, name that one."""
    import transformers

    files = _processor_files(files)
    check_readable(files)
    try:
        processor = getattr(transformers, auto_class).from_pretrained(address, **options)
    except Exception:
        # Its errors name no file. Vocabularies are large, so they are parsed only now.
        for name, path in files.items():
            if name.endswith(".json"):
                read_json(path)
        raise
    if auto_class == "AutoTokenizer" and not processor("a", add_special_tokens=False)["input_ids"]:
        raise OSError("it has no vocabulary; name one with --tokenizer")
    return processor


def _processor_files(files: Mapping[str, Path]) -> dict[str, Path]:
    """Return those side files that a tokenizer or a processor reads."""
    return {
        name: path
        for name, path in files.items()
        if known.TOKENIZER.fullmatch(name) or known.PROCESSOR.fullmatch(name)
    }


def _noun(auto_class: str) -> str:
    return "tokenizer" if auto_class == "AutoTokenizer" else "processor"
