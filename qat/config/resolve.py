"""`resolve`: from what the user gave, the machine and the model's sizes to a frozen `RunConfig`.

This is the only module that fills in settings. Two of them need the data, and are resolved in a
second step: the steps that `--epochs` takes, and the formats for `--target-size`.
"""

import logging
import math
from dataclasses import dataclass, replace
from datetime import datetime
from typing import TYPE_CHECKING, Any

from qat.config import checks
from qat.config.base import as_flags
from qat.config.costs import Costs, guessed_rows, guessed_tokens
from qat.config.effort import CHOSEN, Effort
from qat.config.export_formats import formats_for_exports, log_bits
from qat.config.fitting import fit
from qat.config.forecast import Forecast
from qat.config.machine import Machine
from qat.config.options import data_options, training_config, tuning_config
from qat.config.planning import Planning
from qat.config.scheduling import check_schedule
from qat.config.settings import TrainSettings
from qat.config.sizing import Sizing
from qat.config.source import SourceModel
from qat.config.timing import choose_for_time
from qat.conversion.manifest import Manifest, describe, restore
from qat.conversion.modes import set_low_bit_products
from qat.conversion.plan import Plan
from qat.conversion.prepare import report
from qat.data.options import DataOptions
from qat.exporters import exporting
from qat.layers import LayerSpec
from qat.pipeline.layout import Layout, can_hold
from qat.structure.sizes import Sizes
from qat.training.stage import TrainingConfig
from qat.training.world import precision_of

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

_TUNING_EPOCHS = 3.0


@dataclass(frozen=True)
class RunConfig:
    """A run, with nothing left to choose."""

    settings: TrainSettings
    """With every choice filled in. The run's folder records them."""
    formats: Manifest
    """Those of each layer."""
    data: DataOptions
    tuning: TrainingConfig | None
    training: TrainingConfig | None
    layout: Layout
    forecast: Forecast
    unfitted: TrainSettings
    """The settings before those of training were chosen, from which the second step starts."""

    @property
    def training_configs(self) -> list[TrainingConfig]:
        """Those of tuning and of training that the run has."""
        return [config for config in (self.tuning, self.training) if config is not None]


def resolve(
    given: TrainSettings, source: SourceModel, machine: Machine, today: datetime | None = None
) -> RunConfig:
    """Make every check and every choice that needs no weights.

    Args:
        given: What the user gave, with the run's folder as `output`.
        source: The float model.
        machine: Where the run takes place.
        today: The date for chat templates that write one.

    Raises:
        ValueError: A setting or the model is unusable, or the run cannot fit.
    """
    defaults: dict[str, Any] = {"task": source.task_name}
    defaults["mixed_precision"] = precision_of(given.mixed_precision, machine.device)
    if given.finetune and given.epochs is None and "steps" not in given.model_fields_set:
        defaults["epochs"] = _TUNING_EPOCHS
    settings = given.model_copy(update=defaults)
    checks.check_machine(settings, machine)
    checks.check_task(settings, source)
    reason = "For the data"
    if settings.dry_run:
        reason = "For the start of the data, which is all that a dry run reads"
    settings = _with_choices(settings, _length_of_data(settings, source, today), reason)
    formats = formats_for_exports(settings, source)
    settings = _with_choices(settings, formats, f"For {' and '.join(settings.export)}")

    guess = None
    if settings.target_size is not None:
        guess = Sizing(settings, source).guess()
    meta_model = _converted(settings, source, machine, guess, is_final=guess is None)
    budgets = _budgets(settings, source, machine, meta_model)
    settings = _with_choices(settings, budgets, "For this model and machine")

    check_schedule(settings, meta_model, knows_steps=not settings.epochs)
    rows = guessed_rows(settings)
    config = _fitted(settings, source, machine, meta_model, rows, today)
    if settings.epochs and settings.dry_run:
        logger.info("The data is not read yet; taking an epoch as %s sequences.", f"{rows:,}")
    if settings.dry_run or not settings.epochs:
        logger.info("%s", config.forecast)
    return config


def resolve_epochs(
    config: RunConfig, source: SourceModel, machine: Machine, rows: int
) -> RunConfig:
    """Return the config for data of which an epoch has so many rows."""
    if not config.settings.epochs:
        return config
    meta_model = source.pretrained.meta_model()
    restore(meta_model, config.formats)
    fitted = _fitted(config.unfitted, source, machine, meta_model, rows, config.data.today)
    check_schedule(fitted.settings, meta_model, knows_steps=True)
    logger.info("An epoch has %d sequences: %d steps in all.", rows, fitted.settings.steps)
    logger.info("%s", fitted.forecast)
    return replace(fitted, layout=config.layout)  # The model has its place already.


