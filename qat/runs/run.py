"""One run, from its settings to a saved model and `metrics.json`."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from qat.config.costs import guessed_rows
from qat.config.effort import choose_effort
from qat.config.fitting import Clock, fit
from qat.config.planning import Planning
from qat.config.settings import TrainSettings, as_flags
from qat.config.sizing import Sizing
from qat.config.subject import Subject
from qat.conversion.manifest import describe
from qat.conversion.modes import set_low_bit_products
from qat.conversion.plan import Plan, resolve
from qat.conversion.prepare import report
from qat.data.text import fitting_length
from qat.exporters import exporting
from qat.layers import LayerSpec
from qat.reports.pages import NOT_LEARNED
from qat.runs import checks, inputs
from qat.runs.claiming import claimed_folder
from qat.runs.finishing import Finishing
from qat.runs.phases import History, Phase
from qat.runs.reading import DataReader, RunData
from qat.runs.recovery import recover, seal_tuned_model
from qat.runs.resuming import resumed_settings
from qat.runs.sharing import shared
from qat.runs.stages import Stages
from qat.runs.tuning import tune
from qat.storage.stores import FileStore, widen
from qat.training.world import World, precision_of
from qat.utils.checksums import seal
from qat.utils.devices import device_name, release_memory
from qat.utils.scratch import scratch_near

if TYPE_CHECKING:
    from transformers import PreTrainedModel


logger = logging.getLogger(__name__)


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
    """All processes treat and train the model. The first alone keeps the folder, reads the data
    and finishes."""

    def __init__(self, settings: TrainSettings) -> None:
        self.settings = settings
        self.world = World(settings.parallel, settings.tp_size, settings.log_with, settings.device)

    def execute(self) -> dict[str, Any]:
        with self.world.running():
            return self._execute()

    def _execute(self) -> dict[str, Any]:
        given = self.settings
        with claimed_folder(
            given.output, given.model, self.world, given.resume, given.dry_run
        ) as folder:
            self.folder = folder
            self.settings = self.world.on_rank_zero(self._resolve_settings)
            metrics = None
            if not given.dry_run:
                metrics = self.world.on_rank_zero(self._earlier_result)
            if metrics is None:
                self.world.on_rank_zero(self._check_resumable)
                outline = self._plan()
                if given.dry_run:
                    return self.forecast.as_dict()
                with scratch_near(folder.path):
                    metrics = self._run(outline)
        checks.check_export_size(self.settings, metrics)
        return metrics

    def _run(self, outline: "PreTrainedModel") -> dict[str, Any]:
        outline = self._begin(outline)
        with self._tracking():
            stages, model, histories = self._work(outline, Clock(self.forecast))
        finishing = Finishing(self.settings, self.subject, self.data, stages, histories)
        return self.world.on_rank_zero(lambda: finishing.finish(model))

    def _resolve_settings(self) -> TrainSettings:
        """Return the settings with their folder and precision, and those that a resumed run had."""
        if self.folder.read() is None:
            settings = self.settings.with_length()
        else:
            settings = resumed_settings(self.settings, self.folder)
        precision = precision_of(settings.mixed_precision, self.world.device)
        output = settings.output or str(self.folder.path)
        return settings.model_copy(update={"mixed_precision": precision, "output": output})

    def _earlier_result(self) -> dict[str, Any] | None:
        """Return the metrics of a resumed run that has finished already."""
        metrics = self.folder.read_metrics()
        if metrics is not None:
            inputs.check_remaining_inputs(self.settings, self.folder)
            logger.info("%s has finished already.", self.folder.path)
            self.folder.tidy()
        return metrics

    def _check_resumable(self) -> None:
        if self.folder.read() is None:
            return
        inputs.check_inputs(self.settings, self.folder)
        if not self.settings.dry_run:
            recover(self.folder)

    def _plan(self) -> "PreTrainedModel":
        """Check and choose all that needs no weights, and return the converted outline."""
        settings, world = self.settings, self.world
        checks.check_machine(settings, world)
        self.planning = Planning(settings)
        memory = world.on_rank_zero(lambda: settings.max_memory or world.memory_of_each())
        commits = inputs.recorded_commits(self.folder)
        self.subject = Subject(settings, FileStore(world.device, memory), commits.get("model"))
        checks.check_task(settings, self.subject)
        if settings.teacher is not None:
            self.subject.learn_from(settings.teacher, commits.get("teacher"))
        self._choose(world.on_rank_zero(self._length_of_data), "For the data")
        self.sizing = None
        if settings.target_size is not None:
            self.sizing = Sizing(settings, self.subject)
            self.planning.plan = world.on_rank_zero(self.sizing.guess)
        outline = self._converted(reported=self.sizing is None)
        effort = choose_effort(self.settings, self.subject.task_name, outline, self.subject.store)
        self._choose(effort, f"For --effort {settings.effort}")
        self._asked = self.settings
        rows = guessed_rows(self.settings)
        self._fit(outline, rows)
        if settings.epochs and settings.dry_run:
            logger.info("The data is not read yet; taking an epoch as %s sequences.", f"{rows:,}")
        if settings.dry_run or not settings.epochs:
            logger.info("%s", self.forecast)
        if settings.data is not None and not settings.learns:
            logger.warning(NOT_LEARNED)
        return outline

    def _length_of_data(self) -> dict[str, Any]:
        """Return the `seq_len` that keeps whole what is learned, if the user has left it open."""
        settings, subject = self.settings, self.subject
        is_open = "seq_len" not in settings.model_fields_set
        learns_text = settings.learns and settings.data and not subject.task.needs_data
        if not (is_open and learns_text) or checks.is_bare_forecast(settings):
            return {}
        return {
            "seq_len": fitting_length(subject.options, subject.source.config, subject.processor)
        }

    def _choose(self, chosen: dict[str, Any], reason: str) -> None:
        if chosen:
            logger.info("%s: %s.", reason, " ".join(as_flags(chosen)))
            self.settings = self.settings.model_copy(update=chosen)
            self.subject.settle(self.settings)

    def _converted(self, reported: bool = True) -> "PreTrainedModel":
        settings, outline = self.settings, self.subject.source.meta_model()
        left = self.planning.apply(outline).left
        if settings.export is not None:
            exporting.adapt(outline, settings.export, settings.share_scales)
        if reported:
            logger.info("%s", report(outline, left))
        if settings.low_bit_products:
            set_low_bit_products(outline)
        checks.check_outline(settings, self.subject, outline, self.world)
        return outline

    def _fit(self, outline: "PreTrainedModel", rows: int) -> None:
        settings, world = self._asked.for_rows(rows), self.world
        self.forecast = world.on_rank_zero(lambda: fit(settings, self.subject, outline, world))
        self.settings = settings.model_copy(
            update=self.forecast.choices | {"task": self.subject.task_name}
        )
        splits_blocks = world.tp_size > 1 or world.mode == "shard"
        if settings.teacher and splits_blocks and not self.settings.cache_teacher:
            raise ValueError(f"{world.mode} needs the answers of --teacher cached; use fsdp")

    def _begin(self, outline: "PreTrainedModel") -> "PreTrainedModel":
        """Open the weights and the data, and return the outline with its final formats.

        Nothing is written to the folder until all that can be refused has been checked.
        """
        world, folder, subject = self.world, self.folder, self.subject
        if self.settings.from_scratch:
            subject.source.randomise(self.settings.seed)
        reader = DataReader(subject, folder)
        rows = world.on_rank_zero(lambda: reader.split(self.settings))
        if self.settings.epochs:
            self._fit(outline, rows)
            logger.info("An epoch has %d sequences: %d steps in all.", rows, self.settings.steps)
            logger.info("%s", self.forecast)
        contents = world.on_rank_zero(lambda: self._check_data(reader, outline))
        plan = None
        if self.sizing is not None:
            plan = world.on_rank_zero(lambda: self._search(reader))
            self.planning.plan = plan
            outline = self._converted()
        world.on_rank_zero(lambda: self._record(reader, contents, plan))
        self.data = self._share(reader.data)
        logger.info(
            "Working in %s with %d process%s (%s) on %s, %d threads; mixed precision: %s.",
            *(folder.path, world.size, "es" * (world.size > 1), world.mode or "not parallel"),
            *(device_name(world.device), torch.get_num_threads(), self.settings.mixed_precision),
        )
        return outline

    def _check_data(self, reader: DataReader, outline: "PreTrainedModel") -> dict[str, Any]:
        """Return the digests of the tokens and weights that were read."""
        contents = inputs.check_contents(self.settings, self.subject, reader.splits, self.folder)
        checks.check_first_batch(
            self.settings, self.subject, outline, reader.splits.small_calibration[0]
        )
        return contents

    def _search(self, reader: DataReader) -> Plan | LayerSpec:
        """Return the formats that fit `--target-size` best. A resumed run keeps those it had."""
        assert self.sizing is not None
        if self.folder.plan.is_file():
            return resolve(self.folder.plan)
        return self.sizing.search(reader.splits.small_calibration)

    def _record(
        self, reader: DataReader, contents: dict[str, Any], plan: Plan | LayerSpec | None
    ) -> None:
        settings, folder = self.settings, self.folder
        reader.add_own_text(settings)
        described = inputs.describe_inputs(settings, self.subject, folder)
        folder.update(settings=settings.record(), inputs=described, **contents)
        reader.store_samples()
        if isinstance(plan, Plan):
            plan.save(folder.plan)
            seal(folder.plan)

    def _share(self, data: RunData | None) -> RunData:
        settings, subject = self.settings, self.subject
        own = {"model": subject.model, "processor": subject.processor, "task": subject.task}
        steps = max((phase.steps for phase in settings.phases), default=0)
        folder = self.folder.work / "shared"
        return shared(data, self.world, folder, own, steps * settings.batch_size)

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
    ) -> tuple[Stages, "PreTrainedModel", dict[str, History]]:
        settings, data, folder, world = self.settings, self.data, self.folder, self.world
        subject, untuned, earlier_steps = self.subject, None, 0
        histories = {"train": History()}
        if settings.finetune:
            clock.announce("tune")
            phase = Phase(settings.tuning, subject, data.learned, data.retained, folder, world)
            histories["tune"] = tune(phase)
            world.on_rank_zero(lambda: seal_tuned_model(folder))
            untuned, earlier_steps = subject.model, settings.steps
            subject = subject.tuned(folder.tuned)
            release_memory()
        stages = Stages(settings.quantizing, subject, data.splits, folder, world, data.general)
        stages.run(describe(outline), clock.announce, untuned)
        if not settings.quantizing.training_steps:
            model = stages.open()
            widen(model)
            return stages, model.eval(), histories
        clock.announce("train")
        phase = Phase(
            settings.quantizing, subject, data.splits, data.retained, folder, world, earlier_steps
        )
        model, histories["train"] = phase.run(stages.open)
        return stages, model, histories
