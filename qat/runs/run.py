"""One run, from its settings to a saved model and `metrics.json`."""

import logging
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict
from functools import partial
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from qat.conversion.manifest import describe, restore
from qat.conversion.modes import set_low_bit_products
from qat.conversion.plan import resolve
from qat.conversion.prepare import report
from qat.conversion.probing import check_quantizers_run
from qat.data.splits import Splits
from qat.exporters import exporting
from qat.layers import apex
from qat.layers.loss import UNLABELLED
from qat.runs import reporting
from qat.runs.costs import guessed_rows
from qat.runs.effort import choose_effort
from qat.runs.fitting import Clock, fit
from qat.runs.folder import METRICS, RunFolder, settle
from qat.runs.pages import NOT_LEARNED, write_run_page
from qat.runs.phases import History, Phase
from qat.runs.planning import Planning
from qat.runs.settings import TrainSettings, as_flags
from qat.runs.sizing import Sizing
from qat.runs.stages import Stages
from qat.runs.subject import Subject
from qat.runs.tuning import learned_splits, tune
from qat.storage.saved import RUN_SUBFOLDER, save
from qat.storage.stores import FileStore, widen
from qat.training.loop import FP16_OVERFLOW
from qat.training.optimizers import AdamW8bit
from qat.training.pipeline import check_pipeline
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

