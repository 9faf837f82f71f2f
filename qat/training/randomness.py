"""Seeding and restoring torch's global generators, for the CPU and one device.

`torch.manual_seed` would also seed every other device, whose state a run has no reason to touch.
"""

from contextlib import AbstractContextManager

import torch


def seed_generators(seed: int, device: torch.device) -> None:
    """Seed the generators of the CPU and of `device`, which must be the current one of its kind."""
    torch.default_generator.manual_seed(seed)
    if device.type not in ("cpu", "meta"):
        torch.get_device_module(device).manual_seed(seed)


def forked_generators(device: torch.device) -> AbstractContextManager[None]:
    """Return a context that puts the generators of the CPU and of `device` back as they were."""
    if device.type == "cpu":
        return torch.random.fork_rng([], device_type="cpu")
    return torch.random.fork_rng([device], device_type=device.type)
