"""`qat compare`: measures several formats on one model, as a table and an HTML page."""

from collections.abc import Sequence
from pathlib import Path

from pydantic import PositiveInt

from qat.cli.parsing import parse, set_up_process
from qat.cli.replacing import COMPARISON, check_replaceable
from qat.config.base import Location, Names
from qat.config.settings import DataSettings
from qat.utils.tables import table


class CompareSettings(DataSettings):
    """Round a model to each format, and show KL against size and each layer's sensitivity."""

    formats: Names = ["int4g32", "mxfp4", "nvfp4", "hif4", "int8"]
    """Each is WEIGHTS, WEIGHTS/INPUTS or a preset."""
    calibration_tokens: PositiveInt = 4096
    """Tokens that the estimate of each layer's sensitivity reads."""
    output: Location = "compare.html"
    """The page to write."""
    overwrite: bool = False
    """Replace that page, if it is an earlier comparison."""


def run(arguments: Sequence[str]) -> None:
    """Print the table, and write the page."""
    settings = parse(CompareSettings, "compare", arguments)
    set_up_process()
    from qat.config.planning import spec_of
    from qat.reports.comparison import compare
    from qat.reports.pages import write_comparison_page
    from qat.reports.tables import comparison_table
    from qat.runs.reading import open_for_reading
    from qat.utils.scratch import scratch_near

    specs = {text: spec_of(text) for text in settings.formats}
    if not specs:
        raise ValueError("--formats names no format")
    path = Path(settings.output)
    check_replaceable(path, settings.overwrite, COMPARISON)
    with scratch_near(path):
        reader = open_for_reading(settings)
        outcomes, sensitivity = compare(reader.source, reader.placement, reader.split(), specs)
    print(table(*comparison_table(outcomes)))
    write_comparison_page(path, settings.model, outcomes, sensitivity)
    print(f"Wrote {settings.output}")
