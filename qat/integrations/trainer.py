"""The callback that gives transformers' `Trainer`, and TRL's trainers, our stages."""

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
from qat.utils.batches import unpadded_rows
from qat.utils.files import PathLike
from qat.utils.processes import Processes
from qat.utils.shards import read_shards

if TYPE_CHECKING:
    from transformers import PreTrainedModel, TrainerControl, TrainerState, TrainingArguments

logger = logging.getLogger(__name__)

_ENTRY = "qat"  # in `trainer_state.json`
_OTHER_EXAMPLE = 256  # the tokens that an image or a sound counts for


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
        named = set(map(METHODS.name_of, as_patterns(stages)))
        if alone := [name for name in named if METHODS[name].needs_teacher]:
            raise ValueError(f"{alone[0]} needs a second model, so only qat train runs it")
        if not (start_step >= 0 and calibration_tokens >= 1):
            raise ValueError("start_step is at least 0, and calibration_tokens at least 1")
        self.plan, self.export, self.exclude = plan, export, as_patterns(exclude)
        self.stages = [name for name in METHODS.names if name in named]
        self.start_step, self.calibration_tokens = start_step, calibration_tokens
        self._head_watch: HeadWatch | None = None

    def on_init_end(self, *_: object, model: Any, processing_class: Any, **__: object) -> None:
        if AcceleratorState().distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED):
            raise ValueError("the stages need whole weights; use DDP, or qat train --parallel fsdp")
        if _is_peft(model):
            from qat.integrations.peft_lora import check_adapters

            check_adapters(model)
        with _unwrapped(model) as (bare, _adapters):
            twin = sharing_copy(bare)
            self._prepare(twin)
            self._formats = _digest(twin)
            if quantizers(bare) and _digest(bare) != self._formats:
                raise ValueError("this model is prepared already, with another plan")
            if self.export is not None:
                exporting.check(twin, self.export, processing_class)
            self._weight_names = [
                f"{name}.{weight}"
                for name, layer in quantized_layers(twin).items()
                for weight in layer.weight_names()
            ]
            _upcast_master_weights(bare, self._weight_names)
        # A checkpoint is loaded before any event, and its scales need layers to go to.
        self._hook = model.register_load_state_dict_pre_hook(self._before_loading)
        self._hooked = model

    def on_train_begin(
        self, args: "TrainingArguments", state: "TrainerState", *_: object, model: Any, **__: object
    ) -> None:
        self._hook.remove()
        if model is not self._hooked:
            with _unwrapped(model) as (bare, _adapters):
                _upcast_master_weights(bare, self._weight_names)
        if (entry := state.stateful_callbacks.get(_ENTRY)) is None:
            return
        if entry["formats"] != self._formats:
            raise ValueError("the checkpoint was quantized with another plan")
        if model is not self._hooked:
            raise ValueError("to resume, give the trainer `model`, and not `model_init`")
        with _unwrapped(model) as (bare, _adapters):
            if _is_peft(model):
                _read_base(model, bare, args, state)
            elif not quantizers(bare):
                self._prepare(bare)
        self._watch_head(model)

    def on_step_begin(
        self, args: "TrainingArguments", state: "TrainerState", _: "TrainerControl", **kwargs: Any
    ) -> None:
        step = self.start_step * (state.max_steps if self.start_step < 1 else 1)
        if state.global_step >= step:
            self._start(args, state, **kwargs)

    def on_pre_optimizer_step(self, *_: object, **__: object) -> None:
        if self._head_watch is not None:
            watch, self._head_watch = self._head_watch, None
            watch.check()

    def on_train_end(
        self, args: "TrainingArguments", state: "TrainerState", _: "TrainerControl", **kwargs: Any
    ) -> None:
        self._start(args, state, **kwargs)
        if self._head_watch is not None:  # no step has followed the stages
            self._head_watch.close()
            self._head_watch = None

    def _start(
        self,
        args: "TrainingArguments",
        state: "TrainerState",
        model: Any,
        optimizer: torch.optim.Optimizer,
        train_dataloader: DataLoader[Any],
        **_: object,
    ) -> None:
        if _ENTRY in state.stateful_callbacks:
            return
        entry, stages = {"formats": self._formats}, list(self.stages)
        if _is_peft(model):
            from qat.integrations.peft_lora import add_updates, has_learned

            if "reshape" in stages and has_learned(model):
                logger.warning("Skipping reshape, which would not move what the adapter learned.")
                stages.remove("reshape")
        with _unwrapped(model) as (bare, adapters):
            is_treated = any(quantizer.history for quantizer in quantizers(bare))
            if adapters:
                add_updates(adapters, 1)
            if not quantizers(bare):
                self._prepare(bare)
            rows = self._rows(bare, train_dataloader, args.seed)
            check_quantizers_run(bare, rows[0])
            if is_treated:
                logger.info("This model has been through the stages already.")
                stages = []
            else:
                self._treat(bare, stages, rows, args)
            spread_latents(bare)
            if adapters:
                freeze_tensor_scales(bare)  # a shared one could not see its peers' updates
                add_updates(adapters, -1)
                entry |= _write_base(model, bare, args)
        self._watch_head(model)
        if "reshape" in stages:
            optimizer.state.clear()  # its moments were those of other coordinates
        # A float checkpoint would stay the best, and be loaded at the end.
        state.best_metric = state.best_global_step = state.best_model_checkpoint = None
        state.stateful_callbacks[_ENTRY] = entry

    def _watch_head(self, model: nn.Module) -> None:
        serve_fused_head(model)  # PEFT's wrapper passes by the hooks of the model inside it
        head = quantized_head(model)
        if head is not None:
            self._head_watch = HeadWatch(model, head)

    def _prepare(self, model: "PreTrainedModel") -> None:
        prepare(model, self.plan, exclude=self.exclude)
        if self.export is not None:
            exporting.adapt(model, self.export, True)

    def _before_loading(self, model: Any, state: Mapping[str, object], *_: object) -> None:
        if any(map(RANGES.search, state)) and not quantizers(model):
            self._prepare(model)

    def _rows(self, model: "PreTrainedModel", loader: DataLoader[Any], seed: int) -> list[Any]:
        """Through a loader of our own, since the trainer's is in the middle of an epoch."""
        data, draws = loader.dataset, torch.Generator().manual_seed(seed)
        shuffle = not isinstance(data, IterableDataset)
        names, rows, tokens = inspect.signature(type(model).forward).parameters, [], 0
        for batch in DataLoader(data, 1, shuffle, collate_fn=loader.collate_fn, generator=draws):
            for row in unpadded_rows({k: v for k, v in batch.items() if k in names}):
                rows.append(row)
                tokens += _tokens(row)
            if tokens >= self.calibration_tokens:
                break
        return rows

    def _treat(
        self, model: "PreTrainedModel", stages: list[str], rows: list[Any], args: Any
    ) -> None:
        """Calibrate the inputs, and run the stages on the trainer's own model."""
        small = rows[: max(SMALL_CALIBRATION_TOKENS // _tokens(rows[0]), 1)]
        rows = sorted(rows, key=_tokens)  # Rows of one length then run as one batch.
        options = StageOptions(
            mixed_precision="bf16" if args.bf16 else "no", calibrates_inputs=True
        )
        placement = InPlace(processes=Processes(args.process_index, args.world_size))
        run_stages(model, build_stages(stages, options), Calibration(rows, small), placement)


def _write_base(model: Any, bare: "PreTrainedModel", args: "TrainingArguments") -> dict[str, str]:
    """Write an adapter's base to the output folder, and return how a resumed run finds it."""
    from qat.integrations.peft_lora import keep_base_in_saves

    folder, identity = Path(args.output_dir, adapter_base.FOLDER).resolve(), uuid.uuid4().hex
    if args.should_save:
        adapter_base.write_base(bare, folder, identity)
    keep_base_in_saves(model, folder, identity)
    return {"base": str(folder), "base_id": identity}


def _read_base(
    model: Any, bare: "PreTrainedModel", args: "TrainingArguments", state: "TrainerState"
) -> None:
    """Give `bare` the weights and formats on which the checkpoint's adapter has trained."""
    from qat.integrations.peft_lora import keep_base_in_saves

    entry = state.stateful_callbacks[_ENTRY]
    identity = entry.get("base_id", "")
    outputs = Path(args.output_dir).resolve(), Path(entry["base"]).parent
    names = adapter_base.FOLDER, f"checkpoint-{state.global_step}/{adapter_base.FOLDER}"
    places = [output / name for output in outputs for name in names]
    folder = next((place for place in places if adapter_base.base_id(place) == identity), None)
    if folder is None:
        raise ValueError(
            f"the checkpoint's adapter needs its base, which was in {entry['base']}; "
            "put the checkpoint in the trainer's output_dir"
        )
    restore(bare, cast(Manifest, prepared_manifest(folder)))
    bare.load_state_dict(read_shards(folder), strict=False)  # without the tied weights
    keep_base_in_saves(model, folder, identity)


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
    """The transformers model, and the layers of PEFT's that were in it."""
    if not _is_peft(model):
        yield model, {}
        return
    from qat.integrations.peft_lora import without_adapters

    with without_adapters(bare := model.get_base_model()) as adapters:
        yield bare, adapters


def _is_peft(model: object) -> bool:
    return hasattr(type(model), "get_base_model")


def _digest(model: "PreTrainedModel") -> str:
    specs = {name: layer.spec.to_dict() for name, layer in quantized_layers(model).items()}
    return f"{zlib.crc32(repr(specs).encode()):08x}"


def _tokens(row: Mapping[str, Any]) -> int:
    return int(row["input_ids"].numel()) if "input_ids" in row else _OTHER_EXAMPLE
