"""One run, from its settings to a saved model, an export and `metrics.json`. Start reading here."""

import logging
import shlex
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch

from qat.config.forecast import Clock, DryRun
from qat.config.machine import Machine
from qat.config.options import stage_options
from qat.config.resolve import RunConfig, resolve
from qat.config.settings import TrainSettings
from qat.config.source import SourceModel
from qat.conversion.manifest import restore
from qat.data.splits import Splits
from qat.methods.reshape import set_rotation
from qat.methods.stages import build_stages
from qat.pipeline.checkpoints import StageCheckpoints
from qat.pipeline.managed import Managed, placement_for
from qat.pipeline.running import run_stages
from qat.pipeline.stage import Scores, Stage
from qat.pipeline.validation import Criterion, Validator
from qat.reports.metrics import RunMetrics
from qat.reports.verdict import NOT_LEARNED
from qat.runs import checks, inputs
from qat.runs.claiming import claimed_folder
from qat.runs.continuing import EarlierRun
from qat.runs.deadline import Deadline, as_it_ran
from qat.runs.finishing import Outcome, Tuning, finish, save_model
from qat.runs.folder import RunFolder
from qat.runs.recovery import recover
from qat.runs.resuming import resumed_settings
from qat.runs.run_data import RunData, load_data
from qat.runs.tuning import tune
from qat.training.loop import Stopped
from qat.training.stage import Training, TrainingInputs
from qat.training.world import World
from qat.utils.devices import device_name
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
    return dict(run(TrainSettings.checked(settings)))


def run(given: TrainSettings) -> RunMetrics | DryRun:
    """Start or resume a run, and return its metrics, or with `dry_run` its forecast.

    Every process runs the stages. Rank 0 alone keeps the folder, reads the data and finishes.
    """
    world = World(given.parallel, given.tp_size, given.log_with, given.device)
    claiming = claimed_folder(given.output, given.model, world, given.resume, given.dry_run)
    with world.running(), claiming as folder:
        settings = world.on_rank_zero(lambda: resumed_settings(given, folder))
        repositories = world.on_rank_zero(lambda: checks.checked_repositories(settings))
        metrics = world.on_rank_zero(lambda: _review_folder(settings, folder))
        if metrics is None:
            machine = Machine.of(world, settings.max_memory)
            source = _open_source(settings, folder)
            config = world.on_rank_zero(
                lambda: resolve(settings, source, machine, folder.started())
            )
            if settings.data is not None and not settings.learns:
                logger.warning(NOT_LEARNED)
            if settings.dry_run:
                return config.forecast.as_dict()
            with scratch_near(folder.path), _advice_on_stopping(folder):
                metrics = _quantize(config, source, machine, folder, world)
    checks.check_export_size(settings, metrics)
    if world.is_rank_zero and not settings.dry_run:
        for target, repository in repositories.items():
            export = folder.path / checks.export_name(target)
            logger.info("Uploaded %s to %s", export, repository.push(export))
    return metrics


def _quantize(
    config: RunConfig, source: SourceModel, machine: Machine, folder: RunFolder, world: World
) -> RunMetrics:
    """Read the data, tune if asked, run the stages, and save, export and report the result."""
    started = time.monotonic()
    if config.settings.from_scratch:
        source.pretrained.randomise(config.settings.seed)
    placement = placement_for(world.device, config.layout, world)
    config, data = load_data(config, source, machine, placement, folder, world)
    clock = Clock(config.forecast)
    _log_start(config, folder, world)

    with _tracking(config, folder, world):
        original = source
        tuning_log = None
        if config.tuning is not None:
            clock.announce(config.tuning.name)
            learned = _training_inputs(source, data.learned, data.retained)
            stage = Training(config.tuning, learned, world, folder.tuning)
            tuning_log = tune(stage, source, data.learned, placement, folder)
            source = source.tuned(folder.tuned)
        validator = _validator(config, source, data, placement)
        tuning = None
        if tuning_log is not None:
            scores = world.on_rank_zero(lambda: _score_untuned(original, validator, folder))
            placement.make_room(config.layout.memory)  # The tuned model takes the source's place.
            tuning = Tuning(original, scores, tuning_log)

        model = _load_model(config, source)
        interval = 60 * config.settings.checkpoint_minutes
        checkpoints = StageCheckpoints(folder.work, model, placement, interval, folder.model)
        with checkpoints.saving_on_failure():
            results = run_stages(
                model,
                _stages(config, source, data, folder, world, started),
                data.splits,
                placement,
                validate=validator,
                checkpoints=checkpoints,
                on_start=clock.announce,
            )
            world.on_rank_zero(
                lambda: save_model(config, source, model, data, placement, folder, checkpoints)
            )

    def conclude() -> RunMetrics:
        outcome = Outcome(model, source, validator.score(), results, tuning)
        return finish(as_it_ran(config, folder), outcome, data, placement, folder)

    return world.on_rank_zero(conclude)


