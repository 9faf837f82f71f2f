"""`qat compare`."""

from collections.abc import Sequence

from pydantic import PositiveInt

from qat.cli.parsing import parse, set_up_process
from qat.runs.settings import DataSettings, Names
from qat.utils.tables import table


class CompareSettings(DataSettings):
    """Round a model to each format, and show KL against size and which layers suffer."""

    formats: Names = ["int4g32", "mxfp4", "nvfp4", "hif4", "int8"]
    """Each is WEIGHTS, WEIGHTS/INPUTS or a preset."""
    calibration_tokens: PositiveInt = 4096
    """Tokens that the estimate of each layer's harm reads."""
    output: str = "compare.html"
    """The page to write."""
    overwrite: bool = False
    """Replace that page if it exists."""


def run(arguments: Sequence[str]) -> None:
    settings = parse(CompareSettings, "compare", arguments)
    set_up_process()
    from qat.data.text import check_sources, read_text
    from qat.runs.comparison import compare
    from qat.runs.pages import comparison_table, write_comparison_page
    from qat.runs.planning import spec_of
    from qat.storage.pretrained import load_float, tokenizer_for
    from qat.utils.devices import best_device
    from qat.utils.files import check_free

    specs = {text: spec_of(text) for text in settings.formats}
    if not specs:
        raise ValueError("--formats names no format")
    check_sources(settings)
    check_free(settings.output, settings.overwrite)
    model = load_float(settings).to(best_device())
    text = read_text(settings, model, tokenizer_for(settings))
    outcomes, harm = compare(model, text.calibration, text.evaluation, specs)
    print(table(*comparison_table(outcomes)))
    write_comparison_page(settings.output, settings.model, outcomes, harm)
    print(f"Wrote {settings.output}")
