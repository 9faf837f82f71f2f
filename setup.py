"""Builds the CPU kernel, once for each instruction set. Without a compiler, nothing is built."""

import platform
from glob import glob

from setuptools import Extension, find_packages, setup

# The kernel must round exactly as the reference does: no fused multiply-add, no fast math.
FLAGS = ["-std=c++17", "-O3", "-g0", "-ffp-contract=off", "-fno-trapping-math", "-Wno-psabi"]
BUILDS = {"baseline": []}
if platform.machine().lower() in ("x86_64", "amd64"):
    BUILDS["avx2"] = ["-mavx2"]
    BUILDS["avx512"] = ["-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]

# qtypes/ and layers/ install inside qat. The links to them in qat/ may be missing, as on Windows.
PACKAGES = {
    "qat." + name.removeprefix("qat.")
    for name in find_packages(include=["qat.*", "qtypes*", "layers*"])
}

setup(
    packages=["qat", *sorted(PACKAGES)],
    ext_modules=[
        Extension(
            f"qat.qtypes.kernels._{name}",
            sources=["qtypes/kernels/cpp/module.cpp"],
            depends=sorted(glob("qtypes/kernels/cpp/*.h")),
            define_macros=[("MODULE_NAME", f"_{name}"), ("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=[*FLAGS, *flags, "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["dl"] if platform.system() == "Linux" else [],
            py_limited_api=True,
            optional=True,
        )
        for name, flags in BUILDS.items()
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