def resolve_plan(
    config: RunConfig, source: SourceModel, machine: Machine, plan: Plan | LayerSpec
) -> RunConfig:
    """Return the config with the formats that the search for `--target-size` has found."""
    meta_model = _converted(config.settings, source, machine, plan, is_final=True)
    return replace(config, formats=describe(meta_model))


def _with_choices(settings: TrainSettings, choices: dict[str, Any], reason: str) -> TrainSettings:
    if choices:
        logger.info("%s: %s.", reason, " ".join(as_flags(choices)))
    return settings.model_copy(update=choices)


def _budgets(
    settings: TrainSettings, source: SourceModel, machine: Machine, meta_model: "PreTrainedModel"
) -> dict[str, Any]:
    """Return how many tokens each stage reads, where the user has left that open."""
    if source.task_name != "causal-lm":
        return {}
    nbytes = source.pretrained.dtype.itemsize * Sizes.of(meta_model).total
    fits = can_hold(machine.device, machine.memory, nbytes)
    data_tokens = None
    if not settings.own_answers:  # Answers are far longer than their prompts.
        data_tokens = guessed_tokens(settings)
    effort = Effort(meta_model, machine, fits, data_tokens)
    has_chosen = set(CHOSEN) - {"steps"} <= settings.model_fields_set  # as a resumed run has
    if settings.time is None or has_chosen:
        return effort.choose(settings)

    def seconds_of(candidate: TrainSettings) -> float:
        with_steps = _with_steps_of_epochs(candidate, guessed_rows(candidate))
        return Costs(with_steps, source, meta_model, machine).seconds()

    return choose_for_time(settings, effort, seconds_of)


def _with_steps_of_epochs(settings: TrainSettings, rows: int) -> TrainSettings:
    if settings.epochs is None:
        return settings
    steps = math.ceil(settings.epochs * rows / settings.batch_size)
    return settings.model_copy(update={"steps": steps})


def _length_of_data(
    settings: TrainSettings, source: SourceModel, today: datetime | None
) -> dict[str, Any]:
    """Return the `seq_len` that keeps whole what is learned, if the user has left it open."""
    is_open = "seq_len" not in settings.model_fields_set
    if not (is_open and settings.learns and settings.data) or checks.is_bare_forecast(settings):
        return {}
    options = data_options(settings, today)
    return {
        "seq_len": source.task.fitting_length(options, source.pretrained.config, source.processor)
    }


def _converted(
    settings: TrainSettings,
    source: SourceModel,
    machine: Machine,
    plan: Plan | LayerSpec | None,
    is_final: bool,
) -> "PreTrainedModel":
    """Return a meta model with the formats of the flags, or of `plan`. Final ones are logged."""
    meta_model = source.pretrained.meta_model()
    left = Planning(settings, plan).apply(meta_model).left
    changes = exporting.adapt_to_all(meta_model, settings.export, settings.share_scales)
    if is_final:
        for paragraph in (*changes, report(meta_model, left)):
            logger.info("%s", paragraph)
        log_bits(settings, meta_model)
    if settings.low_bit_products:
        set_low_bit_products(meta_model)
    checks.check_meta_model(settings, source, meta_model, machine)
    return meta_model


def _fitted(
    unfitted: TrainSettings,
    source: SourceModel,
    machine: Machine,
    meta_model: "PreTrainedModel",
    rows: int,
    today: datetime | None,
) -> RunConfig:
    settings = _with_steps_of_epochs(unfitted, rows)
    costs = Costs(settings, source, meta_model, machine)
    layout, forecast = fit(costs, source)
    settings = settings.model_copy(update=forecast.choices)
    checks.check_teacher(settings, machine)

    def with_memory(config: TrainingConfig | None) -> TrainingConfig | None:
        if config is None:
            return None
        return replace(config, memory=costs.training(config).memory)

    return RunConfig(
        settings=settings,
        formats=describe(meta_model),
        data=data_options(settings, today),
        tuning=with_memory(tuning_config(settings, costs.dtype)),
        training=with_memory(training_config(settings, costs.dtype)),
        layout=layout,
        forecast=forecast,
        unfitted=unfitted,
    )
