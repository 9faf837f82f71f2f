"""One run, from its settings to a saved model and `metrics.json`."""

import logging
import time
import zlib
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import torch
from torch import nn

from qat.conversion.manifest import describe, restore
from qat.conversion.modes import quantized_layers, set_fastforward, set_low_bit_products
from qat.conversion.prepare import report
from qat.conversion.probing import check_quantizers_run
from qat.exporters import exporting
from qat.fusion.policies import unfuse
from qat.layers import apex
from qat.layers.loss import UNLABELLED
from qat.methods.adapters import merge_adapters
from qat.methods.sensitivity import Sensitivity, linear_layers, measure_sensitivity
from qat.runs.costs import training_options
from qat.runs.fitting import Clock, fit
from qat.runs.folder import METRICS, RunFolder, settle
from qat.runs.pages import write_run_page
from qat.runs.planning import Planning
from qat.runs.settings import TrainSettings
from qat.runs.stages import Stages
from qat.runs.subject import Subject
from qat.storage.saved import RUN_SUBFOLDER, save
from qat.storage.stores import FileStore, widen
from qat.training.checkpoints import Checkpoints
from qat.training.loop import FP16_OVERFLOW, Loop, TrainingOptions, make_trainable
from qat.training.optimizers import AdamW8bit
from qat.training.pipeline import check_pipeline
from qat.training.teacher import TeacherCache
from qat.training.tensor_parallel import check_split
from qat.training.world import World, fsdp_options, precision_of
from qat.utils.batches import as_dict
from qat.utils.devices import autocast, device_name, release_memory
from qat.utils.files import read_settings, write_json
from qat.utils.scratch import scratch_near
from qat.utils.tensors import fingerprint, read_tensors, write_tensors

if TYPE_CHECKING:
    from transformers import PreTrainedModel


logger = logging.getLogger(__name__)

T = TypeVar("T")

_SAMPLES = "samples.safetensors"


def train(**settings: Any) -> dict[str, Any]:
    """Quantize a model, win back what rounding loses, and save it: the run of `qat train`.

    Args:
        **settings: That command's flags, with underscores for hyphens.

    Returns:
        What `metrics.json` holds. With `dry_run`, the estimates and the choices behind them.

    Raises:
        ValueError: A setting, the model or the data is unusable, or the run cannot fit.
        Stopped: `stop_after` was reached or a signal came, and the checkpoint is written.
    """
    return Run(TrainSettings.checked(settings)).execute()


