"""`qat formats`."""

from collections.abc import Sequence

from qat.cli.parsing import parse
from qat.config.settings import DeviceSettings, Names
from qat.utils.tables import table

_EXAMPLES = ("int4g32", "int4g128", "uint4g128", "nvfp4:4over6", "mxfp4:rceil", "e2m1k8b16c")


class FormatsSettings(DeviceSettings):
    """List number formats, with their bits, range and error on Gaussian data."""

    formats: Names = []
    """Descriptors to show, in place of the usual list."""


def run(arguments: Sequence[str]) -> None:
    settings = parse(FormatsSettings, "formats", arguments, positional="formats")
    import torch

    from qat.conversion.mixes import MIXES
    from qat.conversion.presets import PRESETS
    from qat.qtypes import QType, fake_quantize
    from qat.qtypes.elements import levels
    from qat.qtypes.table import FORMATS
    from qat.utils.devices import choose_device

    x = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0))
    x = x.to(choose_device(settings.device))
    rows = []
    for qtype in map(QType, settings.formats or [*FORMATS, *_EXAMPLES]):
        fmt, reach = qtype.format, "-"
        if fmt.element is not None:
            values = levels(fmt.element)
            reach = f"{values[values > 0].min():.3g} to {fmt.element.highest:.5g}"
        across, along = fmt.block
        block = f"{across}x{along}".removeprefix("1x") if fmt.span == "block" else fmt.span
        error = (fake_quantize(x, qtype) - x).square().mean()
        rows.append(
            (qtype.desc, f"{qtype.bits:g}", block.replace("element", "-"), reach, f"{error:.2e}")
        )
    print(table(("format", "bits", "one scale for", "element range", "MSE on N(0, 1)"), rows))
    if not settings.formats:
        print(
            f"\n{table(('preset', 'spec'), [(name, str(spec)) for name, spec in PRESETS.items()])}"
        )
        print(f"\nllama.cpp's mixes, for --plan: {', '.join(MIXES)}")
