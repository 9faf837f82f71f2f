"""Runs the stages on a trainer's model: in place, or on a whole copy if it is sharded."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qat.conversion.manifest import describe, restore_history
from qat.conversion.probing import check_quantizers_run
from qat.data.options import SMALL_CALIBRATION_TOKENS
from qat.integrations.trainer_data import token_count
from qat.methods.observers import freeze_tensor_scales
from qat.methods.spreading import spread_placed_latents
from qat.methods.stages import build_stages
from qat.pipeline.blockwise import StageOptions
from qat.pipeline.placement import InPlace
from qat.pipeline.running import run_stages
from qat.pipeline.stage import Calibration
from qat.storage.plain_model import plain_copy
from qat.storage.prepared import RANGES
from qat.storage.weights import clear_ranges
from qat.utils import fsdp
from qat.utils.batches import Inputs
from qat.utils.devices import calibration_autocast, device_of
from qat.utils.processes import Processes
from qat.utils.scratch import scratch_near

if TYPE_CHECKING:
    from transformers import PreTrainedModel, TrainingArguments


@dataclass(frozen=True, kw_only=True)
class Fitting:
    """What takes a prepared model from float weights to latent ones that are ready to train."""

    args: "TrainingArguments"
    rows: list[Inputs]
    stages: Collection[str] | None
    """None if the model has been through them, so that its inputs are calibrated too."""
    has_adapters: bool

    def run_in_place(self, base: "PreTrainedModel") -> None:
        """Fit a model that each process holds whole. They divide the rows."""
        processes = Processes(self.args.process_index, self.args.world_size)
        self._fit(base, InPlace(processes=processes))

    def run_on_copy(self, base: "PreTrainedModel") -> None:
        """Fit a sharded model. Rank 0 holds it on the host, and takes each block to its device."""
        with scratch_near(Path(self.args.output_dir)):
            twin = plain_copy(base)
            fsdp.on_rank_zero(lambda: self._fit(twin, InPlace(self.args.device)))
        _broadcast_state(twin, base, self.args.device)
        restore_history(base, fsdp.on_rank_zero(lambda: describe(twin)))

    def _fit(self, model: "PreTrainedModel", placement: InPlace) -> None:
        precision = "no"
        if self.args.bf16:
            precision = "bf16"
        by_length = sorted(self.rows, key=token_count)  # Rows of one length then run as one batch.
        with calibration_autocast(device_of(model), precision):
            check_quantizers_run(model, by_length[0])
        if self.stages is not None:
            small_count = max(SMALL_CALIBRATION_TOKENS // token_count(self.rows[0]), 1)
            data = Calibration(calibration=by_length, small_calibration=self.rows[:small_count])
            options = StageOptions(mixed_precision=precision, calibrates_inputs=True)
            run_stages(model, build_stages(self.stages, options), data, placement)
        spread_placed_latents(model, placement)
        if self.has_adapters:
            freeze_tensor_scales(model)  # A shared scale could not see its peers' updates.


def put_tensor(model: nn.Module, name: str, values: Tensor, device: torch.device) -> None:
    """Give a model, which may be sharded, one entry of a state dict that every process has."""
    path, _, attribute = name.rpartition(".")
    owner = model.get_submodule(path)
    if RANGES.search(name):
        setattr(owner, attribute, values.to(device, copy=True))
    else:
        fsdp.assign(getattr(owner, attribute), values)


def _broadcast_state(twin: nn.Module, base: nn.Module, device: torch.device) -> None:
    """Give the sharded `base` the weights and scales of rank 0's `twin`, a tensor at a time."""
    state: dict[str, Any] = twin.state_dict()
    outlines = fsdp.on_rank_zero(lambda: {name: (x.shape, x.dtype) for name, x in state.items()})
    clear_ranges(base)
    for name, (shape, dtype) in outlines.items():
        values = torch.empty(shape, dtype=dtype, device=device)
        if fsdp.is_rank_zero():
            values.copy_(state[name])
        dist.broadcast(values, 0)
        put_tensor(base, name, values, device)
