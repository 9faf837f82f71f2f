"""The callback that runs our stages inside transformers' `Trainer`, and inside TRL's trainers."""

import inspect
import logging
import uuid
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from torch import nn
from torch.utils.data import DataLoader, IterableDataset
from transformers import TrainerCallback

from qat.conversion.fused_head import HeadWatch, quantized_head, serve_fused_head
from qat.conversion.manifest import Manifest, restore
from qat.conversion.modes import quantized_layers, quantizers, sharing_copy
from qat.conversion.plan import Plan
from qat.conversion.prepare import as_patterns, prepare
from qat.conversion.probing import check_quantizers_run
from qat.conversion.save_pretrained import prepared_manifest
from qat.data.options import SMALL_CALIBRATION_TOKENS
from qat.exporters import exporting
from qat.layers import LayerSpec
from qat.methods import METHODS
from qat.methods.observers import freeze_tensor_scales
from qat.methods.spreading import spread_latents
from qat.methods.stages import build_stages
from qat.pipeline.blockwise import StageOptions
from qat.pipeline.placement import InPlace
from qat.pipeline.running import run_stages
from qat.pipeline.stage import Calibration
from qat.storage import adapter_base
from qat.storage.prepared import RANGES
from qat.utils.batches import Inputs, unpadded_rows
from qat.utils.files import PathLike
from qat.utils.processes import Processes
from qat.utils.shards import read_shards

if TYPE_CHECKING:
    from transformers import PreTrainedModel, TrainerControl, TrainerState, TrainingArguments

logger = logging.getLogger(__name__)

# Our key among the callbacks in `trainer_state.json`. It is there once the stages have run.
_STATE_KEY = "qat"
# The calibration tokens that an image or a sound counts for.
_TOKENS_WITHOUT_TEXT = 256


