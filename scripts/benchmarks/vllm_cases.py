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
from collections.abc import Callable
from contextlib import nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import MagicMock

import numpy as np
import torch
import torch.nn.functional as F
import vllm
from safetensors.torch import load_file
from vllm import _custom_ops as ops
from vllm.model_executor.kernels import linear
from vllm.model_executor.layers.fused_moe import config as moe_config
from vllm.model_executor.layers.fused_moe.experts import cpu_moe
from vllm.model_executor.layers.fused_moe.oracle.int_wna16 import WNA16MoEBackend
from vllm.model_executor.layers.quantization.compressed_tensors.transform import module
from vllm.model_executor.model_loader import base_loader
from vllm.model_executor.models import registry
from vllm.model_executor.models import utils as model_utils
from vllm.platforms import PlatformEnum, current_platform

_SCHEMES = "vllm.model_executor.layers.quantization.compressed_tensors"
_CHOOSER = re.compile(r"(choose|init)_\w+_kernel|select_\w+_backend")
_EXPERT_SCHEME = re.compile(r"_moe_w(?!.*flydsl)")
_NO_KERNEL = re.compile("(?i)kernel|backend|_C::|compatible scheme")
_ACTIVATIONS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "silu": F.silu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "relu2_no_mul": lambda x: F.relu(x).square(),
}
_NOT_HELD = ("shape", "mixer.A_log")  # Of the second, vLLM keeps the exponential.
_BESIDE_THE_TEXT = re.compile(r"^mtp\.|visual|vision")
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
        is_drafter = type(model).__name__.endswith("MTP")
        check_placed(model, path, is_drafter, with_kernels)
        if is_drafter:
            result["schemes"] += "; with its prediction head"
        else:
            result["schemes"] = ", ".join(sorted(scheme_names(model)))
        if not with_kernels:
            raise Loaded
        process_weights(model, *arguments)

    base_loader.process_weights_after_loading = after_loading
    # The worker asks for the language model alone. Build the towers too, to see them load.
    model_utils.no_init_weights = lambda *arguments, **options: nullcontext()
    names = load_file(path / "model.safetensors").keys()
    # For a Qwen 3.5 without its tower, the CPU build aborts inside the prediction head.
    if "mtp.fc.weight" in names and any("visual" in name for name in names):
        drafting = {"method": "mtp", "num_speculative_tokens": 1}
        vllm.LLM = partial(vllm.LLM, speculative_config=drafting)
    if current_platform.is_cpu():
        complete_cpu_build()
        supply_product_of_experts()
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
    cpu_moe.CPUExpertsMxfp4._supports_current_device = torch.cpu._is_avx512_bf16_supported
    # It builds experts without a gate only on other platforms.
    moe_config.current_platform = MagicMock(wraps=current_platform, is_xpu=lambda: True)
    embedding: Any = importlib.import_module(f"{_SCHEMES}.compressed_tensors_embedding")
    embedding._dequant_gather_triton = rows_of_embedding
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


def supply_product_of_experts() -> None:
    """Where the CPU has no kernel for integer experts, multiply what vLLM has loaded, in torch."""
    namespace: Any = importlib.import_module(
        f"{_SCHEMES}.compressed_tensors_moe.compressed_tensors_moe_wna16"
    )
    method = namespace.CompressedTensorsWNA16MoEMethod
    select_backend = namespace.select_wna16_moe_backend

    def select(config: Any, quant_config: Any, **options: Any) -> tuple[Any, Any]:
        is_usual = quant_config.num_bits == 4 and quant_config.strategy == "group"
        has_kernel = torch.cpu._is_amx_tile_supported() and config.activation.value == "silu"
        if not quant_config.symmetric or (is_usual and has_kernel):
            return select_backend(config=config, quant_config=quant_config, **options)
        method.__name__ = "WNA16MoEMethod, in torch"
        method.process_weights_after_loading = lambda self, layer: None
        method.get_fused_moe_quant_config = lambda self, layer: None
        method.is_monolithic = False
        method.apply = product_of_experts
        return WNA16MoEBackend.MARLIN, None

    namespace.select_wna16_moe_backend = select


