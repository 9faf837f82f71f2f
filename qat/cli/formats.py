"""`qat formats`: lists the number formats, the presets and llama.cpp's mixes."""

import textwrap
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from qat.cli.parsing import parse
from qat.config.base import Names
from qat.config.settings import DeviceSettings
from qat.utils.tables import table

if TYPE_CHECKING:
    from torch import Tensor

LISTING = Path(__file__).with_name("formats.txt")
"""The usual list, as `qat formats --device cpu` measures it. Reading it needs no torch."""

_MIXES_TITLE = "llama.cpp's mixes, which give sensitive layers and the head more bits"
_HEADER = ("format", "bits", "one scale for", "element range", "MSE on N(0, 1)")
_EXAMPLES = ("int4g32", "int4g128", "uint4g128", "nvfp4:4over6", "mxfp4:rceil", "e2m1k8b16c")


class FormatsSettings(DeviceSettings):
    """List number formats, with their bits, range and error on Gaussian data. --weights takes
    any of these formats, presets and mixes."""

    formats: Names = []
    """Formats or presets to measure, in place of the usual list."""


def run(arguments: Sequence[str]) -> None:
    """Print the named formats; or all of them, with the presets and the mixes."""
    settings = parse(FormatsSettings, "formats", arguments, positional="formats")
    if settings.formats or "device" in settings.model_fields_set or not LISTING.exists():
        print(_measured(settings))
    else:
        print(LISTING.read_text(encoding="utf-8"), end="")


def _measured(settings: FormatsSettings) -> str:
    import torch

    from qat.conversion.mixes import MIXES
    from qat.conversion.plan import mix_of, named_spec
    from qat.conversion.presets import PRESETS
    from qat.qtypes.table import FORMATS
    from qat.utils.devices import choose_device

    descriptors = [*FORMATS, *_EXAMPLES]
    presets = list(PRESETS)
    mixes = list(MIXES)
    if settings.formats:
        presets = [name.lower() for name in settings.formats if name.lower() in PRESETS]
        mixes = list(filter(None, map(mix_of, settings.formats)))
        others = [name for name in settings.formats if mix_of(name) is None]
        descriptors = [str(named_spec(name).weight or "none") for name in others]
        descriptors += [MIXES[name].usual for name in mixes]

    gaussian = torch.randn(1024, 1024, generator=torch.Generator().manual_seed(0))
    gaussian = gaussian.to(choose_device(settings.device))
    parts = [table(_HEADER, [_row(descriptor, gaussian) for descriptor in descriptors])]
    if presets:
        parts.append(table(("preset", "spec"), [(name, str(PRESETS[name])) for name in presets]))
    if mixes:
        parts.append(textwrap.fill(f"{_MIXES_TITLE}: {', '.join(mixes)}", 100))
    return "\n\n".join(parts)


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
