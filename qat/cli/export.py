"""`qat export`."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from qat.cli.parsing import parse, set_up_process
from qat.config.settings import DeviceSettings, Target

logger = logging.getLogger(__name__)


class ExportSettings(DeviceSettings):
    """Write a trained model's codes and scales for a runtime, and check them on disk."""

    model: str
    """A run's folder, or a saved or packed model."""
    output: str
    """The folder to write, or for gguf the file."""
    format: Target = "packed"
    """packed is for qat, compressed-tensors for transformers, vllm for vLLM, gguf for llama.cpp."""
    tokenizer: str | None = None
    """The tokenizer's name or folder, if there is none beside the model."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    overwrite: bool = False
    """Replace an earlier export. Files that it did not write, or that were changed, stay."""


def run(arguments: Sequence[str]) -> None:
    settings = parse(ExportSettings, "export", arguments, positional="model")
    set_up_process()
    from qat.exporters.exporting import export, exporter_for
    from qat.pipeline.managed import placement_for_reading
    from qat.storage.pretrained import load_processor
    from qat.storage.saved import model_folder, open_saved
    from qat.utils.devices import choose_device, device_name

    device = choose_device(settings.device)
    exporter_for(settings.format)
    trusted = settings.trust_remote_code
    tokenizer = settings.tokenizer and load_processor(settings.tokenizer, "AutoTokenizer", trusted)
    folder = model_folder(settings.model)
    options = {"tokenizer": tokenizer, "overwrite": settings.overwrite, **_for_card(folder)}
    model = open_saved(folder, None, True, trusted)
    logger.info("Working on %s.", device_name(device))
    placement = placement_for_reading(device)
    print(export(model, settings.output, settings.format, placement=placement, **options))


def _for_card(folder: Path) -> dict[str, Any]:
    """Return what the run around a saved model has recorded of it."""
    from qat.runs.folder import METRICS, RunFolder, recorded_settings
    from qat.storage.saved import RUN_SUBFOLDER
    from qat.utils.files import read_settings

    facts: dict[str, Any] = {"saved": folder}
    if folder.resolve().name not in (RUN_SUBFOLDER, "packed"):
        return facts
    run = RunFolder(folder.resolve().parent)
    record = run.read()
    if record is None:
        return facts
    settings = recorded_settings(record)
    if settings.from_scratch:
        return facts | {"source": ""}
    facts |= {"source": settings.model, "finetuned": settings.finetune}
    facts["learned_labels"] = settings.learns
    if (run.path / METRICS).is_file():
        trained = read_settings(run.path / METRICS, 2**28)["trained"]
        if settings.data is None and settings.eval_data is None:
            facts["general_kl"] = trained.get("kl")
        else:
            facts |= {"kl": trained.get("kl"), "general_kl": trained.get("kl_own_text")}
    return facts
