"""Works out the settings of a run that goes on from its folder."""

from typing import Any

from qat.config.base import flag_of
from qat.config.settings import TrainSettings
from qat.runs.continuing import continued_settings
from qat.runs.folder import RunFolder, is_local
from qat.runs.record import RunRecord, recorded_settings

# The settings in these two sets may differ when a run is resumed. They decide how the work is done,
# and not what it is. Those in the first stay as they were, unless they are given again.
_REMEMBERED = {
    "checkpoint_minutes",
    "checkpoint_every",
    "eval_every",
    "monitor_every",
    "log_with",
    "micro_batch_size",
    "activation_checkpointing",
    "policies",
    "compile",
    "low_bit_products",
    "cache_teacher",
    "max_memory",
    "sampler",
}
_OF_ONE_ATTEMPT = {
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

    Raises:
        ValueError: A setting that decides the result is given differently from the record.
    """
    given = settings.model_dump(exclude_unset=True)
    given["output"] = settings.output or str(folder.path)
    record = folder.read()
    if record is None:
        settings = TrainSettings.checked(given)
        if settings.continue_from is not None:
            return continued_settings(settings)
        return settings

    for name in ("mixed_precision", "effort"):
        if given.get(name) == "auto":  # The record holds what that was resolved to.
            del given[name]
    overrides = _allowed_overrides(given, record, folder)
    earlier = folder.settings().record()
    kept = {name: value for name, value in earlier.items() if name not in _OF_ONE_ATTEMPT}
    return TrainSettings.checked(kept | overrides)


def _allowed_overrides(
    given: dict[str, Any], record: RunRecord, folder: RunFolder
) -> dict[str, Any]:
    """Return the given settings that may replace the recorded ones, and refuse any that differ.

    One that repeats the record is left out, since only the folder knows where a recorded path leads
    from another working directory.
    """
    recorded = recorded_settings(record).record()
    overrides = {}
    differences = []
    for name, value in given.items():
        may_differ = name in _REMEMBERED or name in _OF_ONE_ATTEMPT or name not in recorded
        # An input may be given at another place, since its digest tells whether it is the same.
        is_local_input = name in record.get("inputs", {}) and value is not None and is_local(value)
        if may_differ or is_local_input:
            overrides[name] = value
        elif value != recorded[name]:
            differences.append(f"{flag_of(name)} was {recorded[name]}, not {value}")
    if differences:
        raise ValueError(f"cannot resume {folder.path}: {'; '.join(differences)}")
    return overrides
