"""The peak memory of each process while SmolLM2-135M trains under each parallel mode, on Linux.

    python scripts/benchmarks/scaling.py wiki.valid.raw

Private memory is counted. Files that are mapped are not: processes share them, and the system
drops their pages when it needs the room.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from common import status_megabytes

FLAGS = (
    "--stages=train --steps=3 --seq-len=64 --batch-size=2 --eval-windows=1 --calibration-tokens=64"
)


def measure(mode: str, text: str, folder: str) -> None:
    command = [sys.executable, "-m", "qat", "train", *FLAGS.split(), f"--data={text}"]
    command += [f"--parallel={mode}", f"--output={folder}"]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "29517", "GLOO_SOCKET_IFNAME": "lo"}
    shared |= {"WORLD_SIZE": "2", "LOCAL_WORLD_SIZE": "2", "OMP_NUM_THREADS": "1"}
    # Freed memory goes back to the system at once, so that the peak is what was in use.
    shared["GLIBC_TUNABLES"] = "glibc.malloc.mmap_threshold=131072"
    processes = [
        subprocess.Popen(command, env=os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank})
        for rank in "01"
    ]
    peaks = [0.0, 0.0]
    while running := [(i, p) for i, p in enumerate(processes) if p.poll() is None]:
        for index, process in running:
            peaks[index] = max(peaks[index], status_megabytes("RssAnon", process.pid))
        time.sleep(0.02)
    losses = json.loads(Path(folder, "metrics.json").read_text())["losses"]
    print(f"RESULT {mode:6} {peaks[0]:5.0f} MB and {peaks[1]:5.0f} MB  losses {losses}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--modes", nargs="+", default=["ddp", "fsdp", "shard"])
    args = parser.parse_args()
    for name in args.modes:
        with tempfile.TemporaryDirectory() as scratch:
            measure(name, args.text, scratch)
