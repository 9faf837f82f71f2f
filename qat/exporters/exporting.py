"""`export`, and what all exporters share: checks first, a staged write, and reading it back."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from qat.conversion.modes import check_merged, check_prepared, quantized_layers, tensor_scaled
from qat.conversion.prepare import reconfigure, share_weight_scale
from qat.exporters import EXPORTERS
from qat.exporters.base import Exporter, Tokenizer
from qat.exporters.card import Card, card_of, is_card, kept_names
from qat.layers.base import QuantizedLayer
from qat.layers.quantizer import Quantizer
from qat.qtypes import QType
from qat.storage import packed
from qat.storage.pretrained import load_processor
from qat.storage.saved import MANIFEST, origin_of
from qat.storage.side_files import SIDE_FOLDERS, copy_files, side_files
from qat.utils.files import PathLike, staged
from qat.utils.scratch import scratch_near

if TYPE_CHECKING:
    from transformers import PreTrainedModel


logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Exported:
    path: Path
    format: str
    nbytes: int
    """Everything that was written."""
    bits: float
    """Stored bits for each quantized weight, scales included."""

    def __str__(self) -> str:
        return (
            f"Wrote and verified {self.path} ({self.format}): {self.nbytes / 1e6:,.1f} MB, "
            f"{self.bits:.2f} bits for each quantized weight."
        )


@torch.no_grad()
def export(
    model: nn.Module,
    path: PathLike,
    format: str = "packed",
    *,
    tokenizer: Tokenizer = None,
    overwrite: bool = False,
    source: str | None = None,
    kl: float | None = None,
    general_kl: float | None = None,
    learned_labels: bool = False,
    saved: PathLike | None = None,
    finetuned: bool = False,
) -> Exported:
    """Write the very codes and scales that `model` computes with, and check them on disk.

    A folder also gets the side files of the model's source, and its other tensors as they were.
    The model card is its `README.md`; beside a file, it is `FILE.md`.

    Args:
        model: A prepared model without adapters, or a packed one.
        path: The folder to write, or for "gguf" the file.
        format: "packed", "compressed-tensors", "vllm" or "gguf".
        tokenizer: By default the one beside the model's own files.
        overwrite: Whether to replace an earlier export.
        source: For the card: the float model's name, if not the one that `model` was opened by.
        kl: For the card: the KL to the float model, as `qat.evaluate` measured it.
        general_kl: For the card: the same on general text.
        learned_labels: For the card: whether the quantized model was trained on labels.
        saved: For the card: where `qat.save` wrote this model, so that `qat verify` finds it.
        finetuned: For the card: whether the source was fine-tuned; `kl` is then to the result.

    Returns:
        What was written: `path`, `nbytes`, and `bits` for each quantized weight.

    Raises:
        ValueError: The runtime cannot hold a layer, `path` is in use, or the file did not read
            back. Nothing at `path` has changed then.
    """
    exporter, path = exporter_for(format), Path(path)
    if path.exists() and (path.is_file() or any(path.iterdir())):
        if not overwrite:
            raise ValueError(f"{path} exists; choose another path, or ask to overwrite it")
        if path.is_dir() and (exporter.file_name or not (is_export(path) and _is_plain(path))):
            raise ValueError(f"{path} is a folder that no export made, so it is not overwritten")
    tokenizer = _own_tokenizer(model) if tokenizer is None else tokenizer
    check(model, format, tokenizer)
    check_merged(model)
    if not exporter.runs_our_layers:
        for name, keeper in tensor_scaled(model).items():
            is_layer = isinstance(keeper, Quantizer)
            if (keeper.input_range if is_layer else keeper.key_range) is None:
                raise ValueError(
                    f"{name} has a dynamic input scale; call qat.calibrate_inputs first"
                )
    files = side_files(model, tokenizer)
    card = Card(
        model, path, format, files, source, kl, saved, finetuned or learned_labels, general_kl
    )
    with staged(path) as draft, scratch_near(draft):
        stored_bytes, weights = exporter.write(model, draft, tokenizer)
        try:
            exporter.verify(model, draft)
        except ValueError as error:
            raise ValueError(f"{error}, so nothing was exported") from error
        bits, is_folder = 8 * stored_bytes / max(weights, 1), draft.is_dir()
        if is_folder:
            others = kept_names(files).items()
            copy_files(
                {new: files[old] for new, old in others if not (draft / new).exists()}, draft
            )
        elif unused := origin_of(model).unused:
            message = "%s has no place for %d tensors that the model does not use, such as %s."
            logger.warning(message, format, len(unused), min(unused))
        text = card.text(_size(draft), bits, exporter.usage(model, draft.name), is_folder)
        beside = exporter.companions(model, path, tokenizer)
        if is_folder:
            card_of(draft, True).write_bytes(text.encode(errors="replace"))
        else:
            beside[card_of(path, False).name] = text
    _write_beside(path, beside, overwrite)
    return Exported(path, format, _size(path), bits)


def check(model: nn.Module, format: str, tokenizer: Tokenizer) -> None:
    """Refuse, by layer name, what the runtime cannot hold."""
    exporter = exporter_for(format)
    check_prepared(model)
    if problems := exporter.unheld(model):
        lines = [
            f"{names[0]}{f' and {len(names) - 1} more' if names[1:] else ''}: {problem}"
            for problem, names in problems.items()
        ]
        raise ValueError(f"{format} cannot hold {'. Nor '.join(lines)}")
    exporter.check(model, tokenizer)


def adapt(model: nn.Module, format: str, share_scales: bool) -> None:
    """Give each layer the runtime's variant of its formats: its scale rules and scale types."""
    exporter, layers = exporter_for(format), quantized_layers(model)
    specs = {name: exporter.as_served(layer.spec) for name, layer in layers.items()}
    for old, new in {layers[name].spec: spec for name, spec in specs.items()}.items():
        if old != new:
            logger.info("For %s, %s becomes %s.", format, old, new)
    if any(layers[name].spec != spec for name, spec in specs.items()):
        reconfigure(model, specs, share_scales)
    for names in exporter.joined(model) if share_scales else ():
        share_weight_scale(model, names)


