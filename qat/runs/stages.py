"""The first process's part of a run: the stages before training, and judging every stage."""

import logging
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import nn

from qat.methods.observers import calibrate_inputs
from qat.conversion.modes import quantized_layers
from qat.conversion.prepare import reconfigure
from qat.data.text import Text
from qat.utils.devices import autocast
from qat.tasks.evaluation import Yardstick
from qat.runs.settings import TrainSettings
from qat.methods.gptq import initialise
from qat.methods.reconstruction import reconstruct
from qat.methods.reshape import UnknownFamily, reshape
from qat.storage.saved import open_saved, save
from qat.structure.stacks import NotAStack
from qat.runs.folder import RunFolder
from qat.storage.stores import spill, streaming

logger = logging.getLogger(__name__)


class Recovery:
    """Each finished stage is saved and recorded, so a resumed run skips it. A stage that does harm
    on the validation text is put back."""

    def __init__(
        self,
        settings: TrainSettings,
        folder: RunFolder,
        text: Text,
        teacher: nn.Module,
        build: Callable[[], nn.Module],
        device: torch.device,
        spilled: bool,
    ) -> None:
        self.settings, self.folder, self.text = settings, folder, text
        self.teacher, self._build, self.device, self.spilled = teacher, build, device, spilled
        record = folder.read() or {}
        self.results: dict[str, dict[str, Any]] = record.get("results", {})
        self.current: str | None = record.get("current")  # the stage that the next builds on
        self.best: str | None = record.get("best")
        self._validation = self._evaluation = Yardstick(teacher, text.validation)
        if text.evaluation is not text.validation:
            self._evaluation = Yardstick(teacher, text.evaluation)

    def run(self, model: nn.Module) -> nn.Module:
        """Takes the plainly rounded model, and returns the one that training starts from."""
        if self.current is not None:
            model = self.reopen(self.current)
        else:
            self.results["float"] = self._measure(None)
            if "reshape" in self.settings.stages and not self.settings.from_scratch:
                self._rotate(model, 0)  # that stage brings it back
            self._freeze_inputs(model)
            self._keep("rounded", model, self._measure(model))
        stages = () if self.settings.from_scratch else ("reshape", "initialise", "reconstruct")
        for stage in stages:
            if stage not in self.settings.stages or stage in self.results:
                continue
            start = time.perf_counter()
            try:
                self._run_stage(stage, model)
            except (UnknownFamily, NotAStack) as error:
                logger.warning("Skipping %s: %s.", stage, error)
                self.results[stage] = {"skipped": str(error)}
                if stage == "reshape" and self.settings.rotation:
                    self._rotate(model, self.settings.rotation)
                    self._freeze_inputs(model)
                    model = self.judge(stage, model, time.perf_counter() - start)
                continue
            model = self.judge(stage, model, time.perf_counter() - start)
        if self.best is not None and self.current != self.best:
            self.results[str(self.current)]["kept"] = False
            self.current, model = self.best, self.reopen(self.best)
        self._record()
        return model

    def judge(self, stage: str, model: nn.Module, seconds: float) -> nn.Module:
        result = self._measure(model) | {"seconds": round(seconds, 1)}
        assert self.best is not None
        best = self.results[self.best]["validation"]
        # Reshaping pays off through the rounding that follows, so that is judged for both.
        pending = stage == "reshape" and "initialise" in self.settings.stages
        if result["validation"] <= best or pending or self.settings.from_scratch:
            self._keep(stage, model, result | {"kept": True})
            return model
        logger.warning(
            "The %s stage made things worse on held-out text (%.4g, from %.4g), so it is undone.",
            *(stage, result["validation"], best),
        )
        self.results[stage] = result | {"kept": False}
        if self.current != self.best:
            self.results[str(self.current)]["kept"] = False
        self.current = self.best
        if stage != "train":
            self._record()
        return self.reopen(self.best)

    def reopen(self, stage: str) -> nn.Module:
        model = open_saved(self.folder.work / stage, self._build(), mapped=self.spilled)
        if self.spilled:
            spill(model, self.folder.work)
        return model if self.spilled else model.to(self.device)

    @contextmanager
    def running(self, *models: nn.Module) -> Iterator[None]:
        """Lets whole models run, a block at a time if they do not fit."""
        with ExitStack() as stack:
            for model in models if self.spilled else ():
                stack.enter_context(streaming(model, self.device))
            yield

    def _run_stage(self, stage: str, model: nn.Module) -> None:
        settings, batches, device = self.settings, self.text.calibration, self.device
        with autocast(device, settings.mixed_precision.replace("fp16", "no")):
            if stage == "reshape":
                reshape(model, self.text.few, smoothing=settings.smoothing, device=device)
            elif stage == "initialise":
                initialise(model, batches, device=device)
            else:
                options = {"steps": settings.reconstruct_steps, "trainable": settings.trainable}
                reconstruct(model, batches, self.teacher, device=device, **options)  # type: ignore[arg-type]
        if stage == "reshape":
            self._rotate(model, settings.rotation)
            self._freeze_inputs(model)

    def _rotate(self, model: nn.Module, size: int) -> None:
        if self.settings.rotation:
            specs = {
                name: replace(m.spec, rotation=size) for name, m in quantized_layers(model).items()
            }
            reconfigure(model, specs, self.settings.share_scales)

    def _freeze_inputs(self, model: nn.Module) -> None:
        if not self.settings.from_scratch:  # there the ranges grow, and are frozen at the end
            self.freeze_inputs(model)

    def freeze_inputs(self, model: nn.Module) -> None:
        with self.running(model):
            calibrate_inputs(model, self.text.few)

    def _measure(self, model: nn.Module | None) -> dict[str, Any]:
        with self.running(self.teacher, *([] if model is None else [model])):
            held_out = reported = self._validation.score(model)
            if self._evaluation is not self._validation:
                reported = self._evaluation.score(model)
        result = asdict(reported)
        if self.settings.from_scratch:  # there is no float model to be near
            result |= dict.fromkeys(("kl", "kl_error", "top1", "top1_error"))
        return result | {
            "validation": held_out.kl if self.settings.distils else held_out.perplexity
        }

    def _keep(self, stage: str, model: nn.Module, result: dict[str, Any]) -> None:
        self.results[stage], self.current = result, stage
        if self.best is None or result["validation"] <= self.results[self.best]["validation"]:
            self.best = stage
        figure = "kl" if result["kl"] is not None else "perplexity"
        logger.info(
            "After %s: %s %.4f.", stage.replace("rounded", "rounding"), figure, result[figure]
        )
        if stage != "train":  # the run saves that model as its result
            save(model, self.folder.work / stage)
            self._record()

    def _record(self) -> None:
        self.folder.update(results=self.results, current=self.current, best=self.best)
        for stage in self.results.keys() - {self.current, self.best}:
            shutil.rmtree(self.folder.work / stage, ignore_errors=True)
