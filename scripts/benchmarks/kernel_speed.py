"""Time the quantizer against `clone()` and against torchao, eager and compiled.

python scripts/benchmarks/kernel_speed.py
"""

import argparse
import logging
from collections.abc import Callable
from functools import partial

import torch
from common import DEVICE, INT4, failure, in_turns

import qat

FORMATS = ("mxfp4", "mxfp8", "nvfp4", "hif4", "int4g32", "nvfp4:sr")

RoundTrip = Callable[[torch.Tensor], torch.Tensor]


def torchao_round_trips() -> dict[str, RoundTrip]:
    """Return torchao's fake quantization for each of the formats that it has."""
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


def time_against_clone(x: torch.Tensor) -> dict[str, float]:
    """Return the seconds of `clone`, and of each format along either axis and from its codes."""
    work: dict[str, Callable[[], torch.Tensor]] = {"clone": x.clone}
    for desc in FORMATS:
        work[f"{desc} last"] = partial(qat.fake_quantize, x, qat.QType(desc), -1)
        work[f"{desc} unpack"] = qat.pack(x, desc).unpack
        work[f"{desc} first"] = partial(qat.fake_quantize, x, qat.QType(desc), 0)
    # All take the same turns: whether `x` stays in a shared cache changes from second to second.
    return in_turns(work, rounds=60, repeats=10)


def peer_cell(peer: RoundTrip, quantize: RoundTrip, x: torch.Tensor) -> str:
    """Return the time of torchao's function over that of ours, or why it does not run."""
    reason = failure(partial(peer, x))
    if reason:
        return f"fails ({reason})"
    times = in_turns({"peer": partial(peer, x), "qat": partial(quantize, x)}, rounds=5, repeats=3)
    return f"{times['peer'] / times['qat']:6.1f}    "


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=2048)
    parser.add_argument("--no-torchao", action="store_true")
    args = parser.parse_args()
    logging.getLogger("torch._inductor.scheduler").disabled = True  # It prints a graph that fails.
    x = torch.randn(args.size, args.size, device=DEVICE)
    large = x.repeat(10, 1)
    token = x[:1, :576].clone()
    peers = {}
    if not args.no_torchao:
        peers = torchao_round_trips()

    times = time_against_clone(x)
    over_clone = {name: seconds / times["clone"] for name, seconds in times.items()}
    print(f"clone() takes {times['clone'] * 1e3:.2f} ms")
    print(f"{'':15}over clone(), but for one token{'':13}| torchao over ours")
    print(f"{'':15}last  first  10x size | one token | unpack |{'':17}eager  compiled")
    for desc in FORMATS:
        quantize = partial(qat.fake_quantize, qtype=qat.QType(desc))
        large_times = in_turns({"clone": large.clone, "last": partial(quantize, large)}, rounds=5)
        token_times = in_turns({"token": partial(quantize, token)}, rounds=5, repeats=200)
        line = (
            f"{desc:13} {over_clone[f'{desc} last']:5.2f}  {over_clone[f'{desc} first']:5.2f}"
            f"  {large_times['last'] / large_times['clone']:8.2f}"
            f" | {token_times['token'] * 1e6:6.0f} us"
            f" | {over_clone[f'{desc} unpack']:6.2f} |{'':16}"
        )
        if desc in peers:
            line += peer_cell(peers[desc], quantize, x)
            line += peer_cell(torch.compile(peers[desc]), quantize, x)
        print(line, flush=True)


if __name__ == "__main__":
    main()
