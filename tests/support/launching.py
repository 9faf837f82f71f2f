"""Real processes over gloo on 127.0.0.1.

They fork from a server that has done the imports, which would otherwise take most of the time.
"""

import multiprocessing
import os
import socket

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        *("qat.runs.run", "accelerate", "torch._dynamo", "torch.distributed.fsdp"),
        *("transformers.models.llama.modeling_llama", "transformers.models.auto.tokenization_auto"),
    ]
)


def start(count, function, *arguments, **environment):
    """`function` must live in a module of this folder, so that the processes can import it."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    environment |= {name: os.environ[name] for name in ("QAT_CACHE", "HF_HUB_OFFLINE")}
    if count > 1:
        environment |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": count}
        environment |= {"LOCAL_WORLD_SIZE": count, "ACCELERATE_USE_CPU": "true"}
    processes = [
        _CONTEXT.Process(
            target=_enter, args=(rank, count, environment, function, arguments), daemon=True
        )
        for rank in range(count)
    ]
    for process in processes:
        process.start()
    return processes


def finish(processes, seconds=120):
    """The exit statuses. A process that hangs is ended, and has None."""
    for process in processes:
        process.join(seconds)
    statuses = [process.exitcode for process in processes]
    for process in processes:
        process.kill()
    return statuses


def run(count, function, *arguments, **environment):
    assert finish(start(count, function, *arguments, **environment)) == [0] * count


def _enter(rank, count, environment, function, arguments):
    import torch

    ranks = {"RANK": rank, "LOCAL_RANK": rank} if count > 1 else {}
    os.environ.update({k: str(v) for k, v in (environment | ranks).items()}, OMP_NUM_THREADS="1")
    torch.set_num_threads(1)
    raise SystemExit(function(*arguments))
