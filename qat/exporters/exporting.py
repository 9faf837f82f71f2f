"""What other packages ask of a target: to check a model, adapt it, size it and export it."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

from qat.conversion.modes import (
    check_merged,
    check_prepared,
    quantized_layers,
    quantizers,
    sharing_copy,
    tensor_scaled,
)
from qat.conversion.prepare import reconfigure, share_weight_scale
from qat.exporters import EXPORTERS
from qat.exporters.base import Exporter, Tokenizer
from qat.exporters.card import Card
from qat.exporters.destination import Destination
from qat.exporters.drafts import finish_file, finish_folder, write_draft
from qat.exporters.finite import check_finite
from qat.exporters.model_notes import remember_model
from qat.exporters.problems import refusal
from qat.layers import LayerSpec
from qat.layers.base import QuantizedLayer
from qat.layers.quantizer import Quantizer
from qat.pipeline.packing import packed_copy
from qat.pipeline.placement import InPlace, Placement
from qat.qtypes import QType
from qat.storage.plain_model import merged_copy, needs_plain_copy
from qat.storage.processors import own_tokenizer
from qat.storage.provenance import source_files, source_of
from qat.storage.saved import is_saved
from qat.utils import fsdp
from qat.utils.files import PathLike
from qat.utils.scratch import scratch_near
from qat.utils.staging import workspace

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

TUNED = "trainer"
"""The entry in the `history` of a quantizer whose model has learned under a `Trainer`."""


@dataclass(frozen=True)
class Exported:
    """What `export` has written."""

    path: Path
    format: str
    nbytes: int
    """The size of everything that was written."""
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
    placement: Placement | None = None,
) -> Exported:
    """Write the very codes and scales that `model` computes with, and check them on disk.

    A folder also gets the side files of the model's source, and its other tensors as they were.
    The model card is its `README.md`; beside a file, it is `FILE.md`.

    Args:
        model: A prepared model, any or all of whose layers may be packed. It does not change. A
            PEFT adapter from `QuantizationCallback` is merged into a copy. If FSDP2 has sharded
            the model, every process must make this call, and rank 0 writes.
        path: The folder to write, or for "gguf" the file.
        format: "packed", "compressed-tensors", "vllm", "gguf", "onnx" or "mlx".
        tokenizer: By default the one beside the model's own files.
        overwrite: Whether to replace an earlier export. Files that it did not write, or that were
            changed since, are never replaced.
        source: For the card: the float model's name, if not the one that `model` was opened by.
            An empty name says that there is none.
        kl: For the card: the KL to the float model on your data, as `qat.evaluate` measured it.
        general_kl: For the card: the KL to the float model on general text.
        saved: Where `qat.save` wrote this model, so that `qat verify` finds it on this machine.
        finetuned: For the card: whether the source was fine-tuned; the KL is then to the result.
        learned_labels: For the card: whether the quantized model itself was trained on labels. One
            that has trained under `QuantizationCallback` tells that itself.
        placement: Only for the commands, whose models rest in files: where to pack the layers.

    Returns:
        What was written: `path`, `nbytes`, and `bits` for each quantized weight.

    Raises:
        ValueError: The runtime cannot hold a layer, a tensor is not finite, `path` is in use, or
            the file did not read back. Nothing at `path` has changed then.
    """
    format = EXPORTERS.name_of(format)
    exporter = exporter_for(format)
    path = Path(path)
    destination = Destination(path, is_folder=exporter.file_name is None, overwrite=overwrite)
    if needs_plain_copy(model):
        with scratch_near(path):
            plain = merged_copy(model)
        export_plain = partial(
            export,
            plain,
            path,
            format,
            tokenizer=tokenizer,
            overwrite=overwrite,
            source=source,
            kl=kl,
            general_kl=general_kl,
            saved=saved,
            finetuned=finetuned,
            learned_labels=learned_labels,
            placement=InPlace(fsdp.compute_device(model)),
        )
        if fsdp.is_fsdp(model):
            return fsdp.on_rank_zero(export_plain)
        return export_plain()

    learned_labels |= any(TUNED in quantizer.history for quantizer in quantizers(model))
    if tokenizer is None and hasattr(model, "generate") and model.main_input_name == "input_ids":
        tokenizer = own_tokenizer(model)
    if source is None:
        source = _source_name(model)

    check(model, format, tokenizer)
    check_merged(model)
    if not exporter.holds_dynamic_scales:
        _check_frozen_inputs(model)

    with workspace(destination.path) as scratch, scratch_near(scratch):
        if placement is not None:
            model = packed_copy(model, placement)
        check_finite(model)
        draft = scratch / destination.path.name
        quantized_bytes, weights = write_draft(model, exporter, draft, tokenizer, source)
        try:
            exporter.verify(model, draft)
        except ValueError as error:
            raise ValueError(f"{error}, so nothing was exported") from error
        card = Card(
            model=model,
            name=destination.path.name,
            format=format,
            bits=8 * quantized_bytes / max(weights, 1),
            files=source_files(source_of(model)),
            source=source,
            kl=kl,
            general_kl=general_kl,
            finetuned=finetuned,
            learned_labels=learned_labels,
        )
        if draft.is_dir():
            nbytes = finish_folder(exporter, draft, destination, card, tokenizer)
        else:
            nbytes = finish_file(exporter, draft, destination, card, tokenizer)
    if saved is not None:
        remember_model(path, Path(saved))
    return Exported(path, format, nbytes, card.bits)


def check(model: nn.Module, format: str, tokenizer: Tokenizer) -> None:
    """Refuse, by layer name, what the runtime cannot hold. Log where it is not exact."""
    exporter = exporter_for(format)
    check_prepared(model)
    problems = exporter.problems(model, tokenizer)
    if problems:
        raise ValueError(refusal(format, problems))
    for limit in exporter.limits(model, tokenizer):
        logger.warning("%s", limit)


def adapt(model: nn.Module, format: str, share_scales: bool) -> None:
    """Give each layer the runtime's variant of its formats: its scale rules and scale types."""
    for change in adapt_to_all(model, [format], share_scales):
        logger.info("%s", change)


