"""`qat compare`: measures formats on one model, or lays runs side by side."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field, PositiveInt

from qat.cli.parsing import parse, set_up_process
from qat.cli.replacing import COMPARISON, check_replaceable
from qat.config.base import Location, Names, flag_of
from qat.config.settings import DataSettings
from qat.utils.files import write_json
from qat.utils.tables import table

if TYPE_CHECKING:
    from qat.layers import LayerSpec

_WITH_RUNS = {"output", "overwrite"}


class CompareSettings(DataSettings):
    """Round a model to each format, and show KL against size, each layer's sensitivity, and the
    error of the gradients if a format is one for training. `qat compare RUN RUN...` instead
    overlays the curves and numerics of runs' folders, or of the files of qat.monitor."""

    formats: Names = ["int4g32", "mxfp4", "nvfp4", "hif4", "int8"]
    """Each is WEIGHTS, WEIGHTS/INPUTS, WEIGHTS/INPUTS/GRADS or a preset."""
    calibration_tokens: PositiveInt = 4096
    """Tokens that the estimate of each layer's sensitivity reads."""
    gradient_batches: PositiveInt = 2
    """The batches of those tokens on which gradients are compared."""
    draws: Annotated[int, Field(ge=2)] = 4
    """Passes that estimate the bias and the variance of gradients under stochastic rounding."""
    output: Location = "compare.html"
    """The page to write. The figures go beside it, in a file that ends in .json."""
    overwrite: bool = False
    """Replace those files, if they are an earlier comparison."""


def run(arguments: Sequence[str]) -> None:
    """Print the table, and write the page and the JSON."""
    runs = list(takewhile(lambda word: not word.startswith("-"), arguments))
    settings = parse(CompareSettings, "compare", arguments[len(runs) :])
    page = Path(settings.output)
    if page.suffix.lower() == ".json":
        raise ValueError("--output names the page, such as compare.html; the JSON goes beside it")
    check_replaceable(page, settings.overwrite, COMPARISON)
    record = page.with_suffix(".json")
    check_replaceable(record, settings.overwrite, COMPARISON)
    set_up_process()
    if runs:
        write_json(record, _compare_runs(runs, settings, page))
    else:
        write_json(record, _compare_formats(settings, page))
    print(f"Wrote {page} and {record}")


def _compare_formats(settings: CompareSettings, page: Path) -> dict[str, Any]:
    from qat.reports.comparison import GradientOptions, compare, comparison_record
    from qat.reports.pages import write_comparison_page
    from qat.reports.tables import comparison_table, gradients_table
    from qat.runs.reading import open_for_reading
    from qat.utils.scratch import scratch_near

    specs = {text: _spec_with_gradients(text) for text in settings.formats}
    if not specs:
        raise ValueError("--formats names no format")
    options = GradientOptions(settings.gradient_batches, settings.draws, settings.seed)
    with scratch_near(page):
        reader = open_for_reading(settings)
        outcomes, sensitivity = compare(
            reader.source, reader.placement, reader.split(), specs, options
        )
    print(table(*comparison_table(outcomes)))
    header, rows = gradients_table(outcomes)
    if rows:
        print(f"\n{table(header, rows)}")
    write_comparison_page(page, settings.model, outcomes, sensitivity)
    return comparison_record(settings.model, outcomes, sensitivity)


def _compare_runs(runs: Sequence[str], settings: CompareSettings, page: Path) -> dict[str, Any]:
    from qat.reports.comparison import FORMAT, VERSION
    from qat.reports.side_by_side import traces_record, traces_table, write_side_by_side_page
    from qat.runs.traces import read_traces

    unused = settings.model_fields_set - _WITH_RUNS
    if unused:
        raise ValueError(f"runs are compared as they are, so leave out {flag_of(min(unused))}")
    traces = read_traces(runs)
    results = traces_table(traces)
    print(table(*results))
    records = traces_record(traces)
    write_side_by_side_page(page, traces, results)
    return {"format": FORMAT, "version": VERSION, "runs": records}


def _spec_with_gradients(text: str) -> "LayerSpec":
    from qat.config.planning import spec_of
    from qat.qtypes import QType

    parts = text.split("/")
    if len(parts) > 3:
        raise ValueError(f"{text!r} has more parts than WEIGHTS/INPUTS/GRADS")
    spec = spec_of("/".join(parts[:2]))
    if len(parts) == 3:
        return replace(spec, grad=QType(parts[2]))
    return spec
