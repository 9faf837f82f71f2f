"""Ends a run within its `--time`, by shortening its training before the first step."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import replace

from qat.config.forecast import duration
from qat.config.resolve import RunConfig
from qat.runs.folder import RunFolder
from qat.training.world import World

logger = logging.getLogger(__name__)

# The timed passes leave out the optimizer and the checkpoints.
_STEP_OVER_PASSES = 1.1


class Deadline:
    """The steps that fit a run's time. They are recorded, so that a resumed run takes the same.

    Args:
        config: A run with `--time`.
        started: The `time.monotonic` at which this attempt at it began.
        folder: The run's folder.
        world: The processes, which all call `steps`.
    """

    def __init__(self, config: RunConfig, started: float, folder: RunFolder, world: World) -> None:
        assert config.settings.time is not None
        self._end_of_training = started + config.settings.time - config.forecast.closing_seconds
        self._folder = folder
        self._world = world

    def steps(self, planned: int, time_passes: Callable[[], float]) -> int:
        """Return how many of the `planned` steps to take.

        `time_passes` gives the seconds of one step's forward and backward passes.
        """
        recorded = self._world.on_rank_zero(lambda: self._folder.record().get("timed_steps"))
        if recorded is not None:
            return recorded
        step_seconds = _STEP_OVER_PASSES * time_passes()
        return self._world.on_rank_zero(lambda: self._decide(planned, step_seconds))

    def _decide(self, planned: int, step_seconds: float) -> int:
        left = self._end_of_training - time.monotonic()
        steps = min(max(math.floor(left / step_seconds), 1), planned)
        self._folder.update(timed_steps=steps)
        logger.info(
            "A step takes %.2g s, and %s is left for training: taking %d steps.",
            step_seconds,
            duration(max(left, 0)),
            steps,
        )
        return steps


def as_it_ran(config: RunConfig, folder: RunFolder) -> RunConfig:
    """Return the config with the steps that `--time` has left, in place of that flag."""
    steps = folder.record().get("timed_steps")
    if steps is None or config.training is None:
        return config
    settings = config.settings
    update = {settings.training_steps_name: steps, "time": None, "train_tokens": None}
    training = replace(config.training, options=replace(config.training.options, steps=steps))
    return replace(config, settings=settings.model_copy(update=update), training=training)
