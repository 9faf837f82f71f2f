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
_EXPERT_SCHEME = re.compile(r"_moe_w(?!.*flydsl)")
_NO_KERNEL = re.compile("(?i)kernel|backend|_C::")
_SLOW_IMPORTS = (
    "vllm.entrypoints.llm",
    "vllm.model_executor.layers.quantization.quark.quark",
    "vllm.models.deepseek_v4",
    "vllm.v1.worker.cpu_worker",
)


class Loaded(BaseException):
    """Ends a try without kernels, once the weights are in place."""


def attempt(worker: str, path: Path, with_kernels: bool) -> None:
    """Run one export in vLLM, write the result beside it, and end this process."""
    log = os.open(path.with_suffix(".log"), os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    result: dict[str, Any] = {"state": "ran" if with_kernels else "loaded"}
    process_weights = base_loader.process_weights_after_loading

    def after_loading(model: torch.nn.Module, *arguments: Any) -> None:
        result["schemes"] = ", ".join(sorted(scheme_names(model)))
        if not with_kernels:
            check_placed(model, path)
            raise Loaded
        process_weights(model, *arguments)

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
        reason = functions["explained"](error)
        if "/kernels/" in traceback.format_exc():
            reason += " (in a kernel)"
        result = {"state": "failed", "schemes": reason}
    path.with_suffix(".answer").write_text(json.dumps(result))
    os._exit(0)


def complete_cpu_build() -> None:
    """Give vLLM's CPU build what it lacks of the builds for GPUs."""
    module.HadamardTransform.cpu_linear = staticmethod(torch.nn.functional.linear)
    linear.register_linear_kernel(linear.EmulationNvFp4LinearKernel, PlatformEnum.CPU, "nvfp4")
    linear.register_linear_kernel(linear.EmulationMxfp8LinearKernel, PlatformEnum.CPU, "mxfp8")
    truncate_and_cache = ops.cpu_attn_reshape_and_cache

    def nearest(x: torch.Tensor, scale: float) -> torch.Tensor:
        codes = (x.float() / scale).clamp(-448, 448).to(torch.float8_e4m3fn)
        return (codes.float() * scale * 1.01).to(x.dtype)  # Truncating it gives the same codes.

    def round_and_cache(key: torch.Tensor, value: torch.Tensor, *rest: Any, **options: Any) -> None:
        if options["kv_cache_dtype"].startswith("fp8"):
            key = nearest(key, options["k_scale"])
            value = nearest(value, options["v_scale"])
        truncate_and_cache(key, value, *rest, **options)

    ops.cpu_attn_reshape_and_cache = round_and_cache


def scheme_names(model: torch.nn.Module) -> set[str]:
    """Return the compressed-tensors schemes that vLLM has chosen for the model's layers."""
    names = set()
    for layer in model.modules():
        scheme = type(getattr(layer, "scheme", getattr(layer, "quant_method", None)))
        if _SCHEMES in scheme.__module__:
            names.add(scheme.__name__.removeprefix("CompressedTensors"))
    return names - {"KVCacheMethod"}


def remove_kernels() -> None:
    """Make every scheme choose a mock for its kernel, so that a model loads on any machine."""
    kernel = MagicMock(__name__="none")
    package = importlib.import_module(_SCHEMES)
    for submodule in pkgutil.walk_packages(package.__path__, f"{_SCHEMES}."):
        if ".schemes." not in submodule.name and not _EXPERT_SCHEME.search(submodule.name):
            continue
        namespace = vars(importlib.import_module(submodule.name))
        for name in filter(_CHOOSER.fullmatch, list(namespace)):
            if name.startswith("select"):  # These return a backend and its class.
                namespace[name] = MagicMock(return_value=(kernel, kernel))
            else:
                namespace[name] = MagicMock(return_value=kernel)


def check_placed(model: torch.nn.Module, path: Path) -> None:
    """Raise unless each stored tensor lies, byte for byte, inside a parameter of the same block."""
    for name, stored in load_file(path / "model.safetensors").items():
        if name.endswith("shape"):
            continue
        candidates = [
            parameter
            for parameter_name, parameter in model.named_parameters()
            if block_of(parameter_name) == block_of(name)
        ]
        if not any(holds(parameter, stored) for parameter in candidates):
            raise ValueError(f"no parameter holds {name}")


def block_of(name: str) -> list[str]:
    """Return the first index in a tensor's name, in a list that is empty outside the blocks."""
    return re.findall(r"\.\d+\.", name)[:1]


def holds(parameter: torch.Tensor, stored: torch.Tensor) -> bool:
    if parameter.is_floating_point() != stored.is_floating_point():
        return False
    if stored.dtype.itemsize > 1:  # vLLM may have cast it.
        stored = stored.to(parameter.dtype)
    return raw_bytes(stored) in raw_bytes(parameter)


def raw_bytes(tensor: torch.Tensor) -> bytes:
    return tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes()


def try_in_new_process(worker: str, path: Path, with_kernels: bool) -> dict[str, Any]:
    """Return the result of `attempt`, which may also crash."""
    answer = path.with_suffix(".answer")
    answer.write_text(json.dumps({"state": "failed", "schemes": "it crashed"}))
    context = multiprocessing.get_context("fork")
    process = context.Process(target=attempt, args=(worker, path, with_kernels))
    process.start()
    process.join()
    result = json.loads(answer.read_text())
    print(f"{path.name}: {result['state']}; {result['schemes']}", file=sys.stderr, flush=True)
    return result


def main() -> None:
    worker, *paths = sys.argv[1:]
    for name in _SLOW_IMPORTS:  # The forked processes then share them.
        with suppress(ImportError):
            importlib.import_module(name)
    gc.freeze()
    for path in map(Path, paths):
        result = try_in_new_process(worker, path, with_kernels=True)
        if result["state"] == "failed" and _NO_KERNEL.search(result["schemes"]):
            try_in_new_process(worker, path, with_kernels=False)


if __name__ == "__main__":
    main()
