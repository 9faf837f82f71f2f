"""The reasons for which a run is refused before any weight is read."""

from pathlib import Path
from typing import TYPE_CHECKING

from qat.config.base import flag_of
from qat.config.export_formats import shared_format
from qat.config.machine import Machine
from qat.config.settings import DataSettings, TrainSettings
from qat.config.source import SourceModel
from qat.exporters import exporting
from qat.exporters.problems import refusal
from qat.layers import apex
from qat.tasks.causal_lm import CausalLM
from qat.training.optimizers import AdamW8bit
from qat.training.pipeline import check_pipeline
from qat.training.tensor_parallel import check_split
from qat.training.world import fsdp_options
from qat.utils.batches import longest_sequence

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def check_machine(settings: TrainSettings, machine: Machine) -> None:
    """Refuse settings that these processes, or the installed libraries, cannot run."""
    if settings.eval_every and machine.mode == "shard":
        raise ValueError("a pipeline cannot score on the way; leave out --eval-every")
    if settings.mixed_precision == "fp16" and machine.splits_model:
        raise ValueError(f"{machine.mode} needs --mixed-precision bf16 or no")
    if settings.optimizer == "adamw-8bit":
        if machine.splits_model:
            raise ValueError(f"{machine.mode} divides the optimizer's state; leave out --optimizer")
        AdamW8bit.library()  # It raises if torchao is missing.
    if settings.low_bit_products and machine.tp_size > 1:
        raise ValueError("--low-bit-products takes whole layers; use --parallel fsdp")
    if settings.compile and (machine.tp_size > 1 or machine.mode == "shard"):
        raise ValueError("--compile takes whole blocks; use --parallel fsdp, or --no-compile")
    if settings.compile and settings.monitor_every:
        raise ValueError("compiled blocks cannot be monitored; pass --no-compile")
    if settings.backend == "apex":
        apex.chosen("apex", machine.device)
    fsdp_options()  # It refuses an Accelerate config whose FSDP options we cannot follow.


def check_has_data(settings: DataSettings, source: SourceModel) -> None:
    """Refuse a model that cannot write its own text, unless it is given data."""
    if source.task.needs_data and settings.data is None:
        raise ValueError(f"a model for {source.task_name} needs --data")


def check_task(settings: TrainSettings, source: SourceModel) -> None:
    """Refuse settings that the model's task has no use for."""
    check_has_data(settings, source)
    if source.task_name != "causal-lm":
        for name in ("train_tokens", "time"):
            if getattr(settings, name) is not None:
                raise ValueError(f"{flag_of(name)} is for a causal language model; give --steps")
    has_levels = source.task_name == "causal-lm" and not settings.from_scratch
    if settings.effort not in ("auto", "fast") and not has_levels:
        raise ValueError("--effort is for a trained causal language model; give --steps")
    for flag, value in (("--retain", settings.retain), ("--mix", settings.mix)):
        if value and source.task.needs_data:
            raise ValueError(f"{flag} needs a causal language model, which can write its own text")


def check_meta_model(
    settings: TrainSettings, source: SourceModel, meta_model: "PreTrainedModel", machine: Machine
) -> None:
    """Refuse a run that the converted model's shapes, or the tokenizer, show to be impossible."""
    if isinstance(source.task, CausalLM) and not source.task.needs_data:
        _check_sequence_lengths(settings, longest_sequence(meta_model))
    if machine.tp_size > 1:
        check_split(meta_model, machine.tp_size)
    if machine.mode == "shard":
        check_pipeline(meta_model, machine.processes)
    processor = None
    if not is_bare_forecast(settings):
        processor = source.processor
    _check_targets_agree(settings, source, meta_model)
    for target in settings.export:
        exporting.check(meta_model, target, processor)


def _check_targets_agree(
    settings: TrainSettings, source: SourceModel, meta_model: "PreTrainedModel"
) -> None:
    """Refuse formats that one of several runtimes lacks. Its own way out may not suit the rest."""
    if len(settings.runtimes) < 2:
        return
    for target in settings.runtimes:
        problems = exporting.exporter_for(target).problems_of_layers(meta_model)
        if problems:
            float_model = source.pretrained.meta_model()
            shared = shared_format(float_model, settings.runtimes, settings.exclude)
            raise ValueError(
                f"{refusal(target, problems)}. But for {' and '.join(settings.runtimes)} at once, "
                f"take --weights {shared} and no other format"
            )


def _check_sequence_lengths(settings: TrainSettings, allowed: int) -> None:
    lengths = {"--seq-len": settings.seq_len}
    if settings.eval_data and settings.eval_len:
        lengths["--eval-len"] = settings.eval_len
    for flag, length in lengths.items():
        if length > allowed:
            raise ValueError(f"{flag} is {length}, but this model allows {allowed}")


def is_bare_forecast(settings: TrainSettings) -> bool:
    """Return whether this is a dry run on a folder that holds a config and nothing else."""
    if not settings.dry_run or settings.tokenizer is not None or settings.from_scratch:
        return False
    return {path.name for path in Path(settings.model).glob("*")} == {"config.json"}


def check_teacher(settings: TrainSettings, machine: Machine) -> None:
    """Refuse an uncached teacher that would have to be split as the student is."""
    splits_blocks = machine.tp_size > 1 or machine.mode == "shard"
    if settings.teacher and splits_blocks and not settings.cache_teacher:
        raise ValueError(f"{machine.mode} needs the answers of --teacher cached; use fsdp")
