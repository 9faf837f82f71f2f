"""The end of a run: saving and exporting its model, and writing its metrics and its report."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, cast

from qat.config.resolve import RunConfig
from qat.config.source import SourceModel
from qat.exporters import exporting
from qat.pipeline.checkpoints import StageCheckpoints
from qat.pipeline.managed import Managed
from qat.pipeline.packing import apply_rotations
from qat.pipeline.stage import Scores, StageLog, StageResult, final_result
from qat.reports import reporting
from qat.reports.metrics import Figures, Measurements, RunMetrics, Sample
from qat.reports.pages import write_run_page
from qat.runs.checks import export_name
from qat.runs.folder import METRICS, RunFolder
from qat.runs.generation_check import Writing, check_generation
from qat.runs.run_data import RunData
from qat.storage.saved import save
from qat.storage.weights import mark_as_fp32
from qat.training.stopping import add_stop_tokens
from qat.utils.devices import release_memory
from qat.utils.files import write_json

if TYPE_CHECKING:
    from transformers import PreTrainedModel

logger = logging.getLogger(__name__)

FORMAT, VERSION = "qat-metrics", 1


@dataclass(frozen=True)
class Tuning:
    """What `--finetune` has started from, and how it went."""

    source: SourceModel
    source_scores: Scores
    log: StageLog


@dataclass(frozen=True)
class Outcome:
    """A run whose stages are over."""

    model: "PreTrainedModel"
    reference: SourceModel
    """The float model that it follows. After `--finetune`, that is the tuned one."""
    reference_scores: Scores
    results: Sequence[StageResult]
    tuning: Tuning | None


def save_model(
    config: RunConfig,
    source: SourceModel,
    model: "PreTrainedModel",
    data: RunData,
    placement: Managed,
    folder: RunFolder,
    checkpoints: StageCheckpoints,
) -> None:
    """Write the run's `model/`, from which a run that is stopped after this goes on."""
    if config.training is not None and not config.training.distils and model.can_generate():
        add_stop_tokens(model.generation_config, data.splits.stop_tokens)
    apply_rotations(model, placement)
    mark_as_fp32(model)
    if checkpoints.progress.saved is None:  # Otherwise the model was just read from there.
        save(model, folder.model, tokenizer=source.processor)
        folder.write_held_out(data.splits.evaluation)
    checkpoints.model_saved()
    release_memory()


def finish(
    config: RunConfig, outcome: Outcome, data: RunData, placement: Managed, folder: RunFolder
) -> RunMetrics:
    """Write the export, the report and the metrics, and return those."""
    settings = config.settings
    files = [folder.model]
    if outcome.tuning is not None:
        files.append(folder.tuned)
    for target in settings.export:
        files.append(_export(config, outcome, placement, folder, target))
        release_memory()

    writing = reporting.optional("generations", lambda: _writing(config, outcome, data, placement))
    generations, generation = writing or Writing([], None)
    sample = None
    if generations:
        sample = Sample(prompt=generations[0]["prompt"], continuation=generations[0]["quantized"])
    metrics: RunMetrics = {
        **_measurements(outcome),
        "step_tokens": settings.batch_size * settings.seq_len,
        "sample": sample,
        "generations": generations,
        "generation": generation,
        "left_out": reporting.left_out(config, outcome.reference, data.learned),
        "about": reporting.about(config, outcome.model, data.learned, files),
        "output": str(folder.path),
    }

    sensitivity = None
    if not settings.from_scratch:
        sensitivity = reporting.optional(
            "each layer's sensitivity",
            lambda: reporting.sensitivity(
                outcome.model, outcome.reference, placement, data.splits, settings.mixed_precision
            ),
        )
    write_run_page(folder.path / "report.html", settings.model, metrics, sensitivity)
    write_json(folder.path / METRICS, metrics)
    folder.tidy()
    return metrics


def _export(
    config: RunConfig, outcome: Outcome, placement: Managed, folder: RunFolder, target: str
) -> Path:
    settings = config.settings
    figures = final_result(outcome.results).as_dict()
    kl = None
    if settings.data is not None or settings.eval_data is not None:
        kl = figures.get("kl")  # Otherwise it is the figure on general text.
    path = folder.path / export_name(target)
    exported = exporting.export(
        outcome.model,
        path,
        target,
        tokenizer=outcome.reference.processor,
        overwrite=True,
        source="" if settings.from_scratch else settings.model,
        kl=kl,
        general_kl=figures.get("kl_own_text"),
        saved=folder.model,
        finetuned=settings.finetune,
        learned_labels=settings.learns,
        placement=placement,
    )
    logger.info("%s", exported)
    return path


def _measurements(outcome: Outcome) -> Measurements:
    """Return the part of `metrics.json` that the stages have measured."""
    rounded, *stages = outcome.results
    assert rounded.scores is not None
    training = outcome.results[-1].log
    metrics: Measurements = {
        "format": FORMAT,
        "version": VERSION,
        "trained": _figures(final_result(outcome.results)),
        "float": _figures(outcome.reference_scores),
        "rounded": _figures(rounded.scores),
        "stages": {result.name: _figures(result) for result in stages},
        "losses": training.losses,
        "held_out": training.held_out,
        "tuning": None,
    }
    if final_result(outcome.results) is rounded:
        metrics["trained"] = metrics["rounded"]
    if outcome.tuning is not None:
        log = outcome.tuning.log
        metrics["source"] = _figures(outcome.tuning.source_scores)
        metrics["tuning"] = {"losses": log.losses, "held_out": log.held_out, "seconds": log.seconds}
    return metrics


def _figures(result: Scores | StageResult) -> Figures:
    return cast(Figures, result.as_dict())


def _writing(config: RunConfig, outcome: Outcome, data: RunData, placement: Managed) -> Writing:
    """Return what the source, the float and the quantized model write after the same prompts."""
    models = {}
    if outcome.tuning is not None:
        models["source"] = outcome.tuning.source.model
    if not config.settings.from_scratch:
        models["float"] = outcome.reference.model
    models["quantized"] = outcome.model
    return check_generation(models, outcome.reference, placement, data.splits)
