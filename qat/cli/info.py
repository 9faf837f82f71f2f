"""`qat info`."""

import platform
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version

from qat.cli.parsing import parse
from qat.runs.settings import Settings
from qat.utils.tables import table

_PACKAGES = (
    *("qat-toolkit", "torch", "transformers", "accelerate", "datasets"),
    *("triton", "compressed-tensors", "gguf"),
)


class InfoSettings(Settings):
    """Print versions and the active backends."""


def run(arguments: Sequence[str]) -> None:
    parse(InfoSettings, "info", arguments)
    import torch

    from qat.layers import apex
    from qat.qtypes.backends import backend_for
    from qat.qtypes.kernels import cpu

    rows = [("python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")]
    for package in _PACKAGES:
        try:
            rows.append((package, version(package)))
        except PackageNotFoundError:
            rows.append((package, "not installed"))
    build = next(iter(cpu.builds()), None)
    kernel = f"fused kernel ({build})" if build else "reference (the kernel is not built)"
    rows.append(("CPU quantizer", f"{kernel}, {torch.get_num_threads()} threads"))
    if torch.cuda.is_available():
        name = backend_for("cuda", None).__name__.rpartition(".")[2]
        rows.append(("GPU quantizer", f"{name}, on {torch.cuda.get_device_name()}"))
    else:
        rows.append(("GPU quantizer", "there is no CUDA device"))
    rows.append(("apex", apex.problem() or "available"))
    print(table(("part", "state"), rows))
