"""The reasons for which a run is refused, or stopped before it ships a wrong result."""

import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch

from qat.config.settings import TrainSettings
from qat.config.subject import Subject
from qat.conversion.manifest import describe, restore
from qat.conversion.probing import check_quantizers_run
from qat.exporters import exporting
from qat.layers import apex
from qat.layers.loss import UNLABELLED
from qat.tasks.causal_lm import CausalLM
from qat.training.loop import FP16_OVERFLOW
from qat.training.optimizers import AdamW8bit
from qat.training.pipeline import check_pipeline
from qat.training.tensor_parallel import check_split
from qat.training.world import World, fsdp_options
from qat.utils.batches import Inputs, as_dict, longest_sequence
from qat.utils.devices import autocast

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# A few steps move the held-out loss a little either way. A rise counts from this share of the
# source's loss, and from so many nats.
_TOLERATED_SHARE = 0.01
_TOLERATED_NATS = 0.01


def check_machine(settings: TrainSettings, world: World) -> None:
    """Refuse settings that these processes, or the installed libraries, cannot run."""
    if settings.eval_every and world.mode == "shard":
        raise ValueError("a pipeline cannot score on the way; leave out --eval-every")
    if settings.mixed_precision == "fp16" and world.splits_model:
        raise ValueError(f"{world.mode} needs --mixed-precision bf16 or no")
    if settings.optimizer == "adamw-8bit":
        if world.splits_model:
            raise ValueError(f"{world.mode} divides the optimizer's state; leave out --optimizer")
        AdamW8bit.library()
    if settings.low_bit_products and world.tp_size > 1:
        raise ValueError("--low-bit-products takes whole layers; use --parallel fsdp")
    if settings.backend == "apex":
        apex.chosen("apex", world.device)
    fsdp_options()


def check_task(settings: TrainSettings, subject: Subject) -> None:
    """Refuse settings that the model's task has no use for."""
    subject.check_data()
    for flag, value in (("--retain", settings.retain), ("--mix", settings.mix)):
        if value and subject.task.needs_data:
            raise ValueError(f"{flag} needs a causal language model, which can write its own text")


def check_outline(
    settings: TrainSettings, subject: Subject, outline: "PreTrainedModel", world: World
) -> None:
    """Refuse all that the converted model's shapes and the tokenizer can tell."""
    if isinstance(subject.task, CausalLM) and not subject.task.needs_data:
        allowed = longest_sequence(outline)
        lengths = {"--seq-len": settings.seq_len}
        if settings.eval_data and settings.eval_len:
            lengths["--eval-len"] = settings.eval_len
        for flag, length in lengths.items():
            if length > allowed:
                raise ValueError(f"{flag} is {length}, but this model allows {allowed}")
    if world.tp_size > 1:
        check_split(outline, world.tp_size)
    if world.mode == "shard":
        check_pipeline(outline, world.size)
    processor = None
    if not is_bare_forecast(settings):
        processor = subject.processor
    if settings.export is not None:
        exporting.check(outline, settings.export, processor)


def is_bare_forecast(settings: TrainSettings) -> bool:
    """Return whether this is a dry run on a folder that holds a config and nothing else."""
    if not settings.dry_run or settings.tokenizer is not None or settings.from_scratch:
        return False
    return {path.name for path in Path(settings.model).glob("*")} == {"config.json"}


def check_first_batch(
    settings: TrainSettings, subject: Subject, outline: "PreTrainedModel", batch: Inputs
) -> None:
    """Refuse what shows only once the model runs on the data."""
    if settings.learns and UNLABELLED in subject.task.labels(batch):
        flag = "--loss"
        if settings.finetune:
            flag = "--finetune"
        raise ValueError(f"the data has no labels for this task, so leave out {flag}")
    model = subject.source.open()
    restore(model, describe(outline))
    with subject.store.running(model):
        check_quantizers_run(model, batch)
    if settings.mixed_precision == "fp16" and settings.phases:
        device = subject.store.device
        with torch.no_grad(), subject.store.running(subject.model), autocast(device, "fp16"):
            logits = subject.task.predict(subject.model, as_dict(batch, device))
        if not logits.hidden.isfinite().all():
            raise ValueError(FP16_OVERFLOW)


def check_tuning_helped(source: Mapping[str, Any], tuned: Mapping[str, Any], saved: Path) -> None:
    """Stop a run whose tuned model, in the folder `saved`, scores worse than its source."""
    before, after = math.log(source["perplexity"]), math.log(tuned["perplexity"])
    if after <= before + max(_TOLERATED_SHARE * before, _TOLERATED_NATS):
        return
    raise ValueError(
        f"tuning made the held-out loss worse, from {before:.4g} to {after:.4g}, so nothing is "
        "quantized or exported. Start a new run with a lower --lr, fewer --epochs or --retain 1; "
        f"or, to quantize the tuned model all the same, with --model {shlex.quote(str(saved))} and "
        "no --finetune"
    )


def check_export_size(settings: TrainSettings, metrics: Mapping[str, Any]) -> None:
    """Fail a finished run whose export is larger than was asked for."""
    if settings.target_size is None:
        return
    name = export_name(str(settings.export))
    excess = metrics["about"]["files"][name] - settings.target_size
    if excess > 0:
        raise ValueError(
            f"{Path(metrics['output'], name)} is {excess:,} bytes over --target-size; it and the "
            "run are kept, but for one that fits, start a new run with that much less"
        )


def export_name(target: str) -> str:
    """Return the name of a run's export in its folder."""
    return exporting.exporter_for(target).file_name or target
