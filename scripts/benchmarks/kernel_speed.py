"""Time the quantizer against `clone()` and against torchao, eager and compiled.

python scripts/benchmarks/kernel_speed.py
"""

import argparse
import logging
from collections.abc import Callable
from functools import partial
from itertools import product

import torch
from common import DEVICE, INT4, failure, in_turns

import qat

FORMATS = ("mxfp4", "mxfp8", "nvfp4", "hif4", "int4g32", "nvfp4:sr")


def torchao_round_trips() -> dict[str, Callable[[torch.Tensor], torch.Tensor]]:
    from torchao.prototype.mx_formats.mx_tensor import MXTensor
    from torchao.prototype.mx_formats.nvfp4_tensor import NVFP4Tensor, per_tensor_amax_to_scale
    from torchao.quantization.qat import IntxFakeQuantizeConfig, IntxFakeQuantizer

    def nvfp4(x: torch.Tensor) -> torch.Tensor:
        scale = per_tensor_amax_to_scale(x.abs().max())
        return NVFP4Tensor.to_nvfp4(x, per_tensor_scale=scale).dequantize(x.dtype)

    return {
        "mxfp4": lambda x: MXTensor.to_mx(x, torch.float4_e2m1fn_x2, 32).dequantize(x.dtype),
        "mxfp8": lambda x: MXTensor.to_mx(x, torch.float8_e4m3fn, 32).dequantize(x.dtype),
        "nvfp4": nvfp4,
        "int4g32": IntxFakeQuantizer(IntxFakeQuantizeConfig(INT4, group_size=32)),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--no-torchao", action="store_true")
    args = parser.parse_args()
    logging.getLogger("torch._inductor.scheduler").disabled = True  # prints a graph that fails
    x = torch.randn(args.size, args.size, device=DEVICE)
    large, token = x.repeat(10, 1), x[:1, :576].clone()
    theirs = {} if args.no_torchao else torchao_round_trips()

    # All in the same turns: whether `x` stays in a shared cache changes from second to second.
    work: dict[str, Callable[[], torch.Tensor]] = {"clone": x.clone}
    for desc, dim in product(FORMATS, (-1, 0)):
        work[f"{desc} {dim}"] = partial(qat.fake_quantize, x, qat.QType(desc), dim)
        work[f"{desc} unpack"] = qat.pack(x, desc).unpack
    small = in_turns(work, rounds=60, repeats=10)

    print(f"clone() takes {small['clone'] * 1e3:.2f} ms")
    print(f"{'':15}over clone(), but for one token{'':13}| torchao over ours")
    print(f"{'':15}last  first  10x size | one token | unpack |{'':17}eager  compiled")
    for desc in FORMATS:
        ours = partial(qat.fake_quantize, qtype=qat.QType(desc))
        big = in_turns({"clone": large.clone, "last": partial(ours, large)}, rounds=5)
        one = in_turns({"one": partial(ours, token)}, rounds=5, repeats=200)["one"]
        last, first = (small[f"{desc} {dim}"] / small["clone"] for dim in (-1, 0))
        line = f"{desc:13} {last:5.2f}  {first:5.2f}"
        line += f"  {big['last'] / big['clone']:8.2f} | {one * 1e6:6.0f} us |"
        line += f" {small[f'{desc} unpack'] / small['clone']:6.2f} |{'':16}"
        for peer in (theirs[desc], torch.compile(theirs[desc])) if desc in theirs else ():
            if reason := failure(partial(peer, x)):
                line += f"fails ({reason})"
                continue
            times = in_turns({"peer": partial(peer, x), "ours": partial(ours, x)}, 5, 3)
            line += f"{times['peer'] / times['ours']:6.1f}    "
        print(line, flush=True)


if __name__ == "__main__":
    main()