def adapt_to_all(model: nn.Module, formats: Sequence[str], share_scales: bool) -> list[str]:
    """Take each runtime's variant of the formats in turn, unless another then refuses a layer.

    Returns:
        A sentence on each change.
    """
    sentences = []
    for format in formats:
        exporter = exporter_for(format)
        before = {name: layer.spec for name, layer in quantized_layers(model).items()}
        after = {name: exporter.as_served(spec) for name, spec in before.items()}
        changes = {before[name]: spec for name, spec in after.items() if spec != before[name]}
        others = [other for other in formats if other != format]
        if changes and not _loses_layers(model, after, others):
            reconfigure(model, after, share_scales)
            sentences += [f"For {format}, {old} becomes {new}." for old, new in changes.items()]
    if share_scales:
        for format in formats:
            for names in exporter_for(format).joined(model):
                share_weight_scale(model, names)
    return sentences


def _loses_layers(model: nn.Module, specs: Mapping[str, LayerSpec], formats: Sequence[str]) -> bool:
    """Tell whether, with these specs, any runtime would refuse a layer that it now holds."""
    if not formats:
        return False
    trial = sharing_copy(model)
    reconfigure(trial, specs, share_scales=True)

    def refused(candidate: nn.Module, format: str) -> set[str]:
        problems = exporter_for(format).problems_of_layers(candidate)
        return {name for problem in problems for name in problem.layers}

    return any(refused(trial, format) - refused(model, format) for format in formats)


def exporter_for(format: str) -> Exporter:
    """Make the exporter of a target. If its library is missing, say how to install that."""
    try:
        return EXPORTERS[format]()
    except ModuleNotFoundError as error:
        if error.name is None or error.name.startswith("qat"):
            raise
        library = error.name.partition(".")[0].replace("_", "-")
        raise ValueError(f"this export needs a library; run: pip install {library}") from None


def expected_bytes(
    model: "PreTrainedModel", format: str, source: torch.dtype, unchanged: Collection[Tensor]
) -> int:
    """Forecast the size of the export from shapes alone, as `weight_bytes` and a tokenizer."""
    tokens = getattr(model.config.get_text_config(), "vocab_size", 0)
    tokenizer_bytes = tokens * exporter_for(format).vocabulary_bytes
    return weight_bytes(model, format, source, unchanged) + tokenizer_bytes


def weight_bytes(
    model: nn.Module, format: str, source: torch.dtype, unchanged: Collection[Tensor]
) -> int:
    """Return what the parameters of a model that is not packed will take in the export.

    `source` is the checkpoint's dtype, and `unchanged` has the parameters that will still fit it.
    """
    exporter = exporter_for(format)
    # A tied parameter is stored once for each format that it has.
    sizes: dict[tuple[Tensor, QType | None], int] = {}
    for module in set(model.modules()) - exporter.left_out(model):
        for name, parameter in module.named_parameters(recurse=False):
            qtype = None
            if isinstance(module, QuantizedLayer) and name in module.weight_names():
                qtype = module.spec.weight
            if qtype is None:
                nbytes = exporter.float_bytes(parameter, source, parameter in unchanged)
            else:
                nbytes = packed_bytes(parameter, qtype)
            sizes[parameter, qtype] = nbytes
    return sum(sizes.values())


def packed_bytes(parameter: Tensor, qtype: QType) -> int:
    """Return what the codes and scales of a parameter take in a format."""
    fmt = qtype.format
    bits = parameter.numel() * qtype.bits
    if fmt.span == "row":  # `qtype.bits` leaves out such scales, whose share depends on the width.
        rows = parameter.numel() // parameter.shape[-1]
        if parameter.ndim == 4:  # A convolution has one for each output channel.
            rows = len(parameter)
        bits += rows * fmt.rule.bits(fmt)
    return int(bits) // 8


def _check_frozen_inputs(model: nn.Module) -> None:
    """Refuse activations whose tensor scale is still measured at each call."""
    for name, observer in tensor_scaled(model).items():
        if isinstance(observer, Quantizer):
            is_dynamic = observer.input_range is None
        else:
            is_dynamic = observer.key_range is None
        if is_dynamic:
            raise ValueError(f"{name} has a dynamic input scale; call qat.calibrate_inputs first")


def _source_name(model: nn.Module) -> str:
    """Return the name of the float model, or an empty one if only a folder of ours is known."""
    name = getattr(getattr(model, "config", None), "name_or_path", "")
    if not name or not is_saved(name):
        return name
    # A trainer's checkpoint leads to the model that it was made from.
    places = source_of(model)
    if places and not is_saved(places[0].folder):
        return places[0].name
    return ""
