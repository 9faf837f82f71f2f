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
_QUANTIZED_KERNELS = "-ub", 16


def is_installed() -> bool:
    return all(map(shutil.which, ("llama-results", "llama-tokenize")))


def tokens(path: Path, text: str) -> list[int]:
    """With the tokens that the file asks for around a text. Special tokens are recognised."""
    printed = run("llama-tokenize", "-m", path, "--stdin", "--ids", "--no-escape", given=text)
    found: list[int] = json.loads(printed.splitlines()[-1])
    return found


def logits(path: Path, text: str) -> tuple[Tensor, Tensor]:
    """llama.cpp's tokens of a plain text, and the logits that its quantized kernels give each."""
    # Each byte is at most a token, and special tokens may stand around them.
    room = len(text.encode()) + 8
    with tempfile.TemporaryDirectory() as folder:
        prompt, results = Path(folder, "prompt.txt"), Path(folder, "results.gguf")
        prompt.write_bytes(text.encode())
        sizes = "-c", min(room, 2 * len(tokens(path, text)) + 64), "-b", room, *_QUANTIZED_KERNELS
        files = "-m", path, "--binary-file", prompt, "-o", results
        run("llama-results", *files, *sizes, "-t", torch.get_num_threads(), "--no-escape")
        found = {t.name: torch.tensor(t.data) for t in gguf.GGUFReader(results).tensors}
    ids = found["tokens"].long()
    return ids, found["logits"].view(len(ids), -1)


def run(program: str, *arguments: object, given: str = "") -> str:
    """What one of llama.cpp's programs prints. The user's defaults for its flags are left out."""
    if shutil.which(program) is None:
        raise ValueError(f"llama.cpp's {program} is not on the PATH")
    own = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_ARG_")}
    command = [program, *map(str, arguments)]
    done = subprocess.run(command, input=given.encode(), capture_output=True, env=own)
    if done.returncode:
        lines = done.stderr.decode(errors="replace").strip().splitlines() or ["it gave no reason"]
        telling = (line for line in lines if re.search("error|failed", line, re.IGNORECASE))
        raise ValueError(f"{program} failed: {next(telling, lines[-1]).strip()}")
    return done.stdout.decode(errors="replace")
