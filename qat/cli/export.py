"""`qat export`: writes a saved model for a runtime, with a card from the run that made it."""

import logging
import shlex
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Self, TypedDict

from pydantic import model_validator

from qat.cli.parsing import parse, set_up_process
from qat.config.base import Location, Target, flag_of
from qat.config.settings import DeviceSettings

if TYPE_CHECKING:
    from torch import nn

    from qat.exporters.exporting import Exported

logger = logging.getLogger(__name__)


class ExportSettings(DeviceSettings):
    """Write a trained model's codes and scales for a runtime, and check them on disk."""

    model: Location
    """A run's folder, or a saved or packed model."""
    output: Location | None = None
    """The folder to write, or for gguf the file. Without it, --push-to-hub uploads an export."""
    format: Target = "packed"
    """packed is for qat, compressed-tensors for transformers, vllm for vLLM, gguf for llama.cpp,
    onnx for ONNX Runtime, mlx for mlx-lm."""
    tokenizer: Location | None = None
    """The tokenizer's name or folder, if there is none beside the model."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    overwrite: bool = False
    """Replace an earlier export. Files that it did not write, or that were changed, stay."""
    push_to_hub: str | None = None
    """Upload the export to this repository on the Hugging Face Hub, as NAME or OWNER/NAME."""
    public: bool = False
    """Let that repository be public. Otherwise it must be private, or is created so."""

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.push_to_hub is None:
            if self.output is None:
                raise ValueError("--output: give the folder to write, or for gguf the file")
            if self.public:
                raise ValueError("--public goes with --push-to-hub")
        for name in ("format", "tokenizer", "overwrite"):
            if self.output is None and name in self.model_fields_set:
                raise ValueError(f"{flag_of(name)} needs --output, since it is for a new export")
        return self


class _CardFacts(TypedDict, total=False):
    """The arguments of `export` that only its model card needs."""

    source: str
    finetuned: bool
    learned_labels: bool
    kl: float | None
    general_kl: float | None


def run(arguments: Sequence[str]) -> None:
    """Write and verify the export, print its size, and upload it if that is asked for."""
    settings = parse(ExportSettings, "export", arguments, positional="model")
    set_up_process()
    if settings.push_to_hub is not None:
        _upload(settings, settings.push_to_hub)
    elif settings.output is not None:
        print(_export(settings, settings.output))


def _upload(settings: ExportSettings, name: str) -> None:
    """Upload a new export, or without an output, the one that is given as the model."""
    from qat.exporters.exporting import exporter_for
    from qat.exporters.hub import Repository

    if settings.output is None:
        path = Path(settings.model)
        repository = Repository.checked(name, settings.public, path.is_dir())
    else:
        path = Path(settings.output)
        is_folder = exporter_for(settings.format).file_name is None
        repository = Repository.checked(name, settings.public, is_folder)
        print(_export(settings, settings.output))
    print(f"Uploaded it to {repository.push(path)}")


def _export(settings: ExportSettings, output: str) -> "Exported":
    from qat.exporters.exporting import export, exporter_for
    from qat.pipeline.managed import placement_for_reading
    from qat.storage.processors import load_processor
    from qat.storage.saved import model_folder, open_saved
    from qat.utils.devices import choose_device, device_name

    device = choose_device(settings.device)
    exporter_for(settings.format)  # A missing library is reported before the model is opened.
    tokenizer = None
    if settings.tokenizer:
        tokenizer = load_processor(settings.tokenizer, "AutoTokenizer", settings.trust_remote_code)
    folder = model_folder(settings.model)
    card_facts = _card_facts(folder)
    model = open_saved(folder, None, mapped=True, trust_remote_code=settings.trust_remote_code)
    _check_formats(model, settings.format, folder)
    logger.info("Working on %s.", device_name(device))
    return export(
        model,
        output,
        settings.format,
        tokenizer=tokenizer,
        overwrite=settings.overwrite,
        saved=folder,
        placement=placement_for_reading(device),
        **card_facts,
    )


def _check_formats(model: "nn.Module", target: str, model_folder: Path) -> None:
    """Refuse formats that the target lacks. Only a new run can change them, so say how."""
    from qat.exporters.exporting import exporter_for
    from qat.exporters.problems import refusal
    from qat.runs.folder import RunFolder

    problems = exporter_for(target).problems_of_layers(model)
    if not problems:
        return
    run_folder = RunFolder.around(model_folder)
    float_model = "MODEL"
    if run_folder is not None:
        float_model = run_folder.float_model() or float_model
    command = shlex.join(["qat", "train", "--model", float_model, "--export", target])
    raise ValueError(
        f"{refusal(target, problems)}. An export keeps the formats that were trained, so start "
        f"from the float model: {command}"
    )


def _card_facts(model_folder: Path) -> _CardFacts:
    """Return what the run around a saved model has recorded of it, if it lies in a run."""
    from qat.runs.folder import RunFolder
    from qat.runs.record import recorded_settings
    from qat.storage.saved import RUN_SUBFOLDER

    model_folder = model_folder.resolve()
    if model_folder.name not in (RUN_SUBFOLDER, "packed"):
        return {}
    run_folder = RunFolder(model_folder.parent)
    record = run_folder.read()
    if record is None:
        return {}
    settings = recorded_settings(record)
    if settings.from_scratch:
        return {"source": ""}

    facts: _CardFacts = {
        "source": settings.model,
        "finetuned": settings.finetune,
        "learned_labels": settings.learns,
    }
    metrics = run_folder.read_metrics()
    if metrics is None:
        return facts
    trained = metrics["trained"]
    if settings.data is None and settings.eval_data is None:  # It was scored on its own text.
        facts["general_kl"] = trained.get("kl")
    else:
        facts["kl"] = trained.get("kl")
        facts["general_kl"] = trained.get("kl_own_text")
    return facts
