"""Opening an export for `qat eval` and `qat chat`.

It runs in its own runtime where that can answer for given tokens. Otherwise the trained model
stands in for it, once the export's files have shown that they hold the very same weights.
"""

import logging
from importlib.util import find_spec
from pathlib import Path

import torch
from torch import nn

from qat.config.settings import ModelSettings
from qat.exporters.exporting import exporter_for
from qat.pipeline.managed import placement_for_reading
from qat.pipeline.packing import packed_copy
from qat.storage.errors import explaining
from qat.storage.saved import is_saved, open_saved
from qat.utils.devices import choose_device
from qat.verification import finding
from qat.verification.inspection import weight_differences
from qat.verification.served import MlxModel, OnnxModel

logger = logging.getLogger(__name__)

_LIBRARIES = {"onnx": "onnxruntime", "mlx": "mlx_lm", "compressed-tensors": "compressed_tensors"}


def is_export(name: str) -> bool:
    """Tell whether `name` is an export of ours that `qat.load` does not open."""
    path = Path(name)
    return path.exists() and not is_saved(path) and bool(finding.recorded_target(path))


def in_runtime(settings: ModelSettings) -> nn.Module | None:
    """Open the export `settings.model` in its runtime, if that is installed and gives logits."""
    import transformers

    folder = Path(settings.model)
    target = finding.recorded_target(folder)
    if target not in _LIBRARIES or find_spec(_LIBRARIES[target]) is None:
        return None
    logger.info("Running %s with %s.", folder, _LIBRARIES[target])
    trust = settings.trust_remote_code
    with explaining(str(folder), "export"):
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust)
        if target == "onnx":
            return OnnxModel(folder, config)
        if target == "mlx":
            return MlxModel(folder, config)
        cls = getattr(transformers, config.architectures[0], transformers.AutoModelForCausalLM)
        model: nn.Module = cls.from_pretrained(folder, trust_remote_code=trust)
    return model.to(choose_device(settings.device))


def trained_folder(export: Path, named: str | None) -> Path:
    """Find the model that an export was made from. `named` is the value of `--trained`."""
    return finding.find_trained_model(export, named, flag="--trained")


@torch.no_grad()
def confirm_weights(settings: ModelSettings, trained: Path) -> None:
    """Raise unless the export `settings.model` holds exactly the weights of the saved model."""
    export = Path(settings.model)
    target = finding.recorded_target(export)
    assert target is not None
    exporter_for(target)  # A missing library is no difference.
    model = open_saved(trained, None, True, settings.trust_remote_code)
    packed = packed_copy(model, placement_for_reading(choose_device(settings.device)))
    differences = weight_differences(export, target, packed)
    if differences:
        raise ValueError(f"{export} is not the model in {trained}: {differences[0]}")
    logger.warning(
        "%s holds exactly the weights of %s, which runs in its place. qat verify compares the "
        "two in the runtime.",
        export,
        trained,
    )
