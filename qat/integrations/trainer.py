"""The callback that runs our stages inside transformers' `Trainer`, and inside TRL's trainers."""

import logging
import sys
import zlib
from collections.abc import Iterable, Iterator, MutableMapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.utils.data import DataLoader
from transformers import TrainerCallback

from qat.conversion.fused_head import HeadWatch, quantized_head, serve_fused_head
from qat.conversion.modes import quantized_layers, quantizers, sharing_copy
from qat.conversion.plan import Plan, split_schedule
from qat.conversion.prepare import as_patterns, prepare
from qat.conversion.schedule import Schedule
from qat.exporters import exporting
from qat.exporters.destination import Destination
from qat.integrations import trainer_checkpoints as checkpoints
from qat.integrations import trainer_fsdp
from qat.integrations.rollouts import cache_weights_for_rollouts
from qat.integrations.trainer_checks import check_head, check_trainer
from qat.integrations.trainer_data import calibration_rows, makes_rollouts
from qat.integrations.trainer_stages import Fitting
from qat.layers import LayerSpec
from qat.methods import METHODS
from qat.storage.peft_adapter import has_peft_modules
from qat.storage.plain_model import unwrapped
from qat.storage.prepared import RANGES
from qat.utils import fsdp
from qat.utils.files import PathLike

if TYPE_CHECKING:
    from transformers import PreTrainedModel, TrainerControl, TrainerState, TrainingArguments

logger = logging.getLogger(__name__)

# Our key among the callbacks in `trainer_state.json`. It is there once the stages have run.
_STATE_KEY = "qat"


