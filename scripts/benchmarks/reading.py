"""Time and peak memory of preparing data, at one size and at ten times that, on Linux.

python scripts/benchmarks/reading.py wiki.valid.raw
"""

import argparse
import json
import multiprocessing
import tempfile
import time
from collections import Counter
from pathlib import Path

from common import MODEL, status_megabytes

from qat.data.corpus import Corpus
from qat.data.samples import Interpreter
from qat.data.sources import Source
from qat.data.tokens import pieces_of
from qat.storage.processors import load_processor


def measure(path: Path) -> str:
    """Tokenize a file, and return a line with its time and this process's peak memory."""
    interpreter = Interpreter(load_processor(MODEL))
    start = time.perf_counter()
    corpus = Corpus(pieces_of(Source(str(path)), interpreter, Counter()), 512)
    seconds = time.perf_counter() - start
    peak = status_megabytes("VmHWM")
    return f"{path.name:10} {corpus.tokens:10,} tokens  {seconds:5.1f} s  peak {peak:4.0f} MB"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    args = parser.parse_args()
    text = Path(args.text).read_text(encoding="utf-8")
    rows = "".join(json.dumps({"text": line}) + "\n" for line in text.splitlines() if line.strip())
    # Each file gets a new process, since a process's peak memory never falls.
    pool = multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1)
    with tempfile.TemporaryDirectory() as folder, pool:
        for suffix, contents in (("txt", text), ("jsonl", rows)):
            for copies in (1, 10):
                file = Path(folder, f"{copies}x.{suffix}")
                file.write_text(contents * copies, encoding="utf-8")
                print(pool.apply(measure, (file,)), flush=True)


if __name__ == "__main__":
    main()