class Run:
    """All processes treat and train the model. The first alone keeps the folder, and finishes."""

    def __init__(self, settings: TrainSettings) -> None:
        self.world = world = World(
            settings.parallel, settings.tp_size, settings.log_with, settings.device
        )
        settings = world.first(lambda: settle(settings))
        precision = precision_of(settings.mixed_precision, world.device)
        self.settings = settings.model_copy(update={"mixed_precision": precision})
        self.folder = RunFolder(str(settings.output))
        self.checkpoints = Checkpoints(self.folder.work, world)
        if precision == "fp16" and world.splits_model:
            raise ValueError(f"{world.mode} needs --mixed-precision bf16 or no")
        if settings.optimizer == "adamw-8bit":
            if world.splits_model:
                raise ValueError(
                    f"{world.mode} divides the optimizer's state; leave out --optimizer"
                )
            AdamW8bit.library()
        if settings.backend == "apex":
            apex.chosen("apex", world.device)
        fsdp_options()
        self.planning = Planning(settings)

    def execute(self) -> dict[str, Any]:
        world, folder = self.world, self.folder
        if self.settings.resume and (folder.path / METRICS).is_file() and not self.settings.dry_run:
            logger.info("%s has finished already.", folder.path)
            world.first(folder.tidy)
            return read_settings(folder.path / METRICS, 2**28)
        outline = self._plan()
        if self.settings.dry_run:
            return self.forecast.as_dict()
        try:
            with scratch_near(folder.path):
                self._begin(outline)
                clock = Clock(self.forecast)
                self.stages.run(describe(outline), clock.announce)
                model, losses, seconds = self._train(clock)
                return world.first(lambda: self._finish(model, losses, seconds))
        finally:
            folder.release()

    def _plan(self) -> "PreTrainedModel":
        """All that can be checked and chosen from the config. Returns the converted outline."""
        settings, world = self.settings, self.world
        memory = world.first(lambda: settings.max_memory or world.memory_of_each())
        self.subject = Subject(settings, FileStore(world.device, memory))
        self.subject.check_data()
        outline = self.subject.source.outline()
        left = self.planning.apply(outline).left
        if settings.export is not None:
            exporting.adapt(outline, settings.export, settings.share_scales)
        logger.info("%s", report(outline, left))
        if settings.low_bit_products:
            if world.tp_size > 1:
                raise ValueError("--low-bit-products takes whole layers; use --parallel fsdp")
            set_low_bit_products(outline)
        if world.tp_size > 1:
            check_split(outline, world.tp_size)
        if world.mode == "shard":
            check_pipeline(outline, world.size)
        self.forecast = world.first(lambda: fit(settings, self.subject, outline, world))
        self.settings = settings.model_copy(
            update=self.forecast.choices | {"task": self.subject.task_name}
        )
        return outline

    def _begin(self, outline: nn.Module) -> None:
        """Open the weights and the data, and only then make the folder."""
        settings, world, folder, subject = self.settings, self.world, self.folder, self.subject
        if settings.export is not None:
            exporting.check(outline, settings.export, subject.processor)
        if settings.from_scratch:
            subject.source.randomise(settings.seed)

        def split() -> None:
            if (folder.work / _SAMPLES).is_file():
                subject.synthetic = read_tensors(folder.work / _SAMPLES)["input_ids"]
            self.splits = subject.split(settings.batch_size, settings.steps)

        def claim() -> None:
            split()
            if not settings.distils and UNLABELLED in subject.task.labels(self.splits.few[0]):
                raise ValueError("the data has no labels for this task, so leave out --loss")
            # The stages are saved as what differs from the float model, so that must stay too.
            found = {
                "data": self.splits.fingerprint,
                "model": zlib.crc32(fingerprint(subject.model)),
            }
            folder.check_unchanged(**found)
            restore(model := subject.source.open(), describe(outline))
            with subject.store.running(model):
                check_quantizers_run(model, self.splits.few[0])
            if settings.mixed_precision == "fp16" and settings.training_steps:
                self._check_fp16()
            folder.claim()
            folder.update(settings=settings.model_dump(), **found)
            folder.work.mkdir(exist_ok=True)
            if subject.synthetic is not None:  # another machine would sample other text
                write_tensors(folder.work / _SAMPLES, {"input_ids": subject.synthetic})

        world.first(claim)
        if not world.is_first:
            split()
        logger.info(
            "Working in %s with %d process%s (%s) on %s, %d threads; mixed precision: %s.",
            *(folder.path, world.size, "es" * (world.size > 1), world.mode or "not parallel"),
            *(device_name(world.device), torch.get_num_threads(), settings.mixed_precision),
        )
        self.stages = Stages(settings, subject, self.splits, folder, world)

    @torch.no_grad()
    def _check_fp16(self) -> None:
        subject, device = self.subject, self.world.device
        with subject.store.running(subject.model), autocast(device, "fp16"):
            found = subject.task.predict(subject.model, as_dict(self.splits.few[0], device))
        if not found.hidden.isfinite().all():
            raise ValueError(FP16_OVERFLOW)

    def _train(self, clock: Clock) -> tuple["PreTrainedModel", list[float], float]:
        settings, world, student = self.settings, self.world, self.stages.open()
        if not settings.training_steps:
            return student, [], 0.0
        clock.announce("train")
        start = time.perf_counter()
        teacher, options = self._teacher(), training_options(settings, self.subject.source.dtype)
        caching = time.perf_counter() - start
        release_memory()
        set_low_bit_products(student, settings.low_bit_products)
        loop = Loop(
            self.subject.task, student, teacher, self.splits, options, world, self.checkpoints
        )
        world.accelerator.project_configuration.logging_dir = str(self.folder.path)
        world.accelerator.init_trackers("logs", {k: str(v) for k, v in settings})
        try:
            loop.run()
        finally:
            for tracker in world.accelerator.trackers:
                tracker.finish()
        return (
            self._join(options) if world.splits_model else student,
            loop.losses,
            caching + loop.seconds,
        )

    def _teacher(self) -> nn.Module | TeacherCache | None:
        settings, subject, splits = self.settings, self.subject, self.splits
        if not settings.distils:
            return None
        if not settings.cache_teacher:
            return subject.source.open()
        rows = splits.order.take(0, min(settings.steps * settings.batch_size, splits.order.size))
        place = self.folder.work / "teacher", settings.mixed_precision, self.world
        return TeacherCache(
            subject.task, subject.model, subject.store, splits.examples, rows, *place
        )

    def _join(self, options: TrainingOptions) -> "PreTrainedModel":
        """In the first process, the whole trained model, from the last checkpoint."""
        model = self.stages.open()
        if self.world.is_first:
            widen(model, writable=True)
            make_trainable(model, options, self.checkpoints.trained())
            named = model.named_parameters()
            trained = {f"value/{name}": p.detach() for name, p in named if p.requires_grad}
            self.checkpoints.load(Path(str(self.checkpoints.latest())), trained)
        return model

    def _finish(
        self, model: "PreTrainedModel", losses: list[float], seconds: float
    ) -> dict[str, Any]:
        settings, folder, stages = self.settings, self.folder, self.stages
        release_memory()  # the optimizer's state
        unfuse(model)
        set_fastforward(model, False)
        set_low_bit_products(model, False)
        merge_adapters(model)
        widen(model.eval())
        release_memory()
        if settings.from_scratch:
            stages.freeze_inputs(model)
        if losses and not stages.judge("train", model, seconds):
            widen(model := stages.open())

        save(model, folder.path / RUN_SUBFOLDER, tokenizer=self.subject.processor)
        folder.write_held_out(self.splits.evaluation)
        release_memory()
        if settings.export is not None:
            path = folder.path / (
                exporting.exporter_for(settings.export).file_name or settings.export
            )
            options = {"tokenizer": self.subject.processor, "overwrite": True}
            logger.info("%s", exporting.export(model, path, settings.export, **options))
            release_memory()
        results = stages.results
        metrics = {
            "format": "qat-metrics",
            "version": 1,
            "float": results["float"],
            "rounded": results["rounded"],
            "trained": results[str(stages.current)],
            "stages": {k: v for k, v in results.items() if k not in ("float", "rounded")},
            "losses": losses,
            "sample": _optional("a sample", partial(self._sample, model)),
            "output": str(folder.path),
        }
        sensitivity = _optional("each layer's sensitivity", partial(self._sensitivity, model))
        write_run_page(folder.path / "report.html", settings.model, metrics, sensitivity)
        write_json(folder.path / METRICS, metrics)
        folder.tidy()
        return metrics

    def _sample(self, model: "PreTrainedModel") -> dict[str, str] | None:
        subject = self.subject
        with subject.store.running(model):
            return subject.task.show(model, subject.processor, self.splits.evaluation[0])

    def _sensitivity(self, model: nn.Module) -> Sensitivity | None:
        """What rounding each layer to its format does to the float model."""
        specs = {name: [layer.spec] for name, layer in quantized_layers(model).items()}
        original = self.subject.model
        if self.settings.from_scratch or specs.keys().isdisjoint(linear_layers(original)):
            return None
        with self.subject.store.running(original):
            return measure_sensitivity(original, list(islice(self.splits.few, 2)), specs)


def _optional(part: str, make: Callable[[], T]) -> T | None:
    """A part of the report, whose failure must not cost a finished run its figures."""
    try:
        return make()
    except Exception as error:
        logger.warning("The report lacks %s: %s: %s", part, type(error).__name__, error)
        return None