_SAMPLES, _PLAN = "samples.safetensors", "plan.json"
_WHOLE = 2**40  # so many steps need all of the data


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
        if settings.eval_every and world.mode == "shard":
            raise ValueError("a pipeline cannot score on the way; leave out --eval-every")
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
                if self.sizing is not None:
                    outline = self._searched(self.sizing)
                with self._tracking():
                    model, histories = self._work(outline, Clock(self.forecast))
                return world.first(lambda: self._finish(model, histories))
        finally:
            folder.release()

    def _plan(self) -> "PreTrainedModel":
        """All that can be checked and chosen from the config. Returns the converted outline."""
        settings, world = self.settings, self.world
        memory = world.first(lambda: settings.max_memory or world.memory_of_each())
        self.subject = Subject(settings, FileStore(world.device, memory))
        self.subject.check_data()
        if (settings.retain or settings.mix) and self.subject.task.needs_data:
            flag = "--retain" if settings.retain else "--mix"
            raise ValueError(f"{flag} needs a causal language model, which can write its own text")
        if settings.teacher is not None:
            self.subject.learn_from(settings.teacher)
        self.sizing = None if settings.target_size is None else Sizing(settings, self.subject)
        if self.sizing is not None:
            self.planning.plan = world.first(self.sizing.guess)
        outline = self._converted(reported=self.sizing is None)
        if settings.low_bit_products:
            if world.tp_size > 1:
                raise ValueError("--low-bit-products takes whole layers; use --parallel fsdp")
            set_low_bit_products(outline)
        if world.tp_size > 1:
            check_split(outline, world.tp_size)
        if world.mode == "shard":
            check_pipeline(outline, world.size)
        if chosen := choose_effort(settings, self.subject.task_name, outline, self.subject.store):
            logger.info("For --effort %s: %s.", settings.effort, " ".join(as_flags(chosen)))
            self.subject.settle(settings := settings.model_copy(update=chosen))
        self._asked, rows = settings, guessed_rows(settings)
        self._fit(outline, rows)
        if settings.epochs and settings.dry_run:
            logger.info("The data is not read yet; taking an epoch as %s sequences.", f"{rows:,}")
        if settings.dry_run or not settings.epochs:
            logger.info("%s", self.forecast)
        if settings.data is not None and not settings.learns:
            logger.warning(NOT_LEARNED)
        return outline

    def _converted(self, reported: bool = True) -> "PreTrainedModel":
        settings, outline = self.settings, self.subject.source.outline()
        left = self.planning.apply(outline).left
        if settings.export is not None:
            exporting.adapt(outline, settings.export, settings.share_scales)
        if reported:
            logger.info("%s", report(outline, left))
        return outline

    def _searched(self, sizing: Sizing) -> "PreTrainedModel":
        """The outline with the formats that fit best. A resumed run keeps those that it had."""
        path = self.folder.path / _PLAN
        self.world.first(
            lambda: None if path.is_file() else sizing.search(self.splits.few).save(path)
        )
        self.planning.plan = resolve(path)
        outline = self._converted()
        exporting.check(outline, str(self.settings.export), self.subject.processor)
        if self.world.tp_size > 1:
            check_split(outline, self.world.tp_size)
        return outline

    def _fit(self, outline: "PreTrainedModel", rows: int) -> None:
        settings, world = self._asked.for_rows(rows), self.world
        self.forecast = world.first(lambda: fit(settings, self.subject, outline, world))
        self.settings = settings.model_copy(
            update=self.forecast.choices | {"task": self.subject.task_name}
        )
        splits_blocks = world.tp_size > 1 or world.mode == "shard"
        if settings.teacher and splits_blocks and not self.settings.cache_teacher:
            raise ValueError(f"{world.mode} needs the answers of --teacher cached; use fsdp")

    def _begin(self, outline: "PreTrainedModel") -> None:
        """Open the weights and the data, and only then make the folder."""
        settings, world, folder, subject = self.settings, self.world, self.folder, self.subject
        if settings.export is not None:
            exporting.check(outline, settings.export, subject.processor)
        if settings.from_scratch:
            subject.source.randomise(settings.seed)

        def split() -> int:
            if (folder.work / _SAMPLES).is_file():
                subject.synthetic = read_tensors(folder.work / _SAMPLES)["input_ids"]
            steps = max(settings.steps, settings.quantizing.steps)
            self.splits = subject.split(settings.batch_size, _WHOLE if settings.epochs else steps)
            self.learned = learned_splits(settings, self.splits)
            return self.learned.order.size

        rows = world.first(split)
        if settings.epochs:
            self._fit(outline, rows)
            settings = self.settings
            logger.info("An epoch has %d sequences: %d steps in all.", rows, settings.steps)
            logger.info("%s", self.forecast)

        def claim() -> None:
            if settings.learns and UNLABELLED in subject.task.labels(self.splits.few[0]):
                flag = "--finetune" if settings.finetune else "--loss"
                raise ValueError(f"the data has no labels for this task, so leave out {flag}")
            # The stages are saved as what differs from the float model, so that must stay too.
            models = {"model": subject.model} | (
                {"teacher": subject.teacher} if settings.teacher else {}
            )
            found = {name: zlib.crc32(fingerprint(model)) for name, model in models.items()}
            folder.check_unchanged(data=self.splits.fingerprint, **found)
            restore(model := subject.source.open(), describe(outline))
            with subject.store.running(model):
                check_quantizers_run(model, self.splits.few[0])
            if settings.mixed_precision == "fp16" and settings.phases:
                self._check_fp16()
            self.retained = self._own_text()
            folder.claim()
            folder.update(settings=settings.record(), data=self.splits.fingerprint, **found)
            folder.work.mkdir(exist_ok=True)
            if subject.synthetic is not None:  # another machine would sample other text
                write_tensors(folder.work / _SAMPLES, {"input_ids": subject.synthetic})

        world.first(claim)
        if not world.is_first:
            split()
            self.retained = self._own_text()
        logger.info(
            "Working in %s with %d process%s (%s) on %s, %d threads; mixed precision: %s.",
            *(folder.path, world.size, "es" * (world.size > 1), world.mode or "not parallel"),
            *(device_name(world.device), torch.get_num_threads(), settings.mixed_precision),
        )

    def _own_text(self) -> Splits | None:
        if not self.settings.retain:
            return None
        steps = max(phase.steps for phase in self.settings.phases)
        return self.subject.own_text(self.settings.retained_rows, steps)

    @torch.no_grad()
    def _check_fp16(self) -> None:
        subject, device = self.subject, self.world.device
        with subject.store.running(subject.model), autocast(device, "fp16"):
            found = subject.task.predict(subject.model, as_dict(self.splits.few[0], device))
        if not found.hidden.isfinite().all():
            raise ValueError(FP16_OVERFLOW)

    @contextmanager
    def _tracking(self) -> Iterator[None]:
        accelerator = self.world.accelerator
        if self.settings.phases:
            accelerator.project_configuration.logging_dir = str(self.folder.path)
            accelerator.init_trackers("logs", {k: str(v) for k, v in self.settings})
        try:
            yield
        finally:
            for tracker in accelerator.trackers:
                tracker.finish()

    def _work(
        self, outline: nn.Module, clock: Clock
    ) -> tuple["PreTrainedModel", dict[str, History]]:
        settings, places = self.settings, (self.folder, self.world)
        self.source, histories = self.subject, {"train": History()}
        if settings.finetune:
            clock.announce("tune")
            phase = Phase(settings.tuning, self.source, self.learned, self.retained, *places)
            histories["tune"] = tune(phase)
            self.subject = self.source.tuned(self.folder.tuned)
            release_memory()
        self.stages = stages = Stages(settings.quantizing, self.subject, self.splits, *places)
        untuned = self.source.model if settings.finetune else None
        stages.run(describe(outline), clock.announce, untuned)
        if not settings.quantizing.training_steps:
            widen(model := stages.open())
            return model.eval(), histories
        clock.announce("train")
        earlier = settings.steps * settings.finetune
        phase = Phase(
            settings.quantizing, self.subject, self.splits, self.retained, *places, earlier
        )
        model, histories["train"] = phase.run(stages.open)
        return model, histories

    def _finish(self, model: "PreTrainedModel", histories: dict[str, History]) -> dict[str, Any]:
        settings, folder, stages, subject = self.settings, self.folder, self.stages, self.subject
        if settings.from_scratch:
            stages.freeze_inputs(model)
        history = histories["train"]
        if history.losses and not stages.judge("train", model, history.seconds):
            widen(model := stages.open())

        files = [folder.path / RUN_SUBFOLDER] + [folder.tuned] * settings.finetune
        save(model, files[0], tokenizer=subject.processor)
        folder.write_held_out(self.splits.evaluation)
        release_memory()
        if settings.export is not None:
            name = exporting.exporter_for(settings.export).file_name or settings.export
            files.append(path := folder.path / name)
            options = {"tokenizer": subject.processor, "overwrite": True, "saved": files[0]}
            options["source"] = None if settings.from_scratch else settings.model
            options["kl"] = stages.results[str(stages.current)].get("kl")
            options["finetuned"] = settings.finetune
            logger.info("%s", done := exporting.export(model, path, settings.export, **options))
            if (excess := done.nbytes - (settings.target_size or done.nbytes)) > 0:
                logger.warning("That is %s bytes over --target-size.", f"{excess:,}")
            release_memory()

        models = {"source": self.source.model} if settings.finetune else {}
        models |= {} if settings.from_scratch else {"float": subject.model}
        write = partial(reporting.generations, models | {"quantized": model}, subject, self.splits)
        written = reporting.optional("generations", write) or []
        samples = [{"prompt": row["prompt"], "continuation": row["quantized"]} for row in written]
        results = dict(stages.results)
        metrics: dict[str, Any] = {
            "format": "qat-metrics",
            "version": 1,
            "trained": results[str(stages.current)],
            **{
                name: results.pop(name)
                for name in ("source", "float", "rounded")
                if name in results
            },
            "stages": results,
            "losses": history.losses,
            "held_out": history.held_out,
            "tuning": asdict(histories["tune"]) if settings.finetune else None,
            "sample": next(iter(samples), None),
            "generations": written,
            "about": reporting.about(settings, model, self.learned, files),
            "output": str(folder.path),
        }
        measure = partial(reporting.sensitivity, model, subject, self.splits)
        sensitivity = (
            None
            if settings.from_scratch
            else reporting.optional("each layer's sensitivity", measure)
        )
        write_run_page(folder.path / "report.html", settings.model, metrics, sensitivity)
        write_json(folder.path / METRICS, metrics)
        folder.tidy()
        return metrics