class QuantizationCallback(TrainerCallback):
    """Quantize the model of a `Trainer`, or of one of TRL's trainers, while it trains.

    At `start_step` the model is prepared and goes through the stages, on the trainer's own data.
    Its latent weights are then spread over their cells, so that it learns at a float run's rates.
    Weights that train in 16 bits are upcast to fp32. Later checkpoints hold the formats and scales.
    A PEFT LoRA or DoRA is rounded together with its base weights, which each saved adapter holds in
    its subfolder `quantized-base`.

    Args:
        plan: As for `prepare`. Its schedule may change the backward pass's formats.
        start_step: The optimizer steps in float; or, below 1, their share of all. If training ends
            earlier, the stages run then.
        stages: Any of "reshape" and "initialise", or of their other names.
        calibration_tokens: How much of the training data the stages read.
        export: An export target. The model trains with its numerics, and is exported to the
            trainer's `output_dir` when training ends, in place of an earlier export there.
        exclude: Patterns of layers to leave in float.

    Raises:
        ValueError: As the trainer is made, if the plan, the target or the adapter does not suit
            the model, or if the trainer would train another model than the one that ships.
    """

    def __init__(
        self,
        plan: Plan | LayerSpec | PathLike,
        *,
        start_step: float = 0,
        stages: Iterable[str] = ("reshape", "initialise"),
        calibration_tokens: int = 16384,
        export: str | None = None,
        exclude: Iterable[str] = (),
    ) -> None:
        stage_names = {METHODS.name_of(alias) for alias in as_patterns(stages)}
        for name in stage_names:
            if METHODS[name].needs_teacher:
                raise ValueError(f"{name} needs a second model, so only qat train runs it")
        if not (start_step >= 0 and calibration_tokens >= 1):
            raise ValueError("start_step is at least 0, and calibration_tokens at least 1")
        self.plan, self._scheduled_plan = split_schedule(plan)
        if self._scheduled_plan is not None and self._scheduled_plan.changes_forward:
            raise ValueError("here a schedule can change only the backward pass's formats")
        self._schedule: Schedule | None = None
        self.start_step = start_step
        self.stages = [name for name in METHODS.names if name in stage_names]
        self.calibration_tokens = calibration_tokens
        self.export = export
        self.exclude = as_patterns(exclude)
        self._head_watch: HeadWatch | None = None
        self._autocast_dtype: torch.dtype | None = None
        self._until_train_end = ExitStack()

    def on_init_end(
        self, args: "TrainingArguments", *_: object, model: Any, processing_class: Any, **__: object
    ) -> None:
        """Try the plan on a copy of the model, so that a bad one fails before any training."""
        check_trainer(model, args, has_stages=bool(self.stages))
        _make_mergeable(model)
        with unwrapped(model) as (base, _adapters):
            trial = sharing_copy(base)
            self._prepare(trial)
            self._formats_digest = _formats_digest(trial)
            if quantizers(base) and _formats_digest(base) != self._formats_digest:
                raise ValueError("this model is prepared already, with another plan")
        if self._scheduled_plan is not None:  # The steps are not known yet, but the layers are.
            Schedule(trial, self._scheduled_plan, sys.maxsize)
        check_head(trial, args)
        if self.export is not None:
            exporting.check(trial, self.export, processing_class)
            _export_destination(self.export, args)
        self._weight_names = _quantized_weight_names(trial)
        _upcast_master_weights(model, self._weight_names, args)
        if trainer_fsdp.will_shard():
            self._autocast_dtype = trainer_fsdp.gather_master_weights()
            trainer_fsdp.gather_head_for_fused_loss(model)
        # A checkpoint is loaded before any event, and its scales need layers to go to.
        self._loading_hook = model.register_load_state_dict_pre_hook(self._prepare_for_checkpoint)
        self._initial_model = model

    def on_train_begin(
        self, args: "TrainingArguments", state: "TrainerState", *_: object, model: Any, **__: object
    ) -> None:
        """Restore the quantized model, if training resumes from a checkpoint after the stages."""
        self._loading_hook.remove()
        self._schedule = None
        is_from_model_init = self._initial_model not in model.modules()
        if is_from_model_init:
            if fsdp.is_fsdp(model):
                raise ValueError("under FSDP2, give the trainer `model`, and not `model_init`")
            _make_mergeable(model)
            _upcast_master_weights(model, self._weight_names, args)
        if self._autocast_dtype is not None:
            trainer_fsdp.multiply_in(model, args.device, self._autocast_dtype)

        entry = state.stateful_callbacks.get(_STATE_KEY)
        if entry is None:
            return
        if entry["formats"] != self._formats_digest:
            raise ValueError("the checkpoint was quantized with another plan")
        if is_from_model_init:
            raise ValueError("to resume, give the trainer `model`, and not `model_init`")
        self._resume(model, entry, args, state.global_step)
        self._start_quantized_training(model, args)

    def on_step_begin(
        self, args: "TrainingArguments", state: "TrainerState", _: "TrainerControl", **kwargs: Any
    ) -> None:
        """Quantize the model once training has reached `start_step`."""
        start_step = self.start_step
        if start_step < 1:
            start_step *= state.max_steps
        if state.global_step >= start_step:
            self._quantize_once(args, state, **kwargs)
            self._follow_schedule(kwargs["model"], state)

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        """Check, in the first step after the stages, that the loss has used the quantized head."""
        watch = self._head_watch
        self._head_watch = None
        if watch is not None:
            watch.check()

    def on_save(
        self, args: "TrainingArguments", state: "TrainerState", *_: object, model: Any, **__: object
    ) -> None:
        """Add to a sharded model's checkpoint what resuming from it needs."""
        entry = state.stateful_callbacks.get(_STATE_KEY)
        if entry and args.should_save and fsdp.is_fsdp(model) and not has_peft_modules(model):
            checkpoints.write_scales(model, entry, args, state.global_step)

    def on_train_end(
        self, args: "TrainingArguments", state: "TrainerState", _: "TrainerControl", **kwargs: Any
    ) -> None:
        """Quantize the model if training has ended before `start_step`, and export it."""
        self._quantize_once(args, state, **kwargs)
        self._until_train_end.close()
        self._head_watch = None
        _record_tuning(kwargs["model"])  # Loading the best checkpoint has cleared that.
        if self.export is not None:
            _export(kwargs["model"], self.export, kwargs["processing_class"], args)

    def _quantize_once(
        self,
        args: "TrainingArguments",
        state: "TrainerState",
        model: Any,
        optimizer: torch.optim.Optimizer,
        train_dataloader: DataLoader[Any],
        processing_class: Any,
        **_: object,
    ) -> None:
        """Prepare the model and run the stages, unless the trainer's state says that is done."""
        if _STATE_KEY in state.stateful_callbacks:
            return
        tokens = self.calibration_tokens
        fitting = Fitting(
            args=args,
            rows=calibration_rows(model, train_dataloader, processing_class, args, tokens),
            stages=self._stages_for(model),
            has_adapters=has_peft_modules(model),
        )
        is_sharded = fsdp.is_fsdp(model)
        with _converting(model) as (base, adapters), _updates_in_base(adapters):
            if not quantizers(base):
                self._prepare(base)
            if is_sharded:
                fitting.run_on_copy(base)
            else:
                fitting.run_in_place(base)
        self._start_quantized_training(model, args)

        entry = {"formats": self._formats_digest}
        if is_sharded or fitting.has_adapters:
            entry |= checkpoints.new_entry(args)
        if fitting.has_adapters:
            checkpoints.write_base(model, entry, args)
        if "reshape" in (fitting.stages or ()):
            optimizer.state.clear()  # Its moments were those of other coordinates.
        # A float checkpoint would stay the best, and be loaded at the end.
        state.best_metric = None
        state.best_global_step = None
        state.best_model_checkpoint = None
        state.stateful_callbacks[_STATE_KEY] = entry

    def _follow_schedule(self, model: nn.Module, state: "TrainerState") -> None:
        if self._scheduled_plan is None:
            return
        if self._schedule is None:
            with unwrapped(model) as (base, _adapters):
                self._schedule = Schedule(base, self._scheduled_plan, state.max_steps)
        self._schedule.apply(state.global_step)

    def _resume(
        self, model: nn.Module, entry: dict[str, str], args: "TrainingArguments", step: int
    ) -> None:
        """Give the model what the trainer has not loaded from that step's checkpoint."""
        is_sharded = fsdp.is_fsdp(model)
        with _converting(model, originals=True) as (base, adapters):
            if adapters:
                folder = checkpoints.find_base(entry, args, step)
                checkpoints.read_base(base, folder, args)
                checkpoints.keep_base_in_saves(model, folder, entry.get("base_id", ""))
            elif not quantizers(base):
                self._prepare(base)
                if is_sharded:
                    checkpoints.read_scales(base, entry, args, step)

    def _stages_for(self, model: nn.Module) -> list[str] | None:
        """Return the names of the stages that can run, or None if the model has had its own."""
        if any(quantizer.history for quantizer in quantizers(model)):
            logger.info("This model has been through the stages already.")
            return None
        stages = list(self.stages)
        if "reshape" in stages and has_peft_modules(model):
            from qat.integrations.peft_base import has_learned

            if has_learned(model):
                logger.warning("Skipping reshape, which would not move what the adapter learned.")
                stages.remove("reshape")
        return stages

    def _start_quantized_training(self, model: nn.Module, args: "TrainingArguments") -> None:
        """Let the trainer's loss, rollouts and saves see the quantized model."""
        _record_tuning(model)
        serve_fused_head(model)  # PEFT's wrapper bypasses the hooks of the model inside it.
        head = quantized_head(model)
        if head is not None:
            self._head_watch = HeadWatch(model, head)
            self._until_train_end.callback(self._head_watch.close)
        if makes_rollouts(args):
            self._until_train_end.callback(cache_weights_for_rollouts(model))
        if fsdp.is_fsdp(model):
            trainer_fsdp.keep_scales_apart(model)

    def _prepare(self, model: "PreTrainedModel") -> None:
        prepare(model, self.plan, exclude=self.exclude)
        if self.export is not None:
            exporting.adapt(model, self.export, share_scales=True)

    def _prepare_for_checkpoint(
        self, model: Any, state: MutableMapping[str, object], *_: object
    ) -> None:
        """Ready a float model for the state dict of a quantized one."""
        ranges = [name for name in state if RANGES.search(name)]
        if not ranges or quantizers(model):
            return
        if has_peft_modules(model):  # `_resume` finds the scales in the adapter's base.
            for name in ranges:
                del state[name]
        else:
            self._prepare(model)


