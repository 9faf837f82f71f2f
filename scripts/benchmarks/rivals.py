"""AutoRound, llm-compressor's GPTQ and torchao's QAT, for `recovery.py` and `gpu.py`.

The first two need `pip install auto-round llmcompressor`, best in an environment of their own. The
defaults are each library's recommended settings, as far as the text reaches. Where those take too
long, `--block` quantizes one block alone. `--only ours` gives it the stages of `int4g32.yaml`.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import torch
from common import DEVICE, MODEL, code_windows, float_model, windows

import qat
from qat.data.options import SMALL_CALIBRATION_TOKENS
from qat.utils.devices import autocast, has_bf16
from qat.utils.files import read_settings

CONFIGS = Path(__file__).parents[2] / "recipes/configs"
GROUP_SIZES = {4: 32, 3: 64, 2: 64}
"""The group size for each number of bits."""
BF16 = has_bf16(torch.device(DEVICE))


def gptq(model: Any, rows: list[torch.Tensor], args: argparse.Namespace) -> Any:
    """Return the model after llm-compressor's GPTQ."""
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = QuantizationArgs(num_bits=args.bits, group_size=GROUP_SIZES[args.bits])
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    ids = torch.cat(rows)
    routers = r"re:.*mlp\.gate$"
    return oneshot(
        model=model,
        dataset=Dataset.from_dict({"input_ids": ids, "attention_mask": torch.ones_like(ids)}),
        recipe=GPTQModifier(config_groups={"weights": scheme}, ignore=["lm_head", routers]),
        max_seq_length=args.seq_len,
        num_calibration_samples=len(rows),
    )


def autoround_tuner(
    model: Any, tokenizer: Any, rows: list[torch.Tensor], args: argparse.Namespace
) -> Any:
    """Return AutoRound, ready to quantize the model."""
    from auto_round import AutoRound

    block_names = None
    if args.block is not None:
        block_names = [[f"model.layers.{args.block}"]]
    return AutoRound(
        model,
        tokenizer,
        bits=args.bits,
        group_size=GROUP_SIZES[args.bits],
        dataset=rows,
        nsamples=len(rows),
        seqlen=args.seq_len,
        iters=args.iters,
        batch_size=args.batch_size,
        to_quant_block_names=block_names,
        device_map=DEVICE,
        amp=BF16,
        enable_torch_compile=DEVICE != "cpu",
    )


def autoround(model: Any, rows: list[torch.Tensor], args: argparse.Namespace) -> Any:
    """Return a model with the weights that AutoRound has tuned."""
    from transformers import AutoTokenizer

    tuner = autoround_tuner(model, AutoTokenizer.from_pretrained(MODEL), rows, args)
    # With `amp` it casts the whole model, rotary frequencies too, so only its weights are kept.
    fresh = float_model()
    tuned = tuner.quantize()[0]
    fresh.load_state_dict(tuned.state_dict())
    return fresh


def torchao(model: Any, rows: list[torch.Tensor], args: argparse.Namespace) -> Any:
    """Return the model after torchao's QAT: 64 distillation steps of 2 x 256 tokens, at 2e-5."""
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    teacher = float_model()
    dtype = getattr(torch, f"int{args.bits}")
    config = IntxFakeQuantizeConfig(dtype, group_size=GROUP_SIZES[args.bits])
    quantize_(model.model, QATConfig(weight_config=config, step="prepare"))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, weight_decay=0, fused=True)
    for batch in torch.cat(windows(args.train, 256, 128)).split(2):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = qat.lm_loss(model, batch, teacher)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def our_stages(model: Any, rows: list[torch.Tensor], args: argparse.Namespace) -> Any:
    """Return the model after our stages, on the rivals' text alone and with no sampled text."""
    config = read_settings(CONFIGS / "int4g32.yaml")
    seq_len = config["seq_len"]
    other_blocks = []
    if args.block is not None:
        indices = range(len(model.model.layers))
        other_blocks = [f"model.layers.{index}.*" for index in indices if index != args.block]
    qat.prepare(model, qat.LayerSpec(format_of(args.bits)), exclude=other_blocks)
    rows = windows(args.train, seq_len, config["calibration_tokens"] // seq_len)
    with autocast(torch.device(DEVICE), "bf16" if BF16 else "no"):
        qat.reshape(model, rows[: SMALL_CALIBRATION_TOKENS // seq_len])
        qat.initialise(model, rows, fisher_tokens=config["fisher_tokens"])
    return model


RIVALS = {"gptq": gptq, "autoround": autoround, "torchao": torchao, "ours": our_stages}


def format_of(bits: int) -> str:
    return f"int{bits}g{GROUP_SIZES[bits]}"


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("other libraries")
    group.add_argument("--bits", type=int, choices=GROUP_SIZES, default=4)
    group.add_argument("--samples", type=int, default=128, help="sequences that calibrate")
    group.add_argument("--seq-len", type=int, default=2048)
    group.add_argument("--iters", type=int, default=200, help="AutoRound's, for each block")
    group.add_argument("--batch-size", type=int, default=8, help="AutoRound's")
    group.add_argument("--block", type=int, help="the only one that autoround and ours quantize")


def run_rival(name: str, args: argparse.Namespace) -> None:
    """Quantize the model with one of the `RIVALS`, and print its time and its KL on both texts."""
    if args.block is not None and name not in ("autoround", "ours"):
        raise SystemExit(f"{name} takes no --block")
    rows = windows(args.train, args.seq_len, args.samples)
    start = time.perf_counter()
    model = RIVALS[name](float_model(), rows, args).to(DEVICE, torch.float32)
    minutes = (time.perf_counter() - start) / 60
    reference = float_model()
    wiki = qat.evaluate(model, windows(args.test, 512, 16), reference).kl
    code = qat.evaluate(model, code_windows(), reference).kl
    print(
        f"RESULT {name} {format_of(args.bits)}: {wiki:.4g}  {minutes:.1f} min  on code {code:.4g}",
        flush=True,
    )
