"""The stages before training, and judging every stage."""

import logging
import math
import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

from torch import nn

from qat.config.settings import TrainSettings
from qat.config.subject import Subject
from qat.conversion.manifest import restore
from qat.conversion.modes import quantized_layers
from qat.conversion.prepare import reconfigure
from qat.data.splits import Splits
from qat.methods import METHODS
from qat.methods.observers import freeze_input_scales
from qat.pipeline.evaluator import Evaluator
from qat.pipeline.runner import Method, NotApplicable, run_sequential
from qat.runs.checks import check_tuning_helped
from qat.runs.folder import RunFolder
from qat.storage.stage import open_stage, save_stage
from qat.storage.stores import FileStore, drop_outputs
from qat.structure.stacks import NotAStack
from qat.tasks.evaluation import distance
from qat.training.world import World
from qat.utils.batches import Inputs
from qat.utils.devices import autocast, release_memory

if TYPE_CHECKING:
    from transformers import PreTrainedModel


logger = logging.getLogger(__name__)


class Stages:
    """Every process takes its share of each method's batches, and the first judges the result.

    Each finished stage is saved and recorded, so a resumed run skips it. One that does harm on the
    validation data is put back.
    """

    results: dict[str, dict[str, Any]]
    current: str | None
    """The stage that the next builds on."""
    best: str | None

    def __init__(
        self,
        settings: TrainSettings,
        subject: Subject,
        splits: Splits,
        folder: RunFolder,
        world: World,
        general: Sequence[Inputs] = (),
    ) -> None:
        """Each stage's KL is also measured on `general`, which is text that the model wrote."""
        self.settings, self.subject, self.splits = settings, subject, splits
        self.folder, self.world = folder, world
        self._validation = self._evaluation = subject.evaluator(splits.validation)
        if splits.evaluation is not splits.validation:
            self._evaluation = subject.evaluator(splits.evaluation)
        self._general = None
        if general:
            self._general = subject.evaluator(general)
        self._teacher = None
        if settings.teacher and settings.distils:
            self._teacher = Evaluator(
                subject.teacher, splits.validation, subject.task, subject.store
            )
        self._read()

    def run(
        self, formats: dict[str, Any], announce: Callable[[str], None], untuned: nn.Module | None
    ) -> None:
        """From the float model and the `formats` of its layers to what training starts from."""
        self._on_first(partial(self._round, formats, untuned))
        for name in self.settings.methods:
            if name not in self.results:
                announce(name)
                self._treat(name)
        self._on_first(self._return_to_best)

    def open(self) -> "PreTrainedModel":
        """The model of the current stage, on its files."""
        return open_stage(self.folder.work / str(self.current), self.subject.source.open())

    def judge(self, stage: str, model: nn.Module, seconds: float, pending: bool = False) -> bool:
        """Whether the stage is kept. A `pending` one is, until the next is judged for both."""
        result = self._measure(model) | {"seconds": round(seconds, 1)}
        best = self.results[str(self.best)]["validation"]
        if result["validation"] <= best or pending or self.settings.from_scratch:
            self._keep(stage, result | {"kept": True})
            return True
        logger.warning(
            "The %s stage made things worse on held-out data (%.4g, from %.4g), so it is undone.",
            *(stage, result["validation"], best),
        )
        self.results[stage] = result | {"kept": False}
        self._return_to_best()
        return False

    def freeze_inputs(self, model: nn.Module) -> None:
        freeze_input_scales(model, self.subject.store, self.splits.small_calibration)

    def _round(self, formats: dict[str, Any], untuned: nn.Module | None) -> None:
        if self.current is not None:
            return
        self.results["float"] = self._measure(None)
        if untuned is not None:
            self.results["source"] = self._measure(untuned)
            losses = (math.log(self.results[name]["perplexity"]) for name in ("source", "float"))
            logger.info("Tuning took the held-out loss from %.4g to %.4g.", *losses)
            check_tuning_helped(self.results["source"], self.results["float"], self.folder.tuned)
        restore(model := self.subject.source.open(), formats)
        if "reshape" in self.settings.methods:
            self._rotate(model, 0)  # that stage brings it back
        if not self.settings.from_scratch:  # there the ranges grow, and are frozen at the end
            self.freeze_inputs(model)
        self._keep("rounded", self._measure(model))
        save_stage(model, self.folder.work / "rounded")

    def _treat(self, name: str) -> None:
        settings, world, memory = self.settings, self.world, self.subject.store.memory
        method, model, start = settings.build(METHODS[name]), self.open(), time.perf_counter()
        store = FileStore(world.device, memory, self.folder.work / name, world)
        batches = (
            self.splits.small_calibration if method.keeps_function else self.splits.calibration
        )
        release_memory()
        try:
            with autocast(world.device, settings.mixed_precision.replace("fp16", "no")):
                run_sequential(model, store, batches, method, self.subject.model, world)
        except (NotApplicable, NotAStack) as error:
            logger.warning("Skipping %s: %s.", name, error)
            self.results[name] = {"skipped": str(error)}
        release_memory()
        self._on_first(partial(self._conclude, method, model, start))

    def _conclude(self, method: Method, model: nn.Module, start: float) -> None:
        name, settings = method.name, self.settings
        rotates = name == "reshape" and settings.rotation
        if name in self.results and not rotates:
            return
        if rotates:
            self._rotate(model, settings.rotation)
        if method.keeps_function:
            self.freeze_inputs(model)
        # Reshaping pays off through the rounding that follows.
        pending = method.keeps_function and name != settings.methods[-1]
        if self.judge(name, model, time.perf_counter() - start, pending):
            self.results[name] |= method.notes
            save_stage(model, self.folder.work / name)

    def _return_to_best(self) -> None:
        if self.current != self.best:
            self.results[str(self.current)]["kept"] = False
            self.current = self.best

    def _rotate(self, model: nn.Module, size: int) -> None:
        if self.settings.rotation:
            layers = quantized_layers(model).items()
            specs = {name: replace(layer.spec, rotation=size) for name, layer in layers}
            reconfigure(model, specs, self.settings.share_scales)

    def _measure(self, model: nn.Module | None) -> dict[str, Any]:
        held_out = reported = self._validation.score(model)
        if self._evaluation is not self._validation:
            reported = self._evaluation.score(model)
        result = asdict(reported)
        if self.settings.from_scratch:  # there is no float model to be near
            result |= dict.fromkeys(("kl", "kl_error", "top1", "top1_error"))
        judged = distance(vars(held_out))[1] if self.settings.distils else held_out.perplexity
        if self._teacher is not None:
            scored = self._teacher.score(self.subject.model if model is None else model)
            judged = result["teacher_kl"] = distance(vars(scored))[1]
        if self.settings.data is None:
            result["kl_own_text"] = held_out.kl
        elif self._general is not None:
            result["kl_own_text"] = kl = cast(float, self._general.score(model).kl)
            if self.settings.mix and self._teacher is None:
                judged = (1 - self.settings.mix) * cast(float, judged) + self.settings.mix * kl
        return result | {"validation": judged}

    def _keep(self, stage: str, result: dict[str, Any]) -> None:
        self.results[stage], self.current = result, stage
        if self.best is None or result["validation"] <= self.results[self.best]["validation"]:
            self.best = stage
        figure = distance(result)
        figure = ("perplexity", result["perplexity"]) if figure[1] is None else figure
        logger.info("After %s: %s %.4g.", stage.replace("rounded", "rounding"), *figure)

    def _on_first(self, work: Callable[[], None]) -> None:
        """The first process does `work` and records where the run stands. All then read that."""

        def work_and_record() -> None:
            work()
            self.folder.update(results=self.results, current=self.current, best=self.best)
            for stage in self.results:
                drop_outputs(self.folder.work / stage)
                if stage not in (self.current, self.best):
                    shutil.rmtree(self.folder.work / stage, ignore_errors=True)

        self.world.wait()
        self.world.on_rank_zero(work_and_record)
        self._read()

    def _read(self) -> None:
        record = self.folder.read() or {}
        self.results = record.get("results", {})
        self.current, self.best = record.get("current"), record.get("best")
