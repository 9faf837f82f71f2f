"""The peak anonymous memory of whole runs, against what `--dry-run` says.

    python scripts/benchmarks/memory.py wiki.valid.raw --folder scratch/

Each run is a process of its own. The large ones need about 30 GB of disk.
"""

import argparse
import json
import shutil
import subprocess
import sys
import time
from pathlib import Path

import torch
from common import MODEL, status_megabytes

LARGE = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
CALIBRATE = {
    "weights": "int4g32",
    "stages": "reshape,initialise",
    "calibration_tokens": 8192,
    "export": "compressed-tensors",
    "mix": 0,
}
TRAIN = {"weights": "int4g32", "stages": "train", "steps": 3, "eval_windows": 4, "mix": 0}
RUNS: dict[str, dict[str, object]] = {
    "4-blocks": {"model": 4, **CALIBRATE},
    "40-blocks": {"model": 40, **CALIBRATE},
    "ten-times": {"model": 4, **CALIBRATE, "calibration_tokens": 81920},
    "calibrate": {"model": LARGE, **CALIBRATE},
    "scales": {"model": LARGE, **TRAIN, "trainable": "scales"},
    "lora": {"model": LARGE, **TRAIN, "trainable": "lora"},
    "all": {"model": MODEL, **TRAIN},
    "adamw-8bit": {"model": MODEL, **TRAIN, "optimizer": "adamw-8bit"},
}
_DRY_RUN = """
import json, sys, qat
print(json.dumps(qat.train(**json.loads(sys.argv[1]), dry_run=True)))
"""


def random_llama(blocks: int, folder: Path) -> str:
    from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

    if not folder.exists():
        tokenizer = AutoTokenizer.from_pretrained(MODEL)
        sizes = {"hidden_size": 1024, "intermediate_size": 2816, "num_attention_heads": 16}
        config = LlamaConfig(**sizes, num_hidden_layers=blocks, vocab_size=len(tokenizer))
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        model.save_pretrained(folder, max_shard_size="300MB")
        tokenizer.save_pretrained(folder)
    return str(folder)


def watch(settings: dict[str, object]) -> float:
    """Run `qat train`, and return its peak RssAnon in bytes. Its log passes through."""
    flags = [f"--{name}={value}" for name, value in settings.items()]
    with subprocess.Popen([sys.executable, "-m", "qat", "train", *flags], stdout=sys.stderr) as run:
        peak = 0.0
        while run.poll() is None:
            peak = max(peak, status_megabytes("RssAnon", run.pid))
            time.sleep(0.05)
    if run.returncode:
        raise SystemExit(run.returncode)
    return peak * 2**20


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", help="without it, the model samples its own")
    parser.add_argument("--eval-data")
    parser.add_argument("--folder", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=RUNS, default=list(RUNS))
    args = parser.parse_args()
    for name in args.only:
        output = args.folder / name
        shutil.rmtree(output, ignore_errors=True)
        settings = RUNS[name] | {
            "output": str(output),
            "data": args.text,
            "eval_data": args.eval_data,
        }
        if isinstance(blocks := settings["model"], int):
            settings["model"] = random_llama(blocks, args.folder / f"llama-{blocks}")
        settings = {key: value for key, value in settings.items() if value is not None}
        command = [sys.executable, "-c", _DRY_RUN, json.dumps(settings)]
        said = json.loads(subprocess.check_output(command))
        start = time.perf_counter()
        peak = watch(settings)
        minutes, metrics = (
            (time.perf_counter() - start) / 60,
            json.loads((output / "metrics.json").read_text()),
        )
        line = f"{name}: peak {peak / 1e9:.2f} GB, said {said['memory'] / 1e9:.2f}"
        line += f"; {minutes:.1f} minutes, said {said['seconds'] / 60:.1f}"
        if said["export"]:
            size = sum(file.stat().st_size for file in (output / "compressed-tensors").iterdir())
            line += f"; export {size / 1e6:.1f} MB, said {said['export'] / 1e6:.1f}"
        print(
            f"{line}; KL {metrics['rounded']['kl']:.4f} to {metrics['trained']['kl']:.4f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
