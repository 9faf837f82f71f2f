"""Builds the list of stages that `run_stages` takes, from their names."""

from collections.abc import Collection
from dataclasses import replace

from qat.methods import METHODS
from qat.methods.observers import Rounding
from qat.pipeline.blockwise import BlockwiseStage, StageOptions
from qat.pipeline.stage import Stage


def build_stages(
    names: Collection[str], options: StageOptions, training: Stage | None = None
) -> list[Stage]:
    """Return rounding to nearest, the named stages in the order of `METHODS`, and `training`."""
    stages: list[Stage] = [Rounding(options)]
    stages += blockwise_stages(names, options, training is not None)
    if training is not None:
        stages.append(training)
    return stages


def blockwise_stages(
    names: Collection[str], options: StageOptions, then_trains: bool
) -> list[BlockwiseStage]:
    """Return the named stages in their order, each told what follows it."""
    ordered = [name for name in METHODS.names if name in names]
    stages = []
    for name in ordered:
        is_last = name == ordered[-1]
        following = replace(options, has_successor=not is_last, then_trains=then_trains)
        stages.append(METHODS[name](following))
    return stages
