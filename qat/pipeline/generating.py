"""The room that a device has for the rows that a float model samples."""

import torch

from qat.data.generation import Capacity
from qat.pipeline.layout import GPU_CONTEXT_BYTES, can_hold, upcasts_whole
from qat.structure.sizes import Sizes
from qat.utils.devices import sampling_dtype

# By so many rows a CPU is bound by its arithmetic, so more would only take memory.
_ROWS_ON_CPU = 128
# A CPU shares its memory with all else that runs, and a GPU's allocator leaves gaps.
_SHARE_ON_CPU = 0.25
_SHARE_ON_GPU = 0.8


def sampling_capacity(
    device: torch.device, memory: int, sizes: Sizes, stored: torch.dtype
) -> Capacity:
    """Return what a batch may take beside a model whose checkpoint has the dtype `stored`."""
    dtype = sampling_dtype(device)
    weights = stored.itemsize * sizes.total
    is_held = can_hold(device, memory, weights)
    if not is_held:
        weights = stored.itemsize * (sizes.outside + 2 * sizes.block)
    if dtype != stored:
        copied = sizes.outside + sizes.block
        if upcasts_whole(device, memory, dtype.itemsize * sizes.total, 0):
            copied = sizes.total
        weights += dtype.itemsize * copied

    if device.type != "cpu":
        return Capacity(int(_SHARE_ON_GPU * max(memory - GPU_CONTEXT_BYTES - weights, 0)))
    room = int(_SHARE_ON_CPU * max(memory - weights, 0))
    if is_held:
        return Capacity(room, _ROWS_ON_CPU)
    return Capacity(room)  # Each call reads the model from its files, so fewer calls are better.
