"""Hands a job to vLLM, in a process of its own, whose end gives all of the GPU back."""

import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from qat.data.generation import Job, Request, Tokens

_SCRIPT = Path(__file__).with_name("vllm_sampler.py")
# With these, vLLM would take itself for one of the run's ranks.
_LAUNCHER_VARIABLES = (
    "RANK",
    "LOCAL_RANK",
    "WORLD_SIZE",
    "LOCAL_WORLD_SIZE",
    "GROUP_",
    "ROLE_",
    "MASTER_",
    "TORCHELASTIC_",
)


class VllmFailed(Exception):
    """vLLM could not sample a job, or gave rows that do not fit it."""


def vllm_python() -> str | None:
    """Return the interpreter that has vLLM: ours, or that beside its command."""
    if importlib.util.find_spec("vllm") is not None:
        return sys.executable
    command = shutil.which("vllm")
    if command is None:
        return None
    return shutil.which("python", path=Path(command).resolve().parent)


def vllm_environment() -> dict[str, str]:
    """Ask for one process that reports to nobody, fetches nothing, and listens on the loopback."""
    environment = {}
    if sys.platform == "linux":
        environment["GLOO_SOCKET_IFNAME"] = "lo"
    for name, value in os.environ.items():
        if not name.startswith(_LAUNCHER_VARIABLES):
            environment[name] = value
    return environment | {
        "VLLM_HOST_IP": "127.0.0.1",
        "VLLM_NO_USAGE_STATS": "1",
        "HF_HUB_OFFLINE": "1",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",
    }


@dataclass(frozen=True)
class Vllm:
    """vLLM with one checkpoint, on one device."""

    python: str
    folder: Path
    logits: int
    """The model has so many, of which the tokenizer may know fewer."""
    device: torch.device
    dtype: torch.dtype
    memory: int
    trust_remote_code: bool

    def generate(self, job: Job) -> list[Tokens]:
        """Return the row of each request, with its prompt."""
        with tempfile.TemporaryDirectory() as folder:
            request_file = Path(folder, "request.json")
            rows_file = Path(folder, "rows.jsonl")
            request_file.write_text(json.dumps(self._request(job)))
            process = subprocess.run(
                [self.python, "-P", _SCRIPT, request_file, rows_file],
                env=self._environment(),
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
            )
            if process.returncode:
                last_line = process.stdout.strip().rpartition("\n")[2]
                raise VllmFailed(last_line or f"it ended with status {process.returncode}")
            with rows_file.open() as lines:
                written = [np.array(json.loads(line), np.int32) for line in lines]
        if len(written) != len(job.requests):
            raise VllmFailed(f"it gave {len(written)} rows for {len(job.requests)} prompts")
        pairs = zip(job.requests, written, strict=True)
        return [_checked_row(job, request, tokens) for request, tokens in pairs]

    def _request(self, job: Job) -> dict[str, object]:
        rows = []
        for request in job.requests:
            (seed,) = np.random.SeedSequence([job.seed, request.number]).generate_state(1)
            rows.append(request._asdict() | {"seed": int(seed)})
        return {
            "model": str(self.folder),
            "dtype": str(self.dtype).removeprefix("torch."),
            "memory_share": self._memory_share(),
            "trust_remote_code": self.trust_remote_code,
            "special_ids": list(job.special_ids),
            "unknown_ids": list(range(job.vocabulary, self.logits)),
            "end_ids": list(job.end_ids),
            "rows": rows,
        }

    def _memory_share(self) -> float:
        """Return the share of all the device's memory that vLLM may take."""
        if self.device.type != "cuda":
            return 0.5
        free, total = torch.cuda.mem_get_info(self.device)
        return 0.9 * min(free, self.memory) / total

    def _environment(self) -> dict[str, str]:
        environment = vllm_environment()
        if self.device.type == "cuda":
            gpu = str(self.device.index)
            if "CUDA_VISIBLE_DEVICES" in environment:
                gpu = environment["CUDA_VISIBLE_DEVICES"].split(",")[self.device.index]
            environment["CUDA_VISIBLE_DEVICES"] = gpu
        return environment


def _checked_row(job: Job, request: Request, written: Tokens) -> Tokens:
    row = np.concatenate((request.prompt, written)).astype(np.int32)
    has_ended = len(written) > 0 and written[-1] in job.end_ids
    if len(row) > request.length or (len(row) < request.length and not has_ended):
        raise VllmFailed(f"it gave a row of {len(row)} tokens in place of {request.length}")
    return row