def _export_destination(target: str, args: "TrainingArguments") -> Path:
    """Return where the export goes, and refuse a place that holds anything but an export."""
    file_name = exporting.exporter_for(target).file_name
    path = Path(args.output_dir, file_name or target)
    Destination(path, is_folder=file_name is None, overwrite=True)
    return path


def _export(model: nn.Module, target: str, tokenizer: Any, args: "TrainingArguments") -> None:
    if args.process_index == 0 or fsdp.is_fsdp(model):  # Gathering shards takes every process.
        path = _export_destination(target, args)
        exported = exporting.export(model, path, target, tokenizer=tokenizer, overwrite=True)
        logger.info("%s", exported)


def _record_tuning(model: nn.Module) -> None:
    for quantizer in quantizers(model):
        if exporting.TUNED not in quantizer.history:
            quantizer.history += (exporting.TUNED,)


def _quantized_weight_names(model: nn.Module) -> list[str]:
    names = []
    for layer_name, layer in quantized_layers(model).items():
        names += [f"{layer_name}.{weight}" for weight in layer.weight_names()]
    return names


def _upcast_master_weights(
    model: nn.Module, names: Iterable[str], args: "TrainingArguments"
) -> None:
    """Put the model in fp32 if any of the parameters called `names` trains in 16 bits.

    In bf16 a weight near the edge of its cell cannot take an update of the usual size, so no code
    would ever change. The trainer's autocast still decides the dtype of the products.
    """
    all_train = all(parameter.requires_grad for parameter in model.parameters())
    if all_train and trainer_fsdp.will_shard() and (args.bf16 or args.fp16):
        return  # Accelerate upcasts them, without a whole copy in each process.
    with unwrapped(model) as (base, _adapters):
        parameters = dict(base.named_parameters(remove_duplicate=False))
    if any(parameters[name].requires_grad and parameters[name].itemsize < 4 for name in names):
        logger.info("Keeping the model in fp32, since 16 bits would lose its updates.")
        model.float()


