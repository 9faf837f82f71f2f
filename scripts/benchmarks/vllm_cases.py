"""The half of `vllm_schemes.py` that runs in vLLM's environment, with one process for each try.

python vllm_cases.py WORKER EXPORT ...
"""

import gc
import importlib
import json
import multiprocessing
import os
import pkgutil
import re
import runpy
import sys
import traceback
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import torch
from safetensors.torch import load_file
from vllm import _custom_ops as ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.quantization.compressed_tensors.transform import module
from vllm.model_executor.model_loader import base_loader
from vllm.platforms import PlatformEnum, current_platform

_SCHEMES = "vllm.model_executor.layers.quantization.compressed_tensors"
_CHOOSER = re.compile(r"(choose|init)_\w+_kernel|select_\w+_backend")
_NO_KERNEL = re.compile("(?i)kernel|backend|_C::")
_SLOW_IMPORTS = (
    "vllm.entrypoints.llm",
    "vllm.model_executor.layers.quantization.quark.quark",
    "vllm.models.deepseek_v4",
    "vllm.v1.worker.cpu_worker",
)


class Loaded(BaseException):
    """The weights are in place, and no kernel follows."""


def attempt(worker: str, path: Path, with_kernels: bool) -> None:
    log = os.open(path.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    result: dict[str, Any] = {"state": "ran" if with_kernels else "loaded"}
    prepare = base_loader.process_weights_after_loading

    def after_loading(model: torch.nn.Module, *arguments: Any) -> None:
        methods = (getattr(m, "scheme", getattr(m, "quant_method", None)) for m in model.modules())
        names = {type(method).__name__ for method in methods if _SCHEMES in type(method).__module__}
        names = {name.removeprefix("CompressedTensors") for name in names} - {"KVCacheMethod"}
        result["schemes"] = ", ".join(sorted(names))
        if not with_kernels:
            check_placed(model, path)
            raise Loaded
        prepare(model, *arguments)

    base_loader.process_weights_after_loading = after_loading
    if current_platform.is_cpu():
        complete_cpu_build()
    if not with_kernels:
        remove_kernels()
    functions = runpy.run_path(worker)
    try:
        request = json.loads(path.with_suffix(".request").read_text())
        result |= functions["answer"](request)
    except Loaded:
        pass
    except Exception as error:
        traceback.print_exc()
        place = " (in a kernel)" * ("/kernels/" in traceback.format_exc())
        result = {"state": "failed", "schemes": functions["explained"](error) + place}
    path.with_suffix(".answer").write_text(json.dumps(result))
    os._exit(0)


def complete_cpu_build() -> None:
    """What it lacks of the builds for GPUs."""
    module.HadamardTransform.cpu_linear = staticmethod(torch.nn.functional.linear)
    linear.register_linear_kernel(linear.EmulationNvFp4LinearKernel, PlatformEnum.CPU, "nvfp4")
    linear.register_linear_kernel(linear.EmulationMxfp8LinearKernel, PlatformEnum.CPU, "mxfp8")
    truncating = ops.cpu_attn_reshape_and_cache

    def nearest(x: torch.Tensor, scale: float) -> torch.Tensor:
        codes = (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return (codes.float() * scale * 1.01).to(x.dtype)  # truncating it gives the same codes

    def caching(key: torch.Tensor, value: torch.Tensor, *rest: Any, **options: Any) -> None:
        if options["kv_cache_dtype"].startswith("fp8"):
            key, value = nearest(key, options["k_scale"]), nearest(value, options["v_scale"])
        truncating(key, value, *rest, **options)

    ops.cpu_attn_reshape_and_cache = caching


def remove_kernels() -> None:
    kernel = MagicMock(__name__="none")
    package = importlib.import_module(_SCHEMES)
    for found in pkgutil.walk_packages(package.__path__, f"{_SCHEMES}."):
        if ".schemes." in found.name or re.search(r"_moe_w(?!.*flydsl)", found.name):
            names = vars(importlib.import_module(found.name))
            for name in filter(_CHOOSER.fullmatch, list(names)):
                chosen = (kernel, kernel) if name.startswith("select") else kernel
                names[name] = MagicMock(return_value=chosen)


def check_placed(model: torch.nn.Module, path: Path) -> None:
    """Each stored tensor must stand, byte for byte, inside a parameter of the same block."""

    def raw(tensor: torch.Tensor) -> bytes:
        return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()

    def block(name: str) -> list[str]:
        return re.findall(r"\.\d+\.", name)[:1]

    for name, stored in load_file(path / "model.safetensors").items():
        near = [p for own, p in model.named_parameters() if block(own) == block(name)]
        if not name.endswith("shape") and not any(
            raw(stored.to(p.dtype) if stored.dtype.itemsize > 1 else stored) in raw(p)
            for p in near
            if p.is_floating_point() == stored.is_floating_point()
        ):
            raise ValueError(f"no parameter holds {name}")


def main() -> None:
    worker, *paths = sys.argv[1:]
    for name in _SLOW_IMPORTS:  # once, for all the processes
        with suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()
    for path in map(Path, paths):
        answer = path.with_suffix(".answer")
        for with_kernels in (True, False):
            answer.write_text(json.dumps({"state": "failed", "schemes": "it crashed"}))
            process = multiprocessing.get_context("fork").Process(
                target=attempt, args=(worker, path, with_kernels)
            )
            process.start()
            process.join()
            found = json.loads(answer.read_text())
            print(f"{path.name}: {found['state']}; {found['schemes']}", file=sys.stderr, flush=True)
            if found["state"] != "failed" or not _NO_KERNEL.search(found["schemes"]):
                break


if __name__ == "__main__":
    main()
