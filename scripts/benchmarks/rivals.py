"""AutoRound, llm-compressor's GPTQ and torchao's QAT, for `recovery.py`.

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
GROUPS = {4: 32, 3: 64, 2: 64}
BF16 = has_bf16(torch.device(DEVICE))


def gptq(model: Any, rows: list[torch.Tensor], args: argparse.Namespace) -> Any:
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from datasets import Dataset
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import GPTQModifier

    weights = QuantizationArgs(num_bits=args.bits, group_size=GROUPS[args.bits])
    scheme = QuantizationScheme(targets=["Linear"], weights=weights)
    ids = torch.cat(rows)
    return oneshot(
        model=model,
        dataset=Dataset.from_dict({"input_ids": ids, "attention_mask": torch.ones_like(ids)}),
        recipe=GPTQModifier(config_groups={"weights": scheme}, ignore=["lm_head"]),
        max_seq_length=args.seq_len,
        num_calibration_samples=len(rows),
    )


def autoround(model: Any, rows: list[torch.Tensor], args: argparse.Namespace) -> Any:
    from auto_round import AutoRound
    from transformers import AutoTokenizer

    tuner = AutoRound(
        model,
        AutoTokenizer.from_pretrained(MODEL),
        bits=args.bits,
        group_size=GROUPS[args.bits],
        dataset=rows,
        nsamples=len(rows),
        seqlen=args.seq_len,
        iters=args.iters,
        batch_size=args.batch_size,
        to_quant_block_names=None if args.block is None else [[f"model.layers.{args.block}"]],
        device_map=DEVICE,
        amp=BF16,
        enable_torch_compile=DEVICE != "cpu",
    )
    fresh = float_model()  # with `amp` it casts the whole model, rotary frequencies too
    fresh.load_state_dict(tuner.quantize()[0].state_dict())
    return fresh


def torchao(model: Any, rows: list[torch.Tensor], args: argparse.Namespace) -> Any:
    """For 64 steps of 2 x 256 tokens at a rate of 2e-5, with distillation."""
    from torchao.quantization import quantize_
    from torchao.quantization.qat import IntxFakeQuantizeConfig, QATConfig

    teacher, dtype = float_model(), getattr(torch, f"int{args.bits}")
    config = IntxFakeQuantizeConfig(dtype, group_size=GROUPS[args.bits])
    quantize_(model.model, QATConfig(weight_config=config, step="prepare"))
    optimizer = torch.optim.AdamW(model.parameters(), 2e-5, weight_decay=0, fused=True)
    for batch in torch.cat(windows(args.train, 256, 128)).split(2):
        with torch.autocast(DEVICE, torch.bfloat16):
            loss = qat.lm_loss(model, batch, teacher)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


def ours(model: Any, rows: list[torch.Tensor], args: argparse.Namespace) -> Any:
    """On the rivals' text alone, with none of the model's own samples."""
    config, blocks = read_settings(CONFIGS / "int4g32.yaml"), range(len(model.model.layers))
    others = [f"model.layers.{n}.*" for n in blocks if args.block not in (None, n)]
    qat.prepare(model, qat.LayerSpec(f"int{args.bits}g{GROUPS[args.bits]}"), exclude=others)
    rows = windows(args.train, config["seq_len"], config["calibration_tokens"] // config["seq_len"])
    with autocast(torch.device(DEVICE), "bf16" if BF16 else "no"):
        qat.reshape(model, rows[: SMALL_CALIBRATION_TOKENS // config["seq_len"]])
        qat.initialise(model, rows, fisher_tokens=config["fisher_tokens"])
    return model


RIVALS = {"gptq": gptq, "autoround": autoround, "torchao": torchao, "ours": ours}


def add_flags(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("other libraries")
    group.add_argument("--bits", type=int, choices=GROUPS, default=4)
    group.add_argument("--samples", type=int, default=128, help="sequences that calibrate")
    group.add_argument("--seq-len", type=int, default=2048)
    group.add_argument("--iters", type=int, default=200, help="AutoRound's, for each block")
    group.add_argument("--batch-size", type=int, default=8, help="AutoRound's")
    group.add_argument("--block", type=int, help="the only one that autoround and ours quantize")


def run_rival(name: str, args: argparse.Namespace) -> None:
    if args.block is not None and name not in ("autoround", "ours"):
        raise SystemExit(f"{name} takes no --block")
    rows, start = windows(args.train, args.seq_len, args.samples), time.perf_counter()
    model = RIVALS[name](float_model(), rows, args).to(DEVICE, torch.float32)
    minutes, reference = (time.perf_counter() - start) / 60, float_model()
    texts = windows(args.test, 512, 16), code_windows()
    wiki, code = (qat.evaluate(model, text, reference).kl for text in texts)
    form = f"int{args.bits}g{GROUPS[args.bits]}"
    print(f"RESULT {name} {form}: {wiki:.4g}  {minutes:.1f} min  on code {code:.4g}", flush=True)
