"""Finds the schedule in a run's `--plan`, and checks it before any work."""

import sys

from torch import nn

from qat.config.settings import TrainSettings
from qat.conversion.plan import Plan, split_schedule
from qat.conversion.schedule import Schedule


def scheduled_plan(settings: TrainSettings) -> Plan | None:
    """Return the run's plan, if it has a schedule. A continued run keeps the last formats."""
    if settings.plan is None or settings.continue_from is not None:
        return None
    _, scheduled = split_schedule(settings.plan)
    return scheduled


def check_schedule(settings: TrainSettings, meta_model: nn.Module, knows_steps: bool) -> None:
    """Refuse a schedule that the run could not follow to its end."""
    plan = scheduled_plan(settings)
    if plan is None:
        return
    if not settings.training_steps:
        raise ValueError("a plan with a schedule needs the stage `train`, with steps")
    if settings.time is not None:
        raise ValueError("a plan with a schedule needs to know its steps, so leave out --time")
    # The stages, the adapters and the check of the export all go by the first formats.
    is_free = settings.from_scratch and not (settings.export or settings.low_bit_products)
    if plan.changes_forward and not is_free:
        raise ValueError(
            "a schedule can change weight, input or output only with --from-scratch, and without "
            "--export and --low-bit-products; other runs can change the backward pass's formats"
        )
    steps = settings.training_steps
    if not knows_steps:
        steps = sys.maxsize
    Schedule(meta_model, plan, steps)