class QuantizationCallback(TrainerCallback):
    """Quantize the model of a `Trainer`, `SFTTrainer` or `DPOTrainer` while it trains.

    At `start_step` the model is prepared and goes through the stages, on the trainer's own data.
    Its latent weights are then spread over their cells, so that it learns at a float run's rates.
    Weights that train in 16 bits are upcast to fp32. Later checkpoints hold the formats and scales.
    A PEFT LoRA is rounded together with its base weights, which each saved adapter holds in its
    subfolder `quantized-base`.

    Args:
        plan: As for `prepare`.
        start_step: The optimizer steps in float; or, below 1, their share of all. If training ends
            earlier, the stages run then.
        stages: Any of "reshape" and "initialise", or of their other names.
        calibration_tokens: How much of the training data the stages read.
        export: An export target, whose numerics to train with.
        exclude: Patterns of layers to leave in float.

    Raises:
        ValueError: As the trainer is made, if the plan, the target or the adapter does not suit
            the model, or the trainer shards it.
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
        self.plan = plan
        self.start_step = start_step
        self.stages = [name for name in METHODS.names if name in stage_names]
        self.calibration_tokens = calibration_tokens
        self.export = export
        self.exclude = as_patterns(exclude)
        self._head_watch: HeadWatch | None = None

    def on_init_end(self, *_: object, model: Any, processing_class: Any, **__: object) -> None:
        """Try the plan on a copy of the model, so that a bad one fails before any training."""
        if AcceleratorState().distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED):
            raise ValueError("the stages need whole weights; use DDP, or qat train --parallel fsdp")
        if _is_peft(model):
            from qat.integrations.peft_lora import check_adapters

            check_adapters(model)
        with _unwrapped(model) as (base, _adapters):
            trial = sharing_copy(base)
            self._prepare(trial)
            self._formats_digest = _formats_digest(trial)
            if quantizers(base) and _formats_digest(base) != self._formats_digest:
                raise ValueError("this model is prepared already, with another plan")
            if self.export is not None:
                exporting.check(trial, self.export, processing_class)
            self._weight_names = _quantized_weight_names(trial)
            _upcast_master_weights(base, self._weight_names)
        # A checkpoint is loaded before any event, and its scales need layers to go to.
        self._loading_hook = model.register_load_state_dict_pre_hook(self._prepare_for_checkpoint)
        self._initial_model = model

    def on_train_begin(
        self, args: "TrainingArguments", state: "TrainerState", *_: object, model: Any, **__: object
    ) -> None:
        """Restore the quantized model, if training resumes from a checkpoint after the stages."""
        self._loading_hook.remove()
        is_from_model_init = model is not self._initial_model
        if is_from_model_init:
            with _unwrapped(model) as (base, _adapters):
                _upcast_master_weights(base, self._weight_names)

        entry = state.stateful_callbacks.get(_STATE_KEY)
        if entry is None:
            return
        if entry["formats"] != self._formats_digest:
            raise ValueError("the checkpoint was quantized with another plan")
        if is_from_model_init:
            raise ValueError("to resume, give the trainer `model`, and not `model_init`")
        with _unwrapped(model) as (base, _adapters):
            if _is_peft(model):
                _read_base(model, base, args, state)
            elif not quantizers(base):
                self._prepare(base)
        self._watch_head(model)

    def on_step_begin(
        self, args: "TrainingArguments", state: "TrainerState", _: "TrainerControl", **kwargs: Any
    ) -> None:
        """Quantize the model once training has reached `start_step`."""
        start_step = self.start_step
        if start_step < 1:
            start_step *= state.max_steps
        if state.global_step >= start_step:
            self._quantize_once(args, state, **kwargs)

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        """Check, in the first step after the stages, that the loss has used the quantized head."""
        watch = self._head_watch
        self._head_watch = None
        if watch is not None:
            watch.check()

    def on_train_end(
        self, args: "TrainingArguments", state: "TrainerState", _: "TrainerControl", **kwargs: Any
    ) -> None:
        """Quantize the model now, if training has ended before `start_step`."""
        self._quantize_once(args, state, **kwargs)
        if self._head_watch is not None:  # No step has followed the stages.
            self._head_watch.close()
            self._head_watch = None

    def _quantize_once(
        self,
        args: "TrainingArguments",
        state: "TrainerState",
        model: Any,
        optimizer: torch.optim.Optimizer,
        train_dataloader: DataLoader[Any],
        **_: object,
    ) -> None:
        """Prepare the model and run the stages, unless the trainer's state says that is done."""
        if _STATE_KEY in state.stateful_callbacks:
            return
        entry = {"formats": self._formats_digest}
        stages = self._stages_for(model)
        with _unwrapped(model) as (base, adapters):
            has_had_stages = any(quantizer.history for quantizer in quantizers(base))
            _add_adapter_updates(adapters, 1)  # The stages must see the weights as trained so far.
            if not quantizers(base):
                self._prepare(base)
            rows = _calibration_rows(base, train_dataloader, self.calibration_tokens, args.seed)
            check_quantizers_run(base, rows[0])
            if has_had_stages:
                logger.info("This model has been through the stages already.")
                stages = []
            else:
                _run_stages(base, stages, rows, args)
            spread_latents(base)
            if adapters:
                freeze_tensor_scales(base)  # A shared scale could not see its peers' updates.
                _add_adapter_updates(adapters, -1)
                entry |= _write_base(model, base, args)
        self._watch_head(model)

        if "reshape" in stages:  # The optimizer's moments were those of other coordinates.
            optimizer.state.clear()
        # A float checkpoint would stay the best, and be loaded at the end.
        state.best_metric = None
        state.best_global_step = None
        state.best_model_checkpoint = None
        state.stateful_callbacks[_STATE_KEY] = entry

    def _stages_for(self, model: Any) -> list[str]:
        """Return the names of the stages that can run on the trainer's model."""
        stages = list(self.stages)
        if "reshape" in stages and _is_peft(model):
            from qat.integrations.peft_lora import has_learned

            if has_learned(model):
                logger.warning("Skipping reshape, which would not move what the adapter learned.")
                stages.remove("reshape")
        return stages

    def _watch_head(self, model: nn.Module) -> None:
        """Let a trainer's fused loss use the quantized head, and start checking that it does."""
        serve_fused_head(model)  # PEFT's wrapper bypasses the hooks of the model inside it.
        head = quantized_head(model)
        if head is not None:
            self._head_watch = HeadWatch(model, head)

    def _prepare(self, model: "PreTrainedModel") -> None:
        prepare(model, self.plan, exclude=self.exclude)
        if self.export is not None:
            exporting.adapt(model, self.export, share_scales=True)

    def _prepare_for_checkpoint(self, model: Any, state: Mapping[str, object], *_: object) -> None:
        """Prepare a float model that is about to load a quantized model's state dict."""
        has_ranges = any(RANGES.search(name) for name in state)
        if has_ranges and not quantizers(model):
            self._prepare(model)


def _calibration_rows(
    model: "PreTrainedModel", trainer_loader: DataLoader[Any], tokens: int, seed: int
) -> list[Inputs]:
    """Return unpadded rows of the training data, until they hold so many `tokens`."""
    # The trainer's own loader is in the middle of an epoch.
    loader = DataLoader(
        trainer_loader.dataset,
        batch_size=1,
        shuffle=not isinstance(trainer_loader.dataset, IterableDataset),
        collate_fn=trainer_loader.collate_fn,
        generator=torch.Generator().manual_seed(seed),
    )
    input_names = inspect.signature(type(model).forward).parameters
    rows = []
    tokens_read = 0
    for batch in loader:
        inputs = {name: value for name, value in batch.items() if name in input_names}
        for row in unpadded_rows(inputs):
            rows.append(row)
            tokens_read += _token_count(row)
        if tokens_read >= tokens:
            break
    return rows


