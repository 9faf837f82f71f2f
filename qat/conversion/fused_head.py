"""Makes a quantized head count under TRL's trainers, whose loss never calls the head.

Given `fused_lm_head=True`, a model that TRL has patched runs its backbone, and multiplies the last
hidden states by `get_output_embeddings().weight` in tiles. For the length of such a call, both of
those are the head's quantized operands, so that the loss is the one of the model that ships.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from qat.layers.linear import Projection
from qat.qtypes.ops import straight_through
from qat.structure.stacks import head_of, outermost_pretrained

_FLAG = "fused_lm_head"  # the keyword with which TRL calls the model
_OPEN_CALL = "_fused_head_call"  # the attribute that holds what the end of a call must undo


def quantized_head(model: nn.Module) -> Projection | None:
    """Return the head of a transformers model, or of a wrapper around one, if it is quantized."""
    pretrained = outermost_pretrained(model)
    if pretrained is None:
        return None
    head = _running_copy(head_of(pretrained))
    head = getattr(head, "base_layer", head)  # PEFT may have wrapped it
    if not isinstance(head, Projection):
        return None
    return head


def serve_fused_head(model: nn.Module) -> None:
    """Make calls of `model` with TRL's flag see its quantized head, if it has one."""
    # Torch has no public list of a module's hooks.
    if quantized_head(model) is None or _begin_call in model._forward_pre_hooks.values():
        return
    model.register_forward_pre_hook(_begin_call, with_kwargs=True)
    model.register_forward_hook(_end_call, always_call=True)


class HeadWatch:
    """Finds out whether a training step has used the quantized head, or has read its weight."""

    def __init__(self, model: nn.Module, head: Projection) -> None:
        self._used = False
        self._hooks = ExitStack()
        self._hooks.enter_context(head.register_forward_pre_hook(self._note_head_call))
        self._hooks.enter_context(
            model.register_forward_pre_hook(self._note_model_call, with_kwargs=True)
        )

    def check(self) -> None:
        """Stop watching, and raise unless the head was used."""
        self.close()
        if not self._used:
            raise ValueError(
                "this trainer's loss never calls the head, so it would train the head in float "
                "and ship it rounded; exclude the head, or turn off the fused loss"
            )

    def close(self) -> None:
        """Stop watching."""
        self._hooks.close()

    def _note_head_call(self, head: nn.Module, args: object) -> None:
        self._used |= torch.is_grad_enabled()  # sampling calls the head whatever the loss does

    def _note_model_call(self, model: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
        self._used |= bool(kwargs.get(_FLAG))


def running_version(wrapper: Any) -> str:
    """Return the name of the child that one of PEFT's wrappers for `modules_to_save` calls."""
    for adapter in wrapper.active_adapters:
        if adapter in wrapper.modules_to_save and not wrapper.disable_adapters:
            return f"modules_to_save.{adapter}"
    return "original_module"


def _running_copy(head: Any) -> Any:
    """Return the head itself, or the version of it that runs if PEFT has it in modules_to_save."""
    if not hasattr(head, "modules_to_save"):
        return head
    return head.get_submodule(running_version(head))


def _begin_call(model: nn.Module, args: object, kwargs: dict[str, Any]) -> None:
    if not kwargs.get(_FLAG):
        return
    pretrained = outermost_pretrained(model)
    if "get_output_embeddings" in vars(pretrained):  # a wrapper's call has begun already
        return
    call = ExitStack()
    call.enter_context(_quantized_operands(pretrained))
    vars(model)[_OPEN_CALL] = call


def _end_call(model: nn.Module, args: object, output: object) -> None:
    if _OPEN_CALL in vars(model):
        vars(model).pop(_OPEN_CALL).close()


@contextmanager
def _quantized_operands(model: Any) -> Iterator[None]:
    """Make the model give out the head's rounded weight, and round its last hidden states."""
    head = _running_copy(model.get_output_embeddings())
    if not isinstance(head, Projection):
        raise ValueError("TRL reads the head's weight, so a quantized head takes no adapter")
    spec = head.spec
    if any((spec.output, spec.grad, spec.dx_grad, spec.dx_weight, spec.dw_grad, spec.dw_input)):
        raise ValueError(
            "TRL computes the head's product itself, so only the head's weight and input can be "
            f"quantized, not all of {spec}; exclude the head, or give it those two formats alone"
        )
    rounded_head = nn.Module()
    rounded_head.weight = _rounded_weight(head)
    rounded_head.bias = head.bias

    def quantize_input(backbone: nn.Module, args: object, output: Any) -> None:
        hidden = output.last_hidden_state
        operand = head.quantizer.input_operand(hidden, hidden.dtype)
        rounded = straight_through(operand.value, operand.quantized)
        output.last_hidden_state = rounded.reshape(hidden.shape)

    vars(model)["get_output_embeddings"] = lambda: rounded_head
    try:
        with model.base_model.register_forward_hook(quantize_input):
            yield
    finally:
        del vars(model)["get_output_embeddings"]


def _rounded_weight(head: Projection) -> Tensor:
    """Return the head's rounded weight, with a straight-through gradient unless it is packed."""
    if head.quantizer.stored is not None:
        return head.rounded()
    operand = head.quantizer.weight_operand(head.weight, head.weight.dtype)
    return straight_through(operand.value, operand.quantized)
