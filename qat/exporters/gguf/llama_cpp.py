"""Running a GGUF file in the llama.cpp that is installed."""

import json
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

import gguf
import torch
from torch import Tensor

# With larger batches, builds with BLAS multiply dequantized weights, which generation never does.
_MICRO_BATCH = 16


def is_installed() -> bool:
    return all(map(shutil.which, ("llama-results", "llama-tokenize")))


def tokens(path: Path, text: str) -> list[int]:
    """Tokenize a text that may hold special tokens, and add those that the file asks for."""
    printed = run("llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", stdin=text)
    ids: list[int] = json.loads(printed.splitlines()[-1])
    return ids


def logits(path: Path, text: str) -> tuple[Tensor, Tensor]:
    """Return llama.cpp's tokens of a plain text, and the logits from its quantized kernels."""
    # Each byte is at most a token, and special tokens may stand around them.
    most_tokens = len(text.encode()) + 8
    with tempfile.TemporaryDirectory() as folder:
        prompt = Path(folder, "prompt.txt")
        results = Path(folder, "results.gguf")
        prompt.write_bytes(text.encode())
        options = {
            "-m": path,
            "--binary-file": prompt,
            "-o": results,
            "-c": min(most_tokens, 2 * len(tokens(path, text)) + 64),
            "-b": most_tokens,
            "-ub": _MICRO_BATCH,
            "-t": torch.get_num_threads(),
        }
        arguments = [word for option in options.items() for word in option]
        run("llama-results", *arguments, "--no-escape")
        outputs = {t.name: torch.tensor(t.data) for t in gguf.GGUFReader(results).tensors}
    ids = outputs["tokens"].long()
    return ids, outputs["logits"].view(len(ids), -1)


def run(program: str, *arguments: object, stdin: str = "") -> str:
    """Run one of llama.cpp's programs, and return what it prints. A failure is a ValueError."""
    if shutil.which(program) is None:
        raise ValueError(f"llama.cpp's {program} is not on the PATH")
    # These variables hold the user's defaults for its flags.
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LLAMA_ARG_")}
    command = [program, *map(str, arguments)]
    process = subprocess.run(command, input=stdin.encode(), capture_output=True, env=environment)
    if process.returncode:
        raise ValueError(f"{program} failed: {_reason(process.stderr.decode(errors='replace'))}")
    return process.stdout.decode(errors="replace")


def _reason(log: str) -> str:
    """Pick the line of a failed program's log that is likeliest to say why."""
    lines = log.strip().splitlines() or ["it gave no reason"]
    for line in lines:
        if re.search("error|failed", line, re.IGNORECASE):
            return line.strip()
    return lines[-1].strip()
