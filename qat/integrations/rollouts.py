"""Has a model in training round each weight once for a call of `generate`, not for each token."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from torch import nn

from qat.conversion.modes import evaluating
from qat.storage.peft_adapter import has_peft_modules
from qat.structure.stacks import outermost_pretrained
from qat.utils import fsdp
from qat.utils.devices import device_of, free_memory

# The rounded weights are a second copy, and the sampling needs room too.
_COPIES_OF_ROOM = 3


def cache_weights_for_rollouts(model: nn.Module) -> Callable[[], object]:
    """Wrap `generate` if the device has room, which changes no value. Return what undoes that."""
    base: Any = outermost_pretrained(model)
    nbytes = sum(parameter.nbytes for parameter in model.parameters())
    has_room = _COPIES_OF_ROOM * nbytes <= free_memory(device_of(model))
    if fsdp.is_fsdp(model) or not has_room or "generate" in vars(base):
        return lambda: None
    generate = base.generate

    @wraps(generate)
    def generate_from_cache(*args: Any, **kwargs: Any) -> Any:
        with ExitStack() as contexts:
            if has_peft_modules(base):
                from qat.integrations.peft_lora import merged_meanwhile

                contexts.enter_context(merged_meanwhile(base))
            contexts.enter_context(evaluating(base))
            return generate(*args, **kwargs)

    vars(base)["generate"] = generate_from_cache
    return lambda: vars(base).pop("generate", None)
