"""Makes a model that the trainer shards with FSDP2 compute and save as a whole one would."""

from dataclasses import replace
from functools import partial
from typing import Any

import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState
from torch import Tensor, nn

from qat.conversion.fused_head import quantized_head
from qat.conversion.save_pretrained import save_pretrained
from qat.storage.plain_model import unwrapped
from qat.storage.prepared import RANGES
from qat.structure.stacks import head_of, outermost_pretrained
from qat.utils.fsdp import is_fsdp_module, state_name


def will_shard() -> bool:
    """Return whether the trainer that is being made will shard its model with FSDP."""
    return bool(AcceleratorState().distributed_type == DistributedType.FSDP)


def gather_master_weights() -> torch.dtype | None:
    """Keep FSDP2 from casting the weights that it gathers, and return the dtype that it would use.

    A weight that is rounded to 16 bits first may get another code than the export gives it.
    """
    plugin = AcceleratorState().fsdp_plugin
    policy = plugin.mixed_precision_policy
    if policy is None or policy.param_dtype in (None, torch.float32):
        return None
    plugin.mixed_precision_policy = replace(policy, param_dtype=None)
    dtype: torch.dtype = policy.param_dtype
    return dtype


def multiply_in(model: nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    """Run the model under autocast, which Accelerate leaves out for FSDP2."""
    base: Any = outermost_pretrained(model)
    vars(base)["forward"] = torch.autocast(device.type, dtype)(base.forward)


def gather_head_for_fused_loss(model: nn.Module) -> None:
    """Have a quantized head gathered for TRL's loss, which reads its weight and never calls it.

    Call this before the model is sharded, so that the hook comes right after FSDP2's own.
    """
    model.register_forward_pre_hook(_gather_head, prepend=True, with_kwargs=True)


def keep_scales_apart(model: nn.Module) -> None:
    """Leave the frozen scales out of the state dict, and have `save_pretrained` add them.

    A run that resumes loads its checkpoint while it is in float, and FSDP2 refuses further tensors.
    """
    model.register_state_dict_post_hook(_drop_scales)
    model.register_load_state_dict_pre_hook(_keep_scales)
    vars(outermost_pretrained(model))["save_pretrained"] = partial(_save_unwrapped, model)


def scales_of(model: nn.Module) -> dict[str, Tensor]:
    """Return the frozen scales, under the names that a state dict has for them."""
    buffers = model.named_buffers(remove_duplicate=False)
    return {state_name(name): values for name, values in buffers if RANGES.search(name)}


def add_scales(model: nn.Module, options: dict[str, Any]) -> None:
    """Complete the state dict among the `options` of `model.save_pretrained`, if there is one."""
    if options.get("state_dict") is not None:
        options["state_dict"] = options["state_dict"] | scales_of(model)


def _drop_scales(model: nn.Module, state: dict[str, Tensor], *_: object) -> None:
    for name in list(filter(RANGES.search, state)):
        del state[name]


def _keep_scales(model: nn.Module, state: dict[str, Tensor], prefix: str, *_: object) -> None:
    for name, values in scales_of(model).items():
        state.setdefault(prefix + name, values)


def _gather_head(model: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
    if not kwargs.get("fused_lm_head") or quantized_head(model) is None:
        return
    head: Any = head_of(outermost_pretrained(model) or model)
    if is_fsdp_module(head):
        head.unshard()


def _save_unwrapped(model: nn.Module, *args: Any, **kwargs: Any) -> None:
    with unwrapped(model) as (base, _adapters):
        add_scales(base, kwargs)
        save_pretrained(base, *args, **kwargs)
