"""The reasons for which a run stops that show only once it has weights and data."""

import logging
import math
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

from qat.config.resolve import RunConfig
from qat.config.settings import TrainSettings
from qat.config.source import SourceModel
from qat.conversion.manifest import restore
from qat.conversion.probing import check_quantizers_run
from qat.exporters import exporting
from qat.exporters.hub import Repository
from qat.layers.loss import UNLABELLED
from qat.pipeline.placement import Placement
from qat.reports.metrics import RunMetrics
from qat.runs.folder import RunFolder
from qat.storage.known_files import CONFIG
from qat.training.loop import FP16_OVERFLOW
from qat.utils.batches import Inputs, as_dict
from qat.utils.devices import autocast

logger = logging.getLogger(__name__)

# A few steps move the held-out loss a little either way. A rise counts from this share of the
# source's loss, and from so many nats.
_TOLERATED_SHARE = 0.01
_TOLERATED_NATS = 0.01
_TARGET = "{export}"


def checked_repositories(settings: TrainSettings) -> dict[str, Repository]:
    """Return each export's repository under `--push-to-hub`, and refuse one that would not do."""
    name = settings.push_to_hub
    if name is None:
        return {}
    if not settings.export:
        raise ValueError("--push-to-hub uploads the export, so it needs --export")
    if len(settings.export) > 1 and _TARGET not in name:
        raise ValueError(
            f"each export goes to a repository of its own, so put {_TARGET} in the name, as in "
            f"--push-to-hub {shlex.quote(f'{name}-{_TARGET}')}"
        )
    repositories = {}
    for target in settings.export:
        is_folder = exporting.exporter_for(target).file_name is None
        own_name = name.replace(_TARGET, target)
        repositories[target] = Repository.checked(own_name, settings.public, is_folder)
    return repositories


def check_model_is_no_run(settings: TrainSettings) -> None:
    """Refuse a run's folder as `--model`, and name the two things that may have been meant."""
    folder = RunFolder(settings.model)
    if (folder.path / CONFIG).exists() or not folder.model.is_dir() or folder.read() is None:
        return
    advice = f"to train it further, give --continue-from {shlex.quote(settings.model)}"
    float_model = folder.float_model()
    if float_model is not None:
        advice += f"; for other formats, give --model {shlex.quote(float_model)}"
    raise ValueError(f"{settings.model} is the folder of a run; {advice}")


def check_first_batch(
    config: RunConfig, source: SourceModel, placement: Placement, batch: Inputs
) -> None:
    """Refuse what shows only once the model runs on the data."""
    settings = config.settings
    if settings.learns and UNLABELLED in source.task.labels(batch):
        flag = "--loss"
        if settings.finetune:
            flag = "--finetune"
        raise ValueError(f"the data has no labels for this task, so leave out {flag}")
    model = source.pretrained.open()
    restore(model, config.formats)
    with placement.probing(model) as replaced:
        check_quantizers_run(model, batch, skip=replaced)
    if settings.mixed_precision == "fp16" and settings.trains:
        device = placement.device_for(model)
        with torch.no_grad(), placement.whole(source.model), autocast(device, "fp16"):
            logits = source.task.predict(source.model, as_dict(batch, device))
        if not logits.hidden.isfinite().all():
            raise ValueError(FP16_OVERFLOW)


def check_tuning_helped(source: Mapping[str, Any], tuned: Mapping[str, Any], saved: Path) -> None:
    """Stop a run whose tuned model, in the folder `saved`, scores worse than its source."""
    before, after = math.log(source["perplexity"]), math.log(tuned["perplexity"])
    logger.info("Tuning took the held-out loss from %.4g to %.4g.", before, after)
    if after <= before + max(_TOLERATED_SHARE * before, _TOLERATED_NATS):
        return
    raise ValueError(
        f"tuning made the held-out loss worse, from {before:.4g} to {after:.4g}, so nothing is "
        "quantized or exported. Start a new run with a lower --lr, fewer --epochs or --retain 1; "
        f"or, to quantize the tuned model all the same, with --model {shlex.quote(str(saved))} and "
        "no --finetune"
    )


def check_export_size(settings: TrainSettings, metrics: RunMetrics) -> None:
    """Fail a finished run whose export is larger than was asked for."""
    if settings.target_size is None:
        return
    name = export_name(settings.export[0])
    excess = metrics["about"]["files"][name] - settings.target_size
    if excess > 0:
        raise ValueError(
            f"{Path(metrics['output'], name)} is {excess:,} bytes over --target-size; it and the "
            "run are kept, but for one that fits, start a new run with that much less"
        )


def export_name(target: str) -> str:
    """Return the name of a run's export in its folder."""
    return exporting.exporter_for(target).file_name or target
