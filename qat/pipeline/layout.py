"""Deciding, once, what of a run stays on its device."""

from dataclasses import dataclass

import torch

from qat.utils.scratch import spare_host_memory

GPU_CONTEXT_BYTES = 600_000_000
"""What CUDA takes for itself, which no allocator of torch's sees."""

# A CPU reads mapped files almost as fast as its own memory, and the system can take their pages
# back. So there only small work is held, and the memory of a run does not grow with its size.
_MODEL_ON_CPU = 2**30
_ALL_ACTIVATIONS_ON_CPU = 2**31
_ACTIVATIONS_ON_CPU = 2**28
_CHANGES_ON_CPU = 2**25
# The allocator's pools are never used to the last byte.
_USABLE = 0.8


@dataclass(frozen=True)
class Footprint:
    """What a run's stages before training need, in bytes."""

    parameters: int
    """The number of the model's parameters."""
    source: int
    """The weights in the checkpoint's dtype, and those of any other teacher."""
    changes: int
    """What the stages make of them."""
    activations: int
    working: int
    """The most that a stage takes when all of the above is streamed."""


@dataclass(frozen=True)
class Layout:
    """How a device's memory is shared out, in bytes. It is the same in every process."""

    memory: int
    is_resident: bool
    """Whether the model stays on the device, with what the stages make of it."""
    uploads: int
    """For weights that need not be sent again."""
    activations: int
    host_changes: int
    """Host memory for the changed weights of a streamed model, and for the snapshot."""
    host_activations: int


def can_hold(device: torch.device, memory: int, nbytes: int) -> bool:
    """Return whether weights of this size fit the device, and leave room to generate."""
    if device.type == "cpu":
        return nbytes <= _USABLE * memory
    return nbytes <= 0.75 * (memory - GPU_CONTEXT_BYTES)


def upcasts_whole(device: torch.device, memory: int, nbytes: int, held: int) -> bool:
    """Return whether copies of this size fit beside the `held` weights that they are made from."""
    if device.type == "cpu":
        return nbytes <= min(memory // 4, _MODEL_ON_CPU)
    return nbytes + held <= _USABLE * (memory - GPU_CONTEXT_BYTES)


def least_activation_bytes(device: torch.device, memory: int) -> int:
    """Return the room for activations that `Footprint.working` includes."""
    if device.type == "cpu":
        return min(memory // 32, _ACTIVATIONS_ON_CPU)
    return memory // 32


def choose_layout(device: torch.device, memory: int, footprint: Footprint) -> Layout:
    """Keep the model on the device if it fits beside the work, and stream it otherwise."""
    spare = int(_USABLE * max(memory - footprint.working, 0))
    activations = least_activation_bytes(device, memory)
    if device.type == "cpu":
        is_small = upcasts_whole(device, memory, 4 * footprint.parameters, 0)
        is_resident = is_small and footprint.changes <= spare
        room = min(spare - footprint.changes, _ALL_ACTIVATIONS_ON_CPU)
        if is_resident and footprint.activations <= room:
            activations = max(activations, room)
        return Layout(memory, is_resident, 0, activations, _CHANGES_ON_CPU, 0)

    host = spare_host_memory()
    weights = footprint.source + footprint.changes
    if weights <= spare:
        return Layout(memory, True, weights, activations + spare - weights, 2 * host, host)
    # A stage reads each activation many times, and each weight once.
    more = min(footprint.activations, spare)
    return Layout(memory, False, spare - more, activations + more, 2 * host, host)


def layout_for_reading(device: torch.device, memory: int) -> Layout:
    """Return a layout for commands that only run models, which stay where they fit."""
    activations = least_activation_bytes(device, memory)
    if device.type == "cpu":
        return Layout(memory, False, 0, activations, _CHANGES_ON_CPU, 0)
    host = spare_host_memory()
    return Layout(memory, False, memory // 2, activations, host, host)


def held_bytes(device: torch.device, layout: Layout, footprint: Footprint) -> int:
    """Return what stays on the device beyond `footprint.working`."""
    least = least_activation_bytes(device, layout.memory)
    activations = max(min(footprint.activations, layout.activations) - least, 0)
    if not layout.is_resident:
        return activations + min(layout.uploads, footprint.source)
    if device.type == "cpu":  # The source stays mapped.
        return activations + footprint.changes
    return activations + footprint.source + footprint.changes
