"""The CPU time of every command from a cold start, on a small and a large input.

    python scripts/benchmarks/commands.py

Each command runs in a new process, on one thread, and the files are in the system's cache. The
models are random Llamas with SmolLM2's tokenizer. A command that reads no weights gets a config:
SmolLM2-135M's, or one of 70B parameters. The chats take 30 kB or 30 MB.
"""

import argparse
import json
import os
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

from common import MODEL
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, LlamaConfig

from qat.cli.command_line import COMMANDS
from qat.utils.tables import table

SIZES = {"small": (64, 2, 200), "large": (256, 4, 200_000)}
"""The width and the blocks of the model that has weights, and the number of chats."""
CONFIG_OF_70B = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80}
CONFIG_OF_70B |= {"num_attention_heads": 64, "num_key_value_heads": 8, "head_dim": 128}
VOCABULARY = 512

WITHOUT_INPUT = {
    "help": "--help",
    "train --help": "train --help",
    "a mistyped flag": "train --learning-rate 1e-4",
    "formats": "formats",
    "info": "info",
}
_DRY_RUN = "train --model config --max-memory 1TB --output dry --dry-run"
_READING = "--model model --data chats.jsonl --seq-len 64 --calibration-tokens 512 --eval-windows 2"
WITH_INPUT = {
    "data": "data chats.jsonl --model config",
    "data --all": "data chats.jsonl --model config --all",
    "train --dry-run": _DRY_RUN,
    "train --dry-run --export gguf": f"{_DRY_RUN} --export gguf",
    "train --dry-run --finetune": f"{_DRY_RUN} --finetune --data chats.jsonl",
    "train": f"train {_READING} --mix 0 --steps 2 --weights int4g32 --output run",
    "export": "export run --output packed",
    "verify": "verify packed",
    "eval": "eval run",
    "chat": "chat run --max-tokens 8",
    "compare": f"compare {_READING} --formats int4g32,nvfp4",
    "calibrate": f"calibrate budget {_READING}",
    "sweep": f"sweep {_READING} --mix 0 --steps 2 --plans int4g32 --seeds 1 --stages train",
    "classify": "classify --float-epochs 1 --epochs 1 --image-size {image_size} --output images",
}
NEED_A_RUN = {"export", "verify", "eval", "chat"}


def write_inputs(folder: Path, size: str) -> None:
    """Write a model with weights, one without, and the chats."""
    width, blocks, chats = SIZES[size]
    tokenizer = AutoTokenizer.from_pretrained(f"{MODEL}-Instruct")
    config = AutoConfig.from_pretrained(f"{MODEL}-Instruct")
    if size == "large":
        config.update(CONFIG_OF_70B)
    config.save_pretrained(folder / "config")
    tokenizer.save_pretrained(folder / "config")

    texts = list(topics.values())
    tokenizer.train_new_from_iterator(texts[:8], VOCABULARY).save_pretrained(folder / "model")
    small_config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=blocks,
        num_attention_heads=width // 32,
    )
    AutoModelForCausalLM.from_config(small_config).save_pretrained(folder / "model")

    lines = [line for text in texts for line in text.splitlines() if len(line.split()) > 8]
    with (folder / "chats.jsonl").open("w") as file:
        for number in range(chats):
            question = {"role": "user", "content": f"Line {number}?"}
            answer = {"role": "assistant", "content": lines[number % len(lines)]}
            file.write(json.dumps({"messages": [question, answer]}) + "\n")


def cpu_seconds(line: str, folder: Path) -> float:
    """Run `qat` with these words, and return the CPU time of all its processes."""
    environment = os.environ | {"OMP_NUM_THREADS": "1", "QAT_CACHE": str(folder / "cache")}
    words = [sys.executable, "-m", "qat", *shlex.split(line)]
    before = os.times()
    process = subprocess.run(
        words, cwd=folder, env=environment, input="Hello\n", capture_output=True, text=True
    )
    after = os.times()
    if process.returncode and line != WITHOUT_INPUT["a mistyped flag"]:
        raise SystemExit(f"qat {line} failed:\n{process.stderr}")
    seconds = after.children_user + after.children_system
    return seconds - before.children_user - before.children_system


def main() -> None:
    names = [*WITHOUT_INPUT, *WITH_INPUT]
    assert set(COMMANDS) <= set(names)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="COMMAND")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    args = parser.parse_args()
    chosen = set(args.only)
    if chosen & NEED_A_RUN:
        chosen |= {"train", "export"}

    rows = {name: [name] for name in names if name in chosen}
    for size in args.sizes:
        with tempfile.TemporaryDirectory() as temporary:
            folder = Path(temporary)
            write_inputs(folder, size)
            for name, row in rows.items():
                line = (WITHOUT_INPUT | WITH_INPUT)[name].format(image_size=SIZES[size][0] // 8)
                if name in WITHOUT_INPUT and len(row) > 1:
                    row.append("-")
                else:
                    row.append(f"{cpu_seconds(line, folder):.2f}")
                print(name, size, row[-1], file=sys.stderr)
    print(table(["CPU seconds", *args.sizes], list(rows.values())))


if __name__ == "__main__":
    main()
