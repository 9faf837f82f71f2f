"""Freezes the per-tensor scales of activations and weights, at the amax that is observed."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from qat.conversion.modes import evaluating, tensor_scaled
from qat.methods.adapters import projections, tensor_amaxes
from qat.pipeline.blockwise import StageOptions
from qat.pipeline.forward import ForwardPass
from qat.pipeline.placement import InPlace, Placement
from qat.pipeline.stage import NO_CHECKPOINTS, BlockCheckpoints, CalibrationData, Stage, StageLog
from qat.tasks.heads import has_plain_head, logits_of
from qat.utils.batches import Batch, call, each_batch, unpadded_rows
from qat.utils.devices import calibration_autocast, device_of
from qat.utils.processes import ALONE, Processes
from qat.utils.progress import progress
from qat.utils.tensors import map_tensors

logger = logging.getLogger(__name__)

_NOTHING_REACHED = "the batches reached no quantized layer; are they all padding?"


def calibrate_inputs(model: nn.Module, batches: Iterable[Batch]) -> None:
    """Freeze each per-tensor activation scale, such as NVFP4's, at the largest range in `batches`.

    Until then these scales follow each batch, so a token's result depends on its neighbours.
    Calling this again starts afresh.

    Args:
        model: A prepared model. Nothing happens if it has no such scale.
        batches: `input_ids` tensors, or dicts of model inputs. Padding is ignored.

    Raises:
        ValueError: There are no batches, or they reach no quantized layer.
    """
    InputCalibration(model, InPlace(), batches).finish()


class Rounding(Stage):
    """Rounding to nearest, which is where every run starts. It only calibrates the inputs."""

    name = "rounded"

    def __init__(self, options: StageOptions) -> None:
        self._options = options

    def run(
        self,
        model: nn.Module,
        data: CalibrationData,
        placement: Placement,
        checkpoints: BlockCheckpoints = NO_CHECKPOINTS,
    ) -> StageLog:
        if self._options.calibrates_inputs:
            precision = self._options.mixed_precision
            calibration = InputCalibration(model, placement, data.small_calibration, precision)
            calibration.finish(placement.processes)
        return StageLog()


class InputCalibration:
    """One pass over some batches that freezes the tensor scales of activations.

    `finish` does all of it. A stage may `start` it, and `advance` it while each block is loaded.
    """

    def __init__(
        self,
        model: nn.Module,
        placement: Placement,
        batches: Iterable[Batch],
        precision: str | None = None,
    ) -> None:
        self._model = model
        self._precision = precision
        self._placement = placement
        self._observers = tensor_scaled(model)
        # For each observer, the largest amax so far, by the name of the buffer that will hold it.
        self._amaxes: dict[str, dict[str, Tensor]] = {name: {} for name in self._observers}
        self._pass: ForwardPass | None = None
        self._rows: list[Batch] = []
        if self._observers:
            for batch in each_batch(batches, torch.device("cpu")):
                self._rows += unpadded_rows(batch)
            if not self._rows:
                raise ValueError(_NOTHING_REACHED)

    def start(self) -> None:
        """Run the batches up to the first block, unless the pass has started or has no use."""
        if self._observers and self._pass is None:
            with self._observing(), evaluating(self._model):
                self._pass = ForwardPass(self._model, self._placement, self._rows)
            # That has probed the first block, which a stage may be about to change.
            in_blocks = {m for block in self._pass.remaining_blocks for m in block.modules()}
            for name, observer in self._observers.items():
                if observer in in_blocks:
                    self._amaxes[name].clear()

    def advance(self) -> None:
        """Pass the next block, if the pass has started."""
        if self._pass is not None:
            with self._observing():
                self._pass.advance()

    def finish(self, processes: Processes = ALONE) -> None:
        """Pass the remaining blocks, and freeze the scales. All `processes` take rank 0's."""
        self.start()
        if self._pass is None:
            return
        forward = partial(call, self._model)
        if has_plain_head(self._model):
            forward = partial(logits_of, self._model)
        with self._observing(), evaluating(self._model):
            for _ in progress(self._pass.outputs(forward), "Input scales", total=len(self._rows)):
                pass
        amaxes = processes.on_rank_zero(lambda: map_tensors(Tensor.cpu, self._amaxes))
        if not any(amaxes.values()):
            raise ValueError(_NOTHING_REACHED)
        self._freeze(amaxes)
        idle = [name for name in self._observers if not amaxes[name]]
        if idle:
            logger.warning("These never ran, so their scales stay dynamic: %s", ", ".join(idle))

    @contextmanager
    def _observing(self) -> Iterator[None]:
        try:
            for name, observer in self._observers.items():
                observer.observed = self._amaxes[name]
            device = self._placement.device_for(self._model)
            with torch.no_grad(), calibration_autocast(device, self._precision):
                yield
        finally:
            for observer in self._observers.values():
                observer.observed = None

    def _freeze(self, amaxes: Mapping[str, Mapping[str, Tensor]]) -> None:
        for name, observer in self._observers.items():
            layer = self._model.get_submodule(name.rpartition(".")[0])
            for buffer, amax in amaxes[name].items():
                with torch.inference_mode(False):  # Training must be able to save it for backward.
                    setattr(observer, buffer, amax.to(device_of(layer), copy=True))


@torch.no_grad()
def freeze_tensor_scales(model: nn.Module) -> None:
    """Freeze the tensor scales of the linear layers' weights at the values that they have now."""
    layers = projections(model)
    for layer, amax in zip(layers, tensor_amaxes(layers), strict=True):
        layer.quantizer.weight_range = amax