def exporter_for(format: str) -> Exporter:
    try:
        return EXPORTERS[format]()
    except ModuleNotFoundError as error:
        if (error.name or "qat").startswith("qat"):
            raise
        library = str(error.name).partition(".")[0].replace("_", "-")
        raise ValueError(f"this export needs a library; run: pip install {library}") from None


def expected_bytes(
    model: "PreTrainedModel", format: str, source: torch.dtype, unchanged: Collection[Tensor]
) -> int:
    """The size of the export, from shapes alone. `source` is the checkpoint's dtype."""
    vocabulary = getattr(model.config.get_text_config(), "vocab_size", 0)
    words = vocabulary * exporter_for(format).vocabulary_bytes
    return weight_bytes(model, format, source, unchanged) + words


def weight_bytes(
    model: nn.Module, format: str, source: torch.dtype, unchanged: Collection[Tensor]
) -> int:
    """The part of that which the values of the parameters take."""
    exporter, sizes = exporter_for(format), dict[tuple[Tensor, QType | None], int]()
    for module in set(model.modules()) - exporter.left_out(model):
        formats = module.quantizers() if isinstance(module, QuantizedLayer) else {}
        for name, parameter in module.named_parameters(recurse=False):
            qtype = formats[name].spec.weight if name in formats else None
            sizes[parameter, qtype] = (
                exporter.float_bytes(parameter, source, parameter in unchanged)
                if qtype is None
                else packed_bytes(parameter, qtype)
            )
    return sum(sizes.values())


def packed_bytes(parameter: Tensor, qtype: QType) -> int:
    fmt, count = qtype.format, parameter.numel()
    rows = count // parameter.shape[-1] if fmt.span == "row" else 0
    return int(count * qtype.bits + rows * fmt.rule.bits(fmt)) // 8


def _write_beside(path: Path, texts: dict[str, str], overwrite: bool) -> None:
    for name, text in texts.items():
        file = path.with_name(name)
        if file.is_dir() or (file.exists() and not (overwrite or is_card(file))):
            if file.is_dir() or file.read_bytes() != text.encode():
                logger.warning("%s exists, and is left as it is; overwriting replaces it.", file)
            continue
        with staged(file) as draft:
            draft.write_bytes(text.encode(errors="replace"))


def _size(path: Path) -> int:
    files = [p for p in path.rglob("*") if p.is_file()] if path.is_dir() else [path]
    return sum(file.stat().st_size for file in files)


def is_export(folder: Path) -> bool:
    marks = (folder / MANIFEST, folder / "config.json")
    texts = (mark.read_text(errors="replace") for mark in marks if mark.is_file())
    return any(packed.FORMAT in text or "quantization_config" in text for text in texts)


def _is_plain(folder: Path) -> bool:
    return all(p.is_file() or SIDE_FOLDERS.fullmatch(p.name) for p in folder.iterdir())


def _own_tokenizer(model: nn.Module) -> Tokenizer:
    name = getattr(getattr(model, "config", None), "name_or_path", "")
    if not name or not hasattr(model, "generate") or model.main_input_name != "input_ids":
        return None
    try:
        return load_processor(name)
    except ValueError as error:
        logger.warning("Exporting without a tokenizer: %s", error)
        return None
