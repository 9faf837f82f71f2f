"""`qat info`: prints versions and the active backends, and can check the kernels."""

import platform
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from typing import TYPE_CHECKING, Annotated

from pydantic import Field

from qat.cli.parsing import parse, set_up_process
from qat.config.settings import DeviceSettings
from qat.utils.tables import table

if TYPE_CHECKING:
    import torch

_PACKAGES = (
    "qat-toolkit",
    "torch",
    "transformers",
    "accelerate",
    "datasets",
    "triton",
    "compressed-tensors",
    "gguf",
    "onnxscript",
    "onnxruntime",
    "mlx-lm",
)
_CHECK_SIZE_ON_CPU = 1024
_CHECK_SIZE = 8192


class InfoSettings(DeviceSettings):
    """Print versions and the active backends."""

    check: bool = False
    """Also compare every kernel with the reference, and time it. Exits with 1 if one differs."""
    check_size: Annotated[int, Field(ge=128, multiple_of=16)] | None = None
    """The side of the square that is timed; by default 1024 on a CPU, and else 8192."""


def run(arguments: Sequence[str]) -> int:
    """Print the tables, and return 1 if `--check` finds a kernel that differs."""
    settings = parse(InfoSettings, "info", arguments)
    set_up_process()
    from qat.utils.devices import choose_device

    device = choose_device(settings.device)
    print(table(("part", "state"), _version_rows() + _backend_rows(device)))
    if settings.check and not _kernels_match(device, settings.check_size):
        return 1
    return 0


def _version_rows() -> list[tuple[str, str]]:
    rows = [("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")]
    for package in _PACKAGES:
        try:
            rows.append((package, version(package)))
        except PackageNotFoundError:
            rows.append((package, "not installed"))
    return rows


def _backend_rows(device: "torch.device") -> list[tuple[str, str]]:
    import torch

    from qat.layers import apex
    from qat.qtypes.backends import backend_for
    from qat.qtypes.kernels import cpu
    from qat.utils.devices import device_name

    kernel = "reference (the kernel is not built)"
    build = next(iter(cpu.builds()), None)
    if build:
        kernel = f"fused kernel ({build})"
    backend = backend_for(device.type, None).__name__.rpartition(".")[2]
    return [
        ("CPU quantizer", f"{kernel}, {torch.get_num_threads()} threads"),
        ("device", f"{device_name(device)}, with the {backend} quantizer"),
        ("apex", apex.problem() or "available"),
    ]


def _kernels_match(device: "torch.device", size: int | None) -> bool:
    """Print each kernel's result and speed, and return whether all equal the reference."""
    from qat.utils.progress import progress
    from qat.verification.kernel_check import EQUAL, HEADER, check_kernels, check_products

    if size is None:
        size = _CHECK_SIZE_ON_CPU if device.type == "cpu" else _CHECK_SIZE
    rows = list(progress(check_kernels(device, size), "Checking"))
    print(f"\n{table(HEADER, rows)}")
    print(f"\n{table(('low-bit product', 'state'), list(check_products(device)))}")
    return all(result == EQUAL for _, _, result, *_ in rows)