def _run_stages(
    model: "PreTrainedModel", stages: list[str], rows: list[Inputs], args: "TrainingArguments"
) -> None:
    """Calibrate the inputs, and run the stages on the trainer's own model."""
    small_count = max(SMALL_CALIBRATION_TOKENS // _token_count(rows[0]), 1)
    by_length = sorted(rows, key=_token_count)  # Rows of one length then run as one batch.
    data = Calibration(calibration=by_length, small_calibration=rows[:small_count])
    precision = "bf16" if args.bf16 else "no"
    options = StageOptions(mixed_precision=precision, calibrates_inputs=True)
    placement = InPlace(processes=Processes(args.process_index, args.world_size))
    run_stages(model, build_stages(stages, options), data, placement)


def _add_adapter_updates(adapters: dict[str, Any], sign: int) -> None:
    """Add each adapter's update to its base weight, or with a `sign` of -1 take it out again."""
    if adapters:  # PEFT need not be installed otherwise.
        from qat.integrations.peft_lora import add_updates

        add_updates(adapters, sign)


def _write_base(model: Any, base: "PreTrainedModel", args: "TrainingArguments") -> dict[str, str]:
    """Write an adapter's base to the output folder, and return how a resumed run finds it."""
    from qat.integrations.peft_lora import keep_base_in_saves

    folder = Path(args.output_dir, adapter_base.FOLDER).resolve()
    base_id = uuid.uuid4().hex
    if args.should_save:
        adapter_base.write_base(base, folder, base_id)
    keep_base_in_saves(model, folder, base_id)
    return {"base": str(folder), "base_id": base_id}


def _read_base(
    model: Any, base: "PreTrainedModel", args: "TrainingArguments", state: "TrainerState"
) -> None:
    """Give `base` the weights and formats on which the checkpoint's adapter has trained."""
    from qat.integrations.peft_lora import keep_base_in_saves

    entry = state.stateful_callbacks[_STATE_KEY]
    base_id = entry.get("base_id", "")
    folder = _find_base(base_id, Path(entry["base"]), args, state)
    restore(base, cast(Manifest, prepared_manifest(folder)))
    base.load_state_dict(read_shards(folder), strict=False)  # The files omit tied weights.
    keep_base_in_saves(model, folder, base_id)


def _find_base(
    base_id: str, written_to: Path, args: "TrainingArguments", state: "TrainerState"
) -> Path:
    """Look in today's output folder and the earlier one, and in the checkpoint inside each."""
    for output in (Path(args.output_dir).resolve(), written_to.parent):
        for parent in (output, output / f"checkpoint-{state.global_step}"):
            folder = parent / adapter_base.FOLDER
            if adapter_base.base_id(folder) == base_id:
                return folder
    raise ValueError(
        f"the checkpoint's adapter needs its base, which was in {written_to}; "
        "put the checkpoint in the trainer's output_dir"
    )


def _quantized_weight_names(model: nn.Module) -> list[str]:
    names = []
    for layer_name, layer in quantized_layers(model).items():
        names += [f"{layer_name}.{weight}" for weight in layer.weight_names()]
    return names


def _upcast_master_weights(model: nn.Module, names: Iterable[str]) -> None:
    """Put the model in fp32 if any of the parameters called `names` trains in 16 bits.

    In bf16 a weight near the edge of its cell cannot take an update of the usual size, so no code
    would ever change. The trainer's autocast still decides the dtype of the products.
    """
    parameters = dict(model.named_parameters(remove_duplicate=False))
    if any(parameters[name].requires_grad and parameters[name].itemsize < 4 for name in names):
        logger.info("Keeping the model in fp32, since 16 bits would lose its updates.")
        model.float()


@contextmanager
def _unwrapped(model: Any) -> Iterator[tuple["PreTrainedModel", dict[str, Any]]]:
    """Yield the transformers model with PEFT's layers taken out, and those layers by name."""
    if not _is_peft(model):
        yield model, {}
        return
    from qat.integrations.peft_lora import without_adapters

    base = model.get_base_model()
    with without_adapters(base) as adapters:
        yield base, adapters


def _is_peft(model: object) -> bool:
    return hasattr(type(model), "get_base_model")


def _formats_digest(model: "PreTrainedModel") -> str:
    """Return a checksum of every layer's spec, by which a checkpoint's plan is recognised."""
    specs = {name: layer.spec.to_dict() for name, layer in quantized_layers(model).items()}
    return f"{zlib.crc32(repr(specs).encode()):08x}"


def _token_count(row: Inputs) -> int:
    if "input_ids" in row:
        return row["input_ids"].numel()
    return _TOKENS_WITHOUT_TEXT
