"""The time and the peak memory of `qat export` to each target, at two sizes ten times apart.

    python scripts/benchmarks/export_costs.py

The models are random Llamas in bf16, rounded to nearest and saved. Each export runs in a process
of its own, which is forked once the libraries are imported. Its time is CPU time, and its memory is
the most that it adds to the heap: files that are only mapped do not count. This needs Linux.
"""

import argparse
import multiprocessing
import os
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

import torch
from common import MODEL, status_megabytes
from transformers import AutoModelForCausalLM, AutoTokenizer, LlamaConfig

import qat
from qat.exporters import EXPORTERS
from qat.exporters.exporting import exporter_for
from qat.utils.tables import table

SIZES = {"small": (384, 1), "large": (768, 3)}
"""The width and the number of blocks."""
VOCABULARY = 512


def save_models(folder: Path, width: int, blocks: int) -> int:
    """Save a model in a format for GGUF and in one for the others, and count its weights."""
    texts = list(topics.values())[:8]
    tokenizer = AutoTokenizer.from_pretrained(MODEL).train_new_from_iterator(texts, VOCABULARY)
    config = LlamaConfig(
        vocab_size=VOCABULARY,
        hidden_size=width,
        intermediate_size=3 * width,
        num_hidden_layers=blocks,
        num_attention_heads=width // 64,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for weights in ("int4g32", "q4_0"):
        qat.prepare(model, qat.LayerSpec(weights))
        qat.save(model, folder / weights, tokenizer=tokenizer)
    return int(model.num_parameters())


def measure(folder: Path, target: str) -> tuple[float, float]:
    """Return the CPU seconds and the added megabytes of one export."""
    saved = folder / ("q4_0" if target == "gguf" else "int4g32")
    words = ["export", str(saved), f"--format={target}", f"--output={folder / target}"]
    process = multiprocessing.get_context("fork").Process(target=qat.main, args=(words,))
    before = os.times()
    start = peak = status_megabytes("RssAnon")
    process.start()
    assert process.pid is not None
    while process.is_alive():
        peak = max(peak, status_megabytes("RssAnon", process.pid))
        time.sleep(0.02)
    if not (folder / target).exists():
        raise SystemExit(f"the export to {target} failed")
    after = os.times()
    seconds = after.children_user + after.children_system
    return seconds - before.children_user - before.children_system, peak - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="+", choices=EXPORTERS.names, default=EXPORTERS.names)
    args = parser.parse_args()
    torch.set_num_threads(1)  # A pool of threads does not survive a fork.
    rows = {target: [target] for target in args.only}
    header = ["Target"]
    for target in args.only:
        exporter_for(target)  # This imports its libraries.
    for width, blocks in SIZES.values():
        with tempfile.TemporaryDirectory() as name:
            # A heap that has held a model would hide what an export takes.
            with multiprocessing.get_context("fork").Pool(1) as pool:
                weights = pool.apply(save_models, (Path(name), width, blocks))
            header += [f"Seconds, {weights / 1e6:.1f}M weights", "Peak MiB"]
            for target, row in rows.items():
                seconds, megabytes = measure(Path(name), target)
                row += [f"{seconds:.1f}", f"{megabytes:.0f}"]
    print(table(header, list(rows.values())))


if __name__ == "__main__":
    main()
