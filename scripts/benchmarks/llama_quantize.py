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
    """Evenly spread windows, since llama.cpp reads from the start. One more is there to spare."""
    rows = windows(str(path), LENGTH, count, model)
    tokenizer = AutoTokenizer.from_pretrained(model)
    texts = [tokenizer.decode(row[0], clean_up_tokenization_spaces=False) for row in rows]
    output.write_text("".join([*texts, texts[0]]), encoding="utf-8")
    return output


def over(program: str, file: Path, text: Path, count: int, *more: object) -> str:
    sizes = "-c", LENGTH, "-b", LENGTH, "--chunks", count, "-t", torch.get_num_threads()
    return run(program, "-m", file, "-f", text, "--no-escape", *sizes, *more)


def set_up(model: str, folder: Path, args: argparse.Namespace) -> None:
    """The float file, its logits on both texts, and the importance matrix."""
    folder.mkdir(parents=True, exist_ok=True)
    source = folder / "float.gguf"
    Gguf().write(float_model(model), source, AutoTokenizer.from_pretrained(model))
    library = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-h]*.py"))
    (folder / "library.txt").write_bytes(b"".join(file.read_bytes() for file in library))
    for name, path in (("wiki", args.test), ("code", folder / "library.txt")):
        text = excerpts(path, args.windows, model, folder / f"{name}.txt")
        base = "--kl-divergence-base", text.with_suffix(".logits")
        over("llama-perplexity", source, text, args.windows, *base)
    text = excerpts(args.train, args.importance_windows, model, folder / "train.txt")
    output = "-o", folder / "importance.gguf", "--no-ppl"
    over("llama-imatrix", source, text, args.importance_windows, *output)


def kl(file: Path, text: Path, count: int) -> float:
    if not (kept := file.with_suffix(f".{text.stem}.log")).exists():
        base = "--kl-divergence-base", text.with_suffix(".logits"), "--kl-divergence"
        kept.write_text(over("llama-perplexity", file, text, count, *base, "-ub", 16))
    return float(re.findall(r"Mean\s+KLD\s*:\s*([\d.]+)", kept.read_text())[0])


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
    for model, _, mix in (row.rpartition(":") for row in args.rows):
        folder = args.work / Path(model).name
        if not (folder / "importance.gguf").exists():
            set_up(model, folder, args)
        files = {"llama-quantize": folder / f"{mix}.gguf"}
        if not files["llama-quantize"].exists():
            given = "--imatrix", folder / "importance.gguf", folder / "float.gguf"
            run("llama-quantize", *given, files["llama-quantize"], mix, torch.get_num_threads())
        if not args.only_theirs:
            ours = files[args.label] = folder / f"{mix}-{args.label}" / "model.gguf"
            command = ["train", "--model", model, "--data", args.train, "--plan", mix]
            command += ["--export", "gguf", "--output", str(ours.parent), "--resume", *flags]
            if not ours.exists() and qat.main(command):
                raise SystemExit(1)
        for maker, file in files.items():
            wiki, code = (kl(file, folder / f"{n}.txt", args.windows) for n in ("wiki", "code"))
            print(
                f"{folder.name:14} {mix:7} {maker:15} {file.stat().st_size / 1e6:6.2f} MB  "
                f"KL {wiki:.4f} on WikiText, {code:.4f} on code",
                flush=True,
            )


if __name__ == "__main__":
    main()