def _review_folder(settings: TrainSettings, folder: RunFolder) -> RunMetrics | None:
    """Check what an earlier attempt has left, and return its metrics if it has finished."""
    if folder.read() is None:
        return None
    metrics = None
    if not settings.dry_run:
        metrics = folder.read_metrics()
    if metrics is not None:
        inputs.check_remaining_inputs(settings, folder)
        logger.info("%s has finished already.", folder.path)
        folder.tidy()
        metrics["output"] = str(folder.path)  # It may have moved, or be named from elsewhere.
        return metrics
    inputs.check_inputs(settings, folder)
    if not settings.dry_run:
        recover(folder)
    return None


def _open_source(settings: TrainSettings, folder: RunFolder) -> SourceModel:
    """Return the float model. A resumed run takes each hub model at the commit it began with."""
    checks.check_model_is_no_run(settings)
    commits = inputs.recorded_commits(folder)
    source = SourceModel(settings, commits.get("model"))
    if settings.teacher is not None:
        source.learn_from(settings.teacher, commits.get("teacher"))
    return source


def _load_model(config: RunConfig, source: SourceModel) -> "PreTrainedModel":
    """Return a converted model, whose weights rest in the files of its source."""
    settings = config.settings
    model = source.pretrained.open()
    restore(model, config.formats)
    if settings.rotation and "reshape" in settings.methods:  # That stage switches it on again.
        set_rotation(model, 0, settings.share_scales)
    return model


def _stages(
    config: RunConfig,
    source: SourceModel,
    data: RunData,
    folder: RunFolder,
    world: World,
    started: float,
) -> list[Stage]:
    """Return the run's stages in their order: rounding, the block-wise ones, and training."""
    training = None
    if config.training is not None:
        learned = _training_inputs(source, data.splits, data.retained)
        step_limit = None
        if config.settings.time is not None:
            step_limit = Deadline(config, started, folder, world).steps
        training = Training(config.training, learned, world, folder.work, step_limit)
    options = replace(stage_options(config.settings), teacher=source.model)
    stages = build_stages(config.settings.methods, options, training)
    if config.settings.continue_from is not None:
        stages.insert(-1, EarlierRun(config.settings.continue_from))
    return stages


def _training_inputs(
    source: SourceModel, splits: Splits, retained: Splits | None
) -> TrainingInputs:
    return TrainingInputs(
        task=source.task,
        splits=splits,
        float_model=source.model,
        teacher=source.teacher,
        retained=retained,
        processor=source.processor,
    )


def _validator(
    config: RunConfig, source: SourceModel, data: RunData, placement: Managed
) -> Validator:
    """Return what scores the model after each stage, against the float model of `source`."""
    settings = config.settings
    teacher = None
    if source.other_teacher is not None and settings.distils:
        teacher = source.teacher
    criterion = Criterion(
        distils=settings.distils,
        teacher=teacher,
        general_share=settings.mix,
        has_reference=not settings.from_scratch,
    )
    return Validator(source.model, source.task, placement, data.splits, data.general, criterion)


def _score_untuned(original: SourceModel, validator: Validator, folder: RunFolder) -> Scores:
    """Return the source's figures, or stop the run if the tuned model's are worse."""
    scores = validator.score(original.model)
    checks.check_tuning_helped(scores.figures, validator.score().figures, folder.tuned)
    return scores


def _log_start(config: RunConfig, folder: RunFolder, world: World) -> None:
    processes = "1 process (not parallel)"
    if world.size > 1:
        processes = f"{world.size} processes ({world.mode})"
    logger.info(
        "Working in %s with %s on %s, %d threads; mixed precision: %s.",
        folder.path,
        processes,
        device_name(world.device),
        torch.get_num_threads(),
        config.settings.mixed_precision,
    )


@contextmanager
def _tracking(config: RunConfig, folder: RunFolder, world: World) -> Iterator[None]:
    """Open and close the trackers of `--log-with`."""
    accelerator = world.accelerator
    if config.training_configs:
        accelerator.project_configuration.logging_dir = str(folder.path)
        accelerator.init_trackers("logs", {name: str(value) for name, value in config.settings})
    try:
        yield
    finally:
        for tracker in accelerator.trackers:
            tracker.finish()


@contextmanager
def _advice_on_stopping(folder: RunFolder) -> Iterator[None]:
    """Add the flags that resume the run to the message of an early stop."""
    try:
        yield
    except Stopped as stopped:
        advice = f"To go on, add: --resume --output {shlex.quote(str(folder.path))}"
        raise Stopped(f"{stopped} {advice}", stopped.status) from None