# PEFT need not be installed, so the next three import what needs it only for a model that has it.
def _make_mergeable(model: nn.Module) -> None:
    if not has_peft_modules(model):
        return
    if not any(hasattr(type(module), "get_base_model") for module in model.modules()):
        raise ValueError("add the adapter with peft_config or get_peft_model, and not add_adapter")
    from qat.integrations.peft_base import make_mergeable

    make_mergeable(model)


@contextmanager
def _converting(
    model: nn.Module, originals: bool = False
) -> Iterator[tuple["PreTrainedModel", dict[str, Any]]]:
    """Yield as `unwrapped` does. PEFT's layers then follow the base's conversion."""
    with unwrapped(model, originals) as (base, adapters):
        yield base, adapters
        if adapters:
            from qat.integrations.peft_lora import follow_conversion

            follow_conversion(base, adapters)


def _updates_in_base(adapters: dict[str, Any]) -> AbstractContextManager[None]:
    if not adapters:
        return nullcontext()
    from qat.integrations.peft_base import updates_in_base

    return updates_in_base(adapters)


def _formats_digest(model: "PreTrainedModel") -> str:
    """Return a checksum of every layer's spec, by which a checkpoint's plan is recognised."""
    specs = {name: layer.spec.to_dict() for name, layer in quantized_layers(model).items()}
    return f"{zlib.crc32(repr(specs).encode()):08x}"
