"""`--time`: shares a run's time among its stages, by the forecast for this machine.

The forecast sets the effort of calibration and the most steps of training. Training then times its
own step, and takes as many of those steps as the time that is left allows (`runs/deadline.py`).
"""

from collections.abc import Callable
from typing import Any

from qat.config.effort import LEVELS, Effort
from qat.config.forecast import duration
from qat.config.settings import TrainSettings

# The rest of the time goes to training, which gains more from each minute.
_SHARE_BEFORE_TRAINING = 0.4
# Training can drop steps when it has timed one, but cannot add any, so it plans for too many.
_OVERBOOKING = 1.25
_FEWEST_TOKENS = 2**9
_MOST_TOKENS = 2**33
_BISECTIONS = 12


def choose_for_time(
    settings: TrainSettings, effort: Effort, seconds_of: Callable[[TrainSettings], float]
) -> dict[str, Any]:
    """Return the values of the open budgets with which the run takes about `settings.time`.

    Args:
        settings: What the user gave.
        effort: What chooses the budgets that go with a number of training tokens.
        seconds_of: The forecast of a run's time.

    Raises:
        ValueError: Even the shortest run would take longer.
    """
    assert settings.time is not None

    def choices_for(level: str, tokens: int) -> dict[str, Any]:
        proposed = settings.model_copy(update={"effort": level, "train_tokens": tokens})
        choices = effort.choose(proposed)
        if not settings.from_scratch:
            choices["effort"] = level
        return choices

    def seconds_for(level: str, tokens: int) -> float:
        return seconds_of(settings.model_copy(update=choices_for(level, tokens)))

    level: str = settings.effort
    if level == "auto":
        affordable = _SHARE_BEFORE_TRAINING * settings.time
        names = [name for name in LEVELS if seconds_for(name, _FEWEST_TOKENS) <= affordable]
        level = ["fast", *names][-1]

    least = seconds_for(level, _FEWEST_TOKENS)
    if least > settings.time:
        raise ValueError(
            f"--time is {duration(settings.time)}, and the shortest run would take about "
            f"{duration(least)} here; give more time, or fewer --stages or --calibration-tokens"
        )
    if settings.train_tokens is not None:
        return choices_for(level, settings.train_tokens)

    planned = least + _OVERBOOKING * (settings.time - least)
    fitting = _FEWEST_TOKENS
    too_many = _MOST_TOKENS
    for _ in range(_BISECTIONS):
        middle = round((fitting * too_many) ** 0.5)
        if seconds_for(level, middle) <= planned:
            fitting = middle
        else:
            too_many = middle
    return choices_for(level, fitting)