def product_of_experts(
    method: Any, layer: Any, x: torch.Tensor, topk_weights: torch.Tensor, topk_ids: Any, **_: Any
) -> torch.Tensor:
    """Run every expert on every token, and sum the results of those that the router chose."""
    up = dequantized(layer.w13_weight_packed, layer.w13_weight_scale, method.num_bits)
    down = dequantized(layer.w2_weight_packed, layer.w2_weight_scale, method.num_bits)
    activation = _ACTIVATIONS[layer.activation.value]
    hidden = x.float() @ up.mT
    if method.moe.is_act_and_mul:
        gate, hidden = hidden.chunk(2, -1)
        hidden = activation(gate) * hidden
    else:
        hidden = activation(hidden)
    shares = torch.zeros(len(x), len(up)).scatter_(1, topk_ids.long(), topk_weights.float())
    return torch.einsum("te,eto->to", shares, hidden @ down.mT).to(x.dtype)


def rows_of_embedding(
    ids: torch.Tensor, words: torch.Tensor, scales: torch.Tensor, width: int, bits: int
) -> torch.Tensor:
    """Stand in for the Triton kernel that looks up a quantized embedding."""
    return dequantized(words[ids], scales[ids], bits).to(scales.dtype)


def dequantized(words: torch.Tensor, scales: torch.Tensor, bits: int) -> torch.Tensor:
    """Decode symmetric integer weights from its 32-bit words."""
    run = np.unpackbits(words.data.numpy().view(np.uint8), axis=-1, bitorder="little")
    digits = torch.from_numpy(run).unflatten(-1, (-1, bits)).float()
    codes = digits @ 2.0 ** torch.arange(bits) - 2 ** (bits - 1)
    return (codes.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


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
    config = importlib.import_module(f"{_SCHEMES}.compressed_tensors").CompressedTensorsConfig
    config._is_fp8_w4a8_sm90 = staticmethod(config._is_fp8_w4a8)  # It asks for Hopper.
    package = importlib.import_module(_SCHEMES)
    for submodule in pkgutil.walk_packages(package.__path__, f"{_SCHEMES}."):
        if ".schemes." not in submodule.name and not _EXPERT_SCHEME.search(submodule.name):
            continue
        namespace = vars(importlib.import_module(submodule.name))
        for name in filter(_CHOOSER.fullmatch, list(namespace)):
            if name.startswith("select_wna16"):  # Only this backend takes a scale for each row.
                namespace[name] = MagicMock(return_value=(WNA16MoEBackend.MARLIN, kernel))
            elif name.startswith("select"):  # These return a backend and its class.
                namespace[name] = MagicMock(return_value=(kernel, kernel))
            else:
                namespace[name] = MagicMock(return_value=kernel)


def check_placed(model: torch.nn.Module, path: Path, is_drafter: bool, will_run: bool) -> None:
    """Raise unless each stored tensor lies, byte for byte, inside a parameter of the same block.

    A drafter holds the tensors of the prediction head, and the model itself all others. Of a
    model that will run, only the parts that its logits do not depend on are checked.
    """
    parameters = [*model.named_parameters(), *model.named_buffers()]
    for name, stored in load_file(path / "model.safetensors").items():
        if name.endswith(_NOT_HELD) or name.startswith("mtp.") != is_drafter:
            continue
        if will_run and not _BESIDE_THE_TEXT.search(name):
            continue
        candidates = [
            parameter
            for parameter_name, parameter in parameters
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
    registry._run_in_subprocess = lambda inspect: inspect()  # Each try has a process already.
    gc.freeze()
    for path in map(Path, paths):
        result = try_in_new_process(worker, path, with_kernels=True)
        if result["state"] == "failed" and _NO_KERNEL.search(result["schemes"]):
            try_in_new_process(worker, path, with_kernels=False)


if __name__ == "__main__":
    main()
