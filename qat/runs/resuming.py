"""The settings of a run that goes on from its folder."""

from qat.config.settings import TrainSettings
from qat.runs.folder import RunFolder, is_local, recorded_settings

# These may differ when a run is resumed. They decide how the work is done, not what it is.
# The first few stay as they were unless they are given again.
_LASTING = {
    "checkpoint_minutes",
    "checkpoint_every",
    "eval_every",
    "log_with",
    "micro_batch_size",
    "activation_checkpointing",
    "policies",
    "low_bit_products",
    "cache_teacher",
    "max_memory",
}
_FREE = _LASTING | {
    "device",
    "output",
    "resume",
    "stop_after",
    "backend",
    "parallel",
    "tp_size",
    "dry_run",
}


def resumed_settings(settings: TrainSettings, folder: RunFolder) -> TrainSettings:
    """Return the settings with `folder` as their output, and with those that it records.

    Any that are given differently from the record are refused.

    An input may be given at another place, since its digest tells whether it is the same.
    """
    given = settings.model_dump(exclude_unset=True) | {
        "output": settings.output or str(folder.path)
    }
    if folder.read() is None:
        return TrainSettings.checked(given)
    if given.get("mixed_precision") == "auto":
        del given["mixed_precision"]
    recorded = recorded_settings(folder.read() or {}).record()
    differences = []
    for name, value in list(given.items()):
        if name in _FREE or name not in recorded:
            continue
        if name in folder.inputs() and value is not None and is_local(value):
            continue
        if value == recorded[name]:
            del given[name]  # The folder knows where an input lies, from any working directory.
        else:
            differences.append(f"--{name.replace('_', '-')} was {recorded[name]}, not {value}")
    if differences:
        raise ValueError(f"cannot resume {folder.path}: {'; '.join(differences)}")
    before = folder.settings().record()
    kept = {name: value for name, value in before.items() if name not in _FREE - _LASTING}
    return TrainSettings.checked(kept | given)
