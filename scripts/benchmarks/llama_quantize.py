"""Our GGUF files against `llama-quantize`'s with an importance matrix, as llama.cpp measures both.

    python scripts/benchmarks/llama_quantize.py wiki.valid.raw wiki.test.raw --work DIR [flags]

llama.cpp must be on the PATH. Other flags go to `qat train`. The code is Python's own library. What
DIR holds already is not made again.
"""

import argparse
import re
import sysconfig
from pathlib import Path

import torch
from common import MODEL, float_model, windows
from transformers import AutoTokenizer

import qat
from qat.exporters.gguf.exporter import Gguf
from qat.exporters.gguf.llama_cpp import run

GPT2 = "openai-community/gpt2"
ROWS = [f"{MODEL}:{mix}" for mix in ("iq4_nl", "q4_k_m")]
ROWS += [f"{GPT2}:{mix}" for mix in ("q4_k_m", "q3_k_m", "q2_k")]
LENGTH = 512


def excerpts(path: str | Path, count: int, model: str, output: Path) -> Path:
    """Write evenly spread windows and a spare one, since llama.cpp reads a file from its start."""
    rows = windows(str(path), LENGTH, count, model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [tokenizer.decode(row[0], clean_up_tokenization_spaces=False) for row in rows]
    output.write_text("".join([*texts, texts[0]]), encoding="utf-8")
    return output


def run_on_text(program: str, file: Path, text: Path, count: int, *flags: object) -> str:
    """Run one of llama.cpp's programs on `count` windows of a text, and return its output."""
    sizes = ["-c", LENGTH, "-b", LENGTH, "--chunks", count, "-t", torch.get_num_threads()]
    return run(program, "-m", file, "-f", text, "--no-escape", *sizes, *flags)


def set_up(model: str, folder: Path, args: argparse.Namespace) -> None:
    """Write the float file, its logits on both texts, and the importance matrix."""
    folder.mkdir(parents=True, exist_ok=True)
    source = folder / "float.gguf"
    Gguf().write(float_model(model), source, AutoTokenizer.from_pretrained(model))
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py"))
    (folder / "library.txt").write_bytes(b"".join(file.read_bytes() for file in library))
    for name, path in (("wiki", args.test), ("code", folder / "library.txt")):
        text = excerpts(path, args.windows, model, folder / f"{name}.txt")
        logits = text.with_suffix(".logits")
        run_on_text("llama-perplexity", source, text, args.windows, "--kl-divergence-base", logits)
    text = excerpts(args.train, args.importance_windows, model, folder / "train.txt")
    matrix = folder / "importance.gguf"
    run_on_text("llama-imatrix", source, text, args.importance_windows, "-o", matrix, "--no-ppl")


def kl(file: Path, text: Path, count: int) -> float:
    """Return a file's KL to the float one on a text. The program's output is kept for next time."""
    log = file.with_suffix(f".{text.stem}.log")
    if not log.exists():
        flags = ["--kl-divergence-base", text.with_suffix(".logits"), "--kl-divergence", "-ub", 16]
        log.write_text(run_on_text("llama-perplexity", file, text, count, *flags))
    return float(re.findall(r"Mean\s+KLD\s*:\s*([\d.]+)", log.read_text())[0])


def quantize_with_llama_cpp(folder: Path, mix: str) -> Path:
    file = folder / f"{mix}.gguf"
    if not file.exists():
        matrix = folder / "importance.gguf"
        source = folder / "float.gguf"
        run("llama-quantize", "--imatrix", matrix, source, file, mix, torch.get_num_threads())
    return file


def quantize_with_qat(model: str, mix: str, text: str, output: Path, flags: list[str]) -> Path:
    file = output / "model.gguf"
    command = ["train", "--model", model, "--data", text, "--plan", mix]
    command += ["--export", "gguf", "--output", str(output), "--resume", *flags]
    if not file.exists() and qat.main(command) != 0:
        raise SystemExit(1)
    return file


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("train")
    parser.add_argument("test")
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--rows", nargs="*", default=ROWS, help="each as MODEL:MIX")
    parser.add_argument("--windows", type=int, default=8)
    parser.add_argument("--importance-windows", type=int, default=32)
    parser.add_argument("--label", default="qat", help="names our runs in DIR")
    parser.add_argument("--only-theirs", action="store_true")
    args, flags = parser.parse_known_args()
    for row in args.rows:
        model, _, mix = row.rpartition(":")
        folder = args.work / Path(model).name
        if not (folder / "importance.gguf").exists():
            set_up(model, folder, args)
        files = {"llama-quantize": quantize_with_llama_cpp(folder, mix)}
        if not args.only_theirs:
            output = folder / f"{mix}-{args.label}"
            files[args.label] = quantize_with_qat(model, mix, args.train, output, flags)
        for maker, file in files.items():
            wiki = kl(file, folder / "wiki.txt", args.windows)
            code = kl(file, folder / "code.txt", args.windows)
            print(
                f"{folder.name:14} {mix:7} {maker:15} {file.stat().st_size / 1e6:6.2f} MB  "
                f"KL {wiki:.4f} on WikiText, {code:.4f} on code",
                flush=True,
            )


if __name__ == "__main__":
    main()
