"""`qat export`."""

from collections.abc import Sequence

from qat.cli.parsing import parse, set_up_process
from qat.runs.settings import DeviceSettings, Target


class ExportSettings(DeviceSettings):
    """Write a trained model's codes and scales for a runtime, and check them on disk."""

    model: str
    """A run's folder, or a saved or packed model."""
    output: str
    """The folder to write, or for gguf the file."""
    format: Target = "packed"
    """packed is for qat, compressed-tensors for transformers and vLLM, gguf for llama.cpp."""
    tokenizer: str | None = None
    """The tokenizer's name or folder, if there is none beside the model."""
    trust_remote_code: bool = False
    """Run code that comes with the model."""
    overwrite: bool = False
    """Replace an earlier export."""


def run(arguments: Sequence[str]) -> None:
    settings = parse(ExportSettings, "export", arguments, positional="model")
    set_up_process()
    from qat.exporters.exporting import export, exporter_for
    from qat.storage.pretrained import load_processor
    from qat.storage.saved import model_folder, open_saved
    from qat.utils.devices import choose_device, move_if_it_fits

    device = choose_device(settings.device)
    exporter_for(settings.format)
    trusted, overwrite = settings.trust_remote_code, settings.overwrite
    tokenizer = settings.tokenizer and load_processor(settings.tokenizer, "AutoTokenizer", trusted)
    model = open_saved(model_folder(settings.model), None, True, trusted)
    move_if_it_fits(model, device)
    print(export(model, settings.output, settings.format, tokenizer=tokenizer, overwrite=overwrite))
