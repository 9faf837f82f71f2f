"""`qat sweep`: trains several plans beside a float baseline, and prints each one's gap."""

from collections.abc import Sequence
from pathlib import Path
from typing import Self

from pydantic import PositiveInt, model_validator

from qat.cli.parsing import parse, set_up_process
from qat.cli.terminal import is_rank_zero
from qat.config.base import Location, Locations, flag_of
from qat.config.settings import TrainSettings
from qat.utils.tables import table

# These would give the plans, or the baseline, other formats or other data.
_NOT_SHARED = {
    *("plan", "weights", "inputs", "grads", "kv", "kv_window", "rotation", "sparsity", "ranking"),
    *("export", "push_to_hub", "public", "target_size", "time", "continue_from", "stop_after"),
}


class SweepSettings(TrainSettings):
    """Train several plans on the same data and seeds, beside a float baseline, and report each
    gap with its error over the seeds. The other flags are those of `qat train`."""

    # Each plan must get the same steps and batches, so `--effort` does not choose those.
    chosen = TrainSettings.chosen | {
        "steps": "48, or chosen by --epochs or --train-tokens",
        "qat_steps": "48, or chosen by --train-tokens",
    }
    hidden = _NOT_SHARED

    plans: Locations
    """Each is a preset, a format or a plan file."""
    seeds: PositiveInt = 3
    """How many seeds each plan runs with, counting from --seed."""
    output: Location = "sweep"
    """The folder for the runs, sweep.html and sweep.json; new or empty, unless with --resume."""

    @model_validator(mode="after")
    def _same_for_all_plans(self) -> Self:
        refused = _NOT_SHARED & self.model_fields_set
        if refused:
            raise ValueError(f"a sweep varies only --plans, so leave out {flag_of(min(refused))}")
        if not self.plans:
            raise ValueError("--plans names no plan")
        return self


def run(arguments: Sequence[str]) -> int:
    """Run on every process, and report on rank 0. A sweep that is stopped gives its own status."""
    settings = parse(SweepSettings, "sweep", arguments)
    output = Path(settings.output)
    set_up_process()
    from qat.config.forecast import forecast_table
    from qat.runs.sweep import PAGE, RECORD, Sweep
    from qat.training.loop import Stopped
    from qat.training.world import disconnect

    shared = settings.model_dump(exclude_unset=True, exclude={"plans", "seeds"})
    seeds = range(settings.seed, settings.seed + settings.seeds)
    sweep = Sweep(shared, settings.plans, seeds, output)
    sweep.check_output(settings.resume)
    status = 0
    forecasts = sweep.forecasts()
    if settings.dry_run:
        for label, forecast in forecasts.items():
            _show(f"\n{label}, for each of {settings.seeds} seeds:\n{forecast_table(forecast)}")
    else:
        try:
            results = sweep.train()
        except Stopped as stopped:
            _show("Stopped. To go on, repeat the command with --resume.")
            status = stopped.status
        else:
            if is_rank_zero():
                print(f"\n{table(*sweep.report(results))}\n")
                print(f"The runs, {PAGE} and {RECORD} are in {output}")
    disconnect()
    return status


def _show(text: str) -> None:
    if is_rank_zero():
        print(text)
