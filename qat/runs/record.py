"""The type of `run.json`, in which a run's folder records what the run is and what it has read."""

from typing import Any, TypedDict

from qat.config.settings import TrainSettings

FORMAT, VERSION = "qat-run", 4


class RecordedInput(TypedDict):
    """A model, a tokenizer, data or another file that the run reads."""

    digest: str
    commit: str | None
    """The commit of a model from the hub."""
    path: str | None
    """The path from the run's folder to a local input."""


class ContentDigests(TypedDict, total=False):
    """Digests of the weights and tokens that were read from the inputs."""

    model: int
    """Version 1 lacks it."""
    teacher: int
    eval_tokens: str
    data: list[int]
    """The `fingerprint` of the splits."""
    tokens: str
    """The `digest` of the splits."""


class RunRecord(ContentDigests, total=False):
    """What `run.json` holds. A run adds to it as it goes, and earlier versions lack some keys."""

    format: str
    version: int
    settings: dict[str, Any]
    """What `TrainSettings.record` returns. Earlier versions have fewer settings, and up to 3
    `export` is one name or None."""
    started: str
    """The date and time, in ISO format."""
    inputs: dict[str, RecordedInput]
    """Each input, by the name of its setting. Version 4 added this."""
    timed_steps: int
    """The steps of `train` that have fitted into `--time`."""
    tuned: dict[str, str]
    """The checksum of each file in `tuned/`."""

    # Up to version 3 these held the stages' results, as `work/stages.json` now does.
    results: dict[str, dict[str, Any]]
    current: str | None
    best: str | None


def recorded_settings(record: RunRecord) -> TrainSettings:
    """Return the settings of a run, with each path as it was given."""
    implied_by_version_1 = {"task": "causal-lm", "shuffle": False}
    implied_up_to_version_3 = {"lr_rule": "magnitude"}
    return TrainSettings.checked(
        implied_by_version_1 | implied_up_to_version_3 | record["settings"]
    )
