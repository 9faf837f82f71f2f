"""Count the Triton kernels' instructions for each value, and the host's time for a call.

It needs no GPU. Each kernel is compiled as a launch on an 8B model's matrix would compile it, with
the same divisibility hints, and `cuobjdump` lists its instructions. All of them count, those of
paths that seldom run too, but not the NOPs that pad the end. A LoRA has rank 16.
"""

import argparse
import math
import re
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from qat.qtypes import QType
from qat.qtypes.blocks import Adaptation, layout_of
from qat.qtypes.elements import E4M3
from qat.qtypes.kernels import triton as backend
from qat.qtypes.kernels import triton_launch
from qat.qtypes.kernels import triton_lean_launch as lean

SHAPE = (4096, 4096)
_INSTRUCTION = re.compile(r"^\s+/\*[0-9a-f]{4,}\*/\s+(?!NOP)\S", re.MULTILINE)


class Launch(NamedTuple):
    """The arguments of one call of `triton_launch.run`."""

    kernel: Any
    grid: tuple[int, ...]
    arguments: tuple[Any, ...]
    constants: dict[str, Any]


def launch_of(call: Callable[[], object]) -> Launch:
    """Return the last launch that `call` would make."""
    launches = []

    def record(kernel: Any, grid: tuple[int, ...], *arguments: Any, **constants: Any) -> None:
        launches.append(Launch(kernel, grid, arguments, constants | triton_launch.OPTIONS))

    with mock.patch.object(triton_launch, "run", record), mock.patch.object(lean, "run", record):
        call()
    return launches[-1]


def compile_launch(launch: Launch, architecture: int) -> Any:
    """Compile a kernel, specialized on its arguments by Triton's own code for a launch."""
    kernel = launch.kernel
    target = GPUTarget("cuda", architecture, 32)
    compiler = make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, compiler)
    bound = bind(*launch.arguments, **launch.constants)
    options, signature, constants, hints = kernel._pack_args(compiler, launch.constants, *bound)
    return triton.compile(ASTSource(kernel, signature, constants, hints), target, vars(options))


def cuobjdump(compiled: Any, option: str) -> str:
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, option, file.name]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout


def count(call: Callable[[], object], architecture: int = 90) -> tuple[float, int]:
    """Return the instructions for each value of a tensor of `SHAPE`, and a thread's registers."""
    launch = launch_of(call)
    compiled = compile_launch(launch, architecture)
    instructions = len(_INSTRUCTION.findall(cuobjdump(compiled, "-sass")))
    threads = math.prod(launch.grid) * compiled.metadata.num_warps * 32
    registers = re.search(r"REG:(\d+)", cuobjdump(compiled, "-res-usage"))
    assert registers is not None
    return instructions * threads / (SHAPE[0] * SHAPE[1]), int(registers[1])


def calls(desc: str) -> Iterator[tuple[str, Callable[[], object]]]:
    """Yield the name of each job that has a kernel in this format, and a call that launches it."""
    fmt = QType(desc).format
    x = torch.zeros(SHAPE, dtype=torch.bfloat16)
    amax = seed = None
    if fmt.has_tensor_scale:
        amax = torch.ones(1)
    if fmt.stochastic:
        seed = torch.tensor([1, 2])
    for name, dim in (("rows", 1), ("columns", 0)):
        arguments = (x, fmt, dim, amax, None, seed, False, x.dtype)
        yield f"general, {name}", partial(triton_launch.quantize, *arguments)
        if lean.covers(fmt):
            yield f"lean, {name}", partial(lean.quantize, *arguments)
    if fmt.has_tensor_scale:
        yield "amax", partial(lean.tensor_range, x, fmt)
        yield "amax, rotated columns", partial(lean.tensor_range, x, fmt, 0, True)
    if not lean.covers(fmt):
        return

    if not fmt.elementwise:
        yield "pack", partial(lean.pack, x, fmt, 1, amax, None, seed)
    if not fmt.elementwise and not fmt.stochastic:
        layout = layout_of(SHAPE, fmt, -1)
        ranges = torch.ones(*layout.counts, 1)
        scaled = Adaptation(ranges)
        lora = Adaptation(ranges, torch.zeros(SHAPE[0], 16), torch.zeros(16, SHAPE[1]))
        adapted = partial(lean.quantize_adapted, fmt=fmt, tensor_amax=amax, block_ranges=ranges)
        yield "learned scales", partial(adapted, x.float(), adaptation=scaled, dtype=x.dtype)
        yield "LoRA", partial(adapted, x, adaptation=lora, dtype=x.dtype)
        gradients = partial(lean.adapted_gradients, x, x.float(), layout, scaled, torch.float32)
        yield "their gradient", gradients
    if not fmt.rule.is_float or fmt.span != "block":
        for name, dim in (("rows", 1), ("columns", 0)):
            encode = partial(lean.encode_operand, x, fmt, dim, amax, None, seed, False)
            yield f"operand, {name}", partial(encode, None)
            if desc.startswith("mxfp4"):
                yield f"operand in FP8, {name}", partial(encode, E4M3)


def host_microseconds(desc: str, repeats: int = 2000) -> float:
    """Return the CPU time of a call, up to where Triton looks up its compiled kernel."""
    fmt = QType(desc).format
    x = torch.zeros(32, 256, dtype=torch.float16)
    amax = None
    if fmt.has_tensor_scale:
        amax = torch.ones(1)
    call = partial(backend.quantize, x, fmt, -1, amax, None, None, False, x.dtype)
    with mock.patch.object(backend.trials, "problem", return_value=None):
        kernel = launch_of(call).kernel
    compiler = make_backend(GPUTarget("cuda", 90, 32))
    bind = create_function_from_signature(kernel.signature, kernel.params, compiler)

    def look_up(*arguments: Any, grid: object, warmup: bool, **constants: Any) -> None:
        _, specialization, options = bind(*arguments, **constants)
        hash((tuple(specialization), str(options)))

    with mock.patch.object(kernel, "run", look_up):
        start = time.process_time()
        for _ in range(repeats):
            call()
        return (time.process_time() - start) / repeats * 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("formats", nargs="*", default=["int4g32", "nvfp4", "mxfp4"])
    parser.add_argument("--architecture", type=int, default=90)
    parser.add_argument("--jobs", default="", help="a regular expression for the jobs to count")
    options = parser.parse_args()
    print("| Format | Job | Instructions a value | Registers |\n| --- | --- | --- | --- |")
    for desc in options.formats:
        for job, call in calls(desc):
            if re.search(options.jobs, job):
                instructions, registers = count(call, options.architecture)
                print(f"| `{desc}` | {job} | {instructions:.1f} | {registers} |", flush=True)
    for desc in options.formats:
        if not QType(desc).format.stochastic:
            print(f"The host's time for `{desc}`: {host_microseconds(desc):.1f} microseconds")


if __name__ == "__main__":
    main()
