"""Working with a model that is larger than the memory of a process or of its device."""

import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils._pytree import tree_map_only

from qat.conversion.modes import quantizers
from qat.sequential.inputs import on_device
from qat.structure.stacks import stack_of


def spill(model: nn.Module, folder: Path) -> None:
    """Move the parameters, as fp32, to a nameless file, which the system pages in and out."""
    parameters = [p for p in model.parameters() if p.numel()]
    sizes = [-(-p.numel() // 16) * 16 for p in parameters]  # aligned as torch would allocate them
    with tempfile.TemporaryFile(dir=folder) as file:
        for start in range(0, sum(sizes), 2**20):  # a full disk must fail here, not at a page fault
            file.write(bytes(4 * min(2**20, sum(sizes) - start)))
        file.flush()
        mapped = np.memmap(file, np.float32, "r+")
    for parameter, part in zip(parameters, np.split(mapped, np.cumsum(sizes)), strict=False):
        room = torch.from_numpy(part[: parameter.numel()]).view(parameter.shape)
        parameter.data = room.copy_(parameter.data)
    model.float()


@contextmanager
def streaming(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Runs each block on `device`, moving it there for the length of its call."""
    visit = ExitStack()

    def arrive(block: nn.Module, args: Any, kwargs: Any) -> Any:
        visit.enter_context(on_device(block, device))
        return tree_map_only(torch.Tensor, lambda t: t.to(device), (args, kwargs))

    def leave(block: nn.Module, args: Any, output: Any) -> Any:
        visit.close()
        for quantizer in quantizers(block):
            quantizer.cache.clear()
        return tree_map_only(torch.Tensor, lambda t: t.cpu(), output)

    with ExitStack() as hooks:
        for block in stack_of(model):
            hooks.enter_context(block.register_forward_pre_hook(arrive, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(leave, always_call=True))
        yield
