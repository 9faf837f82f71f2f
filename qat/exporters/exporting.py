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
from qat.exporters import EXPORTERS, seal
from qat.exporters.base import Exporter, Tokenizer
from qat.exporters.card import Card
from qat.exporters.destination import Destination, card_name
from qat.exporters.finite import check_finite
from qat.exporters.record import RECORD, digest_of, files_in, remember_model
from qat.exporters.source_card import README, is_readme, kept_names, publishable
from qat.layers.base import QuantizedLayer
from qat.layers.quantizer import Quantizer
from qat.qtypes import QType
from qat.storage.processors import own_tokenizer
from qat.storage.provenance import source_files, source_of
from qat.storage.saved import is_saved
from qat.storage.side_files import copy_files, side_files
from qat.utils.files import PathLike
from qat.utils.scratch import scratch_near
from qat.utils.staging import workspace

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
    saved: PathLike | None = None,
    finetuned: bool = False,
    learned_labels: bool = False,
) -> Exported:
    """Write the very codes and scales that `model` computes with, and check them on disk.

    A folder also gets the side files of the model's source, and its other tensors as they were.
    The model card is its `README.md`; beside a file, it is `FILE.md`.

    Args:
        model: A prepared model without adapters, or a packed one.
        path: The folder to write, or for "gguf" the file.
        format: "packed", "compressed-tensors", "vllm" or "gguf".
        tokenizer: By default the one beside the model's own files.
        overwrite: Whether to replace an earlier export. Files that it did not write, or that were
            changed since, are never replaced.
        source: For the card: the float model's name, if not the one that `model` was opened by.
            An empty name says that there is none.
        kl: For the card: the KL to the float model on your data, as `qat.evaluate` measured it.
        general_kl: For the card: the KL to the float model on general text.
        saved: Where `qat.save` wrote this model, so that `qat verify` finds it on this machine.
        finetuned: For the card: whether the source was fine-tuned; the KL is then to the result.
        learned_labels: For the card: whether the quantized model itself was trained on labels.

    Returns:
        What was written: `path`, `nbytes`, and `bits` for each quantized weight.

    Raises:
        ValueError: The runtime cannot hold a layer, a tensor is not finite, `path` is in use, or
            the file did not read back. Nothing at `path` has changed then.
    """
    exporter, path = exporter_for(format), Path(path)
    destination = Destination(path, exporter.file_name is None, overwrite)
    if tokenizer is None and hasattr(model, "generate") and model.main_input_name == "input_ids":
        tokenizer = own_tokenizer(model)
    check(model, format, tokenizer)
    check_merged(model)
    if not exporter.runs_our_layers:
        _check_frozen_inputs(model)
    check_finite(model)
    if source is None:
        source = _source_name(model)
    card = Card(
        model=model,
        name=destination.path.name,
        format=format,
        files=source_files(source_of(model)),
        source=source,
        kl=kl,
        general_kl=general_kl,
        finetuned=finetuned,
        learned_labels=learned_labels,
    )
    with workspace(destination.path) as scratch, scratch_near(scratch):
        draft = scratch / destination.path.name
        stored_bytes, weights = write_draft(model, exporter, draft, tokenizer, source)
        try:
            exporter.verify(model, draft)
        except ValueError as error:
            raise ValueError(f"{error}, so nothing was exported") from error
        bits = 8 * stored_bytes / max(weights, 1)
        if draft.is_dir():
            nbytes = _finish_folder(exporter, draft, destination, card, tokenizer, bits)
        else:
            nbytes = _finish_file(exporter, draft, destination, card, tokenizer, bits)
    if saved is not None:
        remember_model(path, Path(saved))
    return Exported(path, format, nbytes, bits)


def write_draft(
    model: nn.Module, exporter: Exporter, draft: Path, tokenizer: Tokenizer, source: str | None
) -> tuple[int, int]:
    """Write all of an export but its card and its record, and return what `Exporter.write` does."""
    sizes = exporter.write(model, draft, tokenizer)
    if draft.is_dir():
        for name in filter(is_readme, files_in(draft)):  # Only the public ones go in, just below.
            (draft / name).unlink()
        cards = {
            name: path for name, path in source_files(source_of(model)).items() if is_readme(name)
        }
        files = publishable(side_files(model, tokenizer) | cards, source)
        places = kept_names(files).items()
        copy_files({new: files[old] for new, old in places if not (draft / new).exists()}, draft)
    return sizes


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
    for limit in exporter.limits(model, tokenizer):
        logger.warning("%s", limit)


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


def _check_frozen_inputs(model: nn.Module) -> None:
    for name, keeper in tensor_scaled(model).items():
        if isinstance(keeper, Quantizer):
            is_dynamic = keeper.input_range is None
        else:
            is_dynamic = keeper.key_range is None
        if is_dynamic:
            raise ValueError(f"{name} has a dynamic input scale; call qat.calibrate_inputs first")


def _finish_folder(
    exporter: Exporter,
    draft: Path,
    destination: Destination,
    card: Card,
    tokenizer: Tokenizer,
    bits: float,
) -> int:
    """Add the card, move the folder into place, and return its size."""
    usage = exporter.usage(card.model, draft.name)
    text = card.text(_size(draft), bits, usage, exporter.limits(card.model, tokenizer), None)
    (draft / README).write_bytes(text.encode(errors="replace"))
    nbytes = _size(draft)
    destination.take_folder(draft, card.format)
    return nbytes + (destination.path / RECORD).stat().st_size


def _finish_file(
    exporter: Exporter,
    draft: Path,
    destination: Destination,
    card: Card,
    tokenizer: Tokenizer,
    bits: float,
) -> int:
    """Write the card and the companions, move all into place, and return the file's size."""
    seal.seal(draft)
    nbytes = _size(draft)
    usage = exporter.usage(card.model, draft.name)
    texts = {}
    for companion in exporter.companions(card.model, destination.path, tokenizer):
        texts[companion.name] = companion.text
        usage |= companion.usage
    checksum = seal.stated_checksum(draft) or digest_of(draft)
    limits = exporter.limits(card.model, tokenizer)
    texts[card_name(destination.path)] = card.text(nbytes, bits, usage, limits, checksum)
    for name, text in texts.items():
        draft.with_name(name).write_bytes(text.encode(errors="replace"))
        seal.seal(draft.with_name(name))
    destination.take_file(draft, [draft.with_name(name) for name in texts])
    if texts:
        logger.info("Beside %s: %s.", draft.name, ", ".join(texts))
    return nbytes


def _size(path: Path) -> int:
    if path.is_file():
        return path.stat().st_size
    return sum((path / name).stat().st_size for name in files_in(path))


def _source_name(model: nn.Module) -> str:
    """Return the name that the model was opened by, unless that is a folder of our own."""
    name = getattr(getattr(model, "config", None), "name_or_path", "")
    if name and is_saved(name):
        return ""
    return name
