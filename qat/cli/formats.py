"""`qat formats`: lists the number formats, the presets and llama.cpp's mixes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from qat.cli.parsing import parse
from qat.config.base import Names
from qat.config.settings import DeviceSettings
from qat.utils.tables import table

if TYPE_CHECKING:
    from torch import Tensor

_HEADER = ("format", "bits", "one scale for", "element range", "MSE on N(0, 1)")
_EXAMPLES = ("int4g32", "int4g128", "uint4g128", "nvfp4:4over6", "mxfp4:rceil", "e2m1k8b16c")


class FormatsSettings(DeviceSettings):
    """List number formats, with their bits, range and error on Gaussian data."""

    formats: Names = []
    """Descriptors to show, in place of the usual list."""


def run(arguments: Sequence[str]) -> None:
    """Print the named formats; or all of them, with the presets and the mixes."""
    settings = parse(FormatsSettings, "formats", arguments, positional="formats")
    import torch

    from qat.conversion.mixes import MIXES
    from qat.conversion.presets import PRESETS
    from qat.qtypes.table import FORMATS
    from qat.utils.devices import choose_device

    gaussian = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0))
    gaussian = gaussian.to(choose_device(settings.device))
    descriptors = settings.formats or [*FORMATS, *_EXAMPLES]
    print(table(_HEADER, [_row(descriptor, gaussian) for descriptor in descriptors]))
    if not settings.formats:
        presets = [(name, str(spec)) for name, spec in PRESETS.items()]
        print(f"\n{table(('preset', 'spec'), presets)}")
        print(f"\nllama.cpp's mixes, for --plan: {', '.join(MIXES)}")


def _row(descriptor: str, gaussian: "Tensor") -> tuple[str, ...]:
    """Return a format's cells under `_HEADER`."""
    from qat.qtypes import QType, fake_quantize
    from qat.qtypes.elements import levels

    qtype = QType(descriptor)
    number_format = qtype.format
    scale_span: str = number_format.span
    if number_format.span == "block":
        rows, columns = number_format.block
        scale_span = f"{rows}x{columns}".removeprefix("1x")
    elif number_format.span == "element":
        scale_span = "-"

    element_range = "-"
    if number_format.element is not None:
        values = levels(number_format.element)
        element_range = f"{values[values > 0].min():.3g} to {number_format.element.highest:.5g}"

    error = (fake_quantize(gaussian, qtype) - gaussian).square().mean()
    return qtype.desc, f"{qtype.bits:g}", scale_span, element_range, f"{error:.2e}"
