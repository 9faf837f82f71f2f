"""Reads and changes a model that somebody else has sharded with FSDP2.

On such a model, every process must make the same calls in the same order. Each function also takes
a model or a tensor that is not sharded.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from qat.qtypes.sharding import is_sharded

T = TypeVar("T")

_WRAPPED = "_checkpoint_wrapped_module"  # the child of torch's wrappers for checkpointing
_LONGEST_WAIT = timedelta(days=7)


def is_fsdp(model: nn.Module) -> bool:
    """Return whether FSDP2 manages any part of `model`."""
    return any(is_fsdp_module(module) for module in model.modules())


def is_fsdp_module(module: object) -> bool:
    """Return whether `fully_shard` was called on this very module, without importing FSDP2."""
    return hasattr(type(module), "set_requires_gradient_sync")


def state_name(name: str) -> str:
    """Return a tensor's name without the wrappers for checkpointing, as state dicts have it."""
    return name.replace(f"{_WRAPPED}.", "")


def compute_device(model: nn.Module) -> torch.device:
    """Return where the model runs. With CPU offloading, that is not where its shards are."""
    parameter: Any = next(model.parameters())
    if is_sharded(parameter):
        return torch.empty(0, device=parameter.device_mesh.device_type).device
    return parameter.device


def gathered(tensor: Any) -> Tensor:
    """Return all the values of a tensor, in every process."""
    if is_sharded(tensor):
        return tensor.to(tensor.device_mesh.device_type).full_tensor()
    return tensor


@torch.no_grad()
def assign(parameter: Any, values: Tensor) -> None:
    """Copy `values`, which every process has whole, into a parameter."""
    if not is_sharded(parameter):
        parameter.copy_(values)
        return
    from torch.distributed.tensor import distribute_tensor

    mesh = parameter.device_mesh
    shard = distribute_tensor(values.detach(), mesh, parameter.placements, src_data_rank=None)
    parameter.to_local().copy_(shard.to_local())


def is_rank_zero() -> bool:
    """Return whether this is the first process of the group, or the only one."""
    return not dist.is_initialized() or dist.get_rank() == 0


def on_rank_zero(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 while the others wait. All get its result, or all raise."""
    group = _patient_group(dist.group.WORLD)
    outcome: list[Any] = [None, "it was interrupted"]
    try:
        if is_rank_zero():
            outcome = [work(), None]
    except Exception as error:
        outcome = [None, str(error)]
        raise
    finally:
        dist.broadcast_object_list(outcome, src=0, group=group)
    result, failure = outcome
    if failure is not None:
        raise ValueError(f"rank 0 has failed: {failure}")
    return result


@cache
def _patient_group(world: object) -> Any:
    """Return a group on the host for this `world`. NCCL's would end a process that waits long."""
    return dist.new_group(backend="gloo", timeout=_LONGEST_WAIT)


@contextmanager
def without_wrappers(model: nn.Module) -> Iterator[None]:
    """Give each module its own class and name until leaving. Its parameters are then its shards.

    FSDP2 gives a module a subclass, and activation checkpointing puts a wrapper around it. The
    model cannot run meanwhile, but its layers may be swapped for others that share their tables.
    """
    if not is_fsdp(model):
        yield
        return
    for module in model.modules():
        if is_fsdp_module(module):
            module.reshard()  # type: ignore[operator]
    with _without_checkpointing(model), _without_fsdp_classes(model):
        yield


@contextmanager
def _without_checkpointing(model: nn.Module) -> Iterator[None]:
    wrappers = {}
    for name, module in model.named_modules():
        if _WRAPPED in module._modules and _WRAPPED not in name:
            wrappers[name] = module
    for name, module in wrappers.items():
        while _WRAPPED in module._modules:  # Offloading adds a second wrapper.
            module = module.get_submodule(_WRAPPED)
        model.set_submodule(name, module)
    try:
        yield
    finally:
        for name, wrapper in wrappers.items():
            model.set_submodule(name, wrapper)


@contextmanager
def _without_fsdp_classes(model: nn.Module) -> Iterator[None]:
    sharded = {name: module for name, module in model.named_modules() if is_fsdp_module(module)}
    classes = {name: type(module) for name, module in sharded.items()}
    for module in sharded.values():
        module.__class__ = type(module).__bases__[1]
    try:
        yield
    finally:
        for name, module in sharded.items():
            successor = model.get_submodule(name)
            if successor is not module:  # FSDP2 knows the old object, so that becomes the new one.
                vars(module).update(vars(successor))
                model.set_submodule(name, module)
            module.__class__ = _fsdp_class(classes[name], type(successor))


def _fsdp_class(old: type, own: type) -> Any:
    """Return the class that FSDP2 would give a module of the class `own`, which had `old`."""
    mixin, old_own = old.__bases__
    if own is old_own:
        return old
    return type(f"FSDP{own.__name__}", (mixin, own), {"__deepcopy__": vars(old)["__deepcopy__"]})
