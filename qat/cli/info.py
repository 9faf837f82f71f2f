"""`qat info`."""

import platform
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import Annotated

from pydantic import Field

from qat.cli.parsing import parse, set_up_process
from qat.config.settings import DeviceSettings
from qat.utils.tables import table

_PACKAGES = (
    *("qat-toolkit", "torch", "transformers", "accelerate", "datasets"),
    *("triton", "compressed-tensors", "gguf"),
)


class InfoSettings(DeviceSettings):
    """Print versions and the active backends."""

    check: bool = False
    """Also compare every kernel with the reference, and time it. Exits with 1 if one differs."""
    check_size: Annotated[int, Field(ge=128, multiple_of=16)] | None = None
    """The side of the square that is timed; by default 1024 on a CPU, and else 8192."""


def run(arguments: Sequence[str]) -> int:
    settings = parse(InfoSettings, "info", arguments)
    set_up_process()
    import torch

    from qat.layers import apex
    from qat.qtypes.backends import backend_for
    from qat.qtypes.kernels import cpu
    from qat.utils.devices import choose_device, device_name

    device = choose_device(settings.device)
    rows = [("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")]
    for package in _PACKAGES:
        try:
            rows.append((package, version(package)))
        except PackageNotFoundError:
            rows.append((package, "not installed"))
    build = next(iter(cpu.builds()), None)
    kernel = f"fused kernel ({build})" if build else "reference (the kernel is not built)"
    rows.append(("CPU quantizer", f"{kernel}, {torch.get_num_threads()} threads"))
    name = backend_for(device.type, None).__name__.rpartition(".")[2]
    rows.append(("device", f"{device_name(device)}, with the {name} quantizer"))
    rows.append(("apex", apex.problem() or "available"))
    print(table(("part", "state"), rows))
    if not settings.check:
        return 0
    from qat.utils.progress import progress
    from qat.verification.kernel_check import EQUAL, HEADER, check_kernels, check_products

    side = settings.check_size or (1024 if device.type == "cpu" else 8192)
    found = list(progress(check_kernels(device, side), "Checking"))
    print(f"\n{table(HEADER, found)}")
    print(f"\n{table(('low-bit product', 'state'), list(check_products(device)))}")
    return int(any(row[2] != EQUAL for row in found))
