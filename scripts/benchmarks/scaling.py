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

RANKS = 2
ENVIRONMENT = {
    "MASTER_ADDR": "127.0.0.1",
    "MASTER_PORT": "29517",
    "GLOO_SOCKET_IFNAME": "lo",
    "WORLD_SIZE": str(RANKS),
    "LOCAL_WORLD_SIZE": str(RANKS),
    "OMP_NUM_THREADS": "1",
    # Freed memory goes back to the system at once, so that the peak is what was in use.
    "GLIBC_TUNABLES": "glibc.malloc.mmap_threshold=131072",
}


def measure(mode: str, text: str, folder: str) -> None:
    """Train under one mode, and print each rank's peak memory and the losses."""
    command = [sys.executable, "-m", "qat", "train", *FLAGS.split(), f"--data={text}"]
    command += [f"--parallel={mode}", f"--output={folder}"]
    processes = []
    for rank in range(RANKS):
        environment = os.environ | ENVIRONMENT | {"RANK": str(rank), "LOCAL_RANK": str(rank)}
        processes.append(subprocess.Popen(command, env=environment))

    peaks = [0.0] * RANKS
    while any(process.poll() is None for process in processes):
        for rank, process in enumerate(processes):
            if process.poll() is None:
                peaks[rank] = max(peaks[rank], status_megabytes("RssAnon", process.pid))
        time.sleep(0.02)
    losses = json.loads(Path(folder, "metrics.json").read_text())["losses"]
    print(f"RESULT {mode:6} {peaks[0]:5.0f} MB and {peaks[1]:5.0f} MB  losses {losses}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text")
    parser.add_argument("--modes", nargs="+", default=["ddp", "fsdp", "shard"])
    args = parser.parse_args()
    for mode in args.modes:
        with tempfile.TemporaryDirectory() as folder:
            measure(mode, args.text, folder)


if __name__ == "__main__":
    main()
