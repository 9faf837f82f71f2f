"""A language model's logits, which are left uncomputed where its head is plain.

A head is plain if it is a float `nn.Linear` whose output becomes the logits, up to a constant
factor and a softcap. The loss can then apply it to a few tokens at a time, and a teacher's logits
can be cached as the head's inputs.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn

from qat.layers.base import is_bare
from qat.layers.loss import Logits
from qat.structure.stacks import head_of
from qat.structure.trace import Stop
from qat.tasks.head_probe import LogitTransform, observe_transform, twin_with_head
from qat.utils.batches import call

if TYPE_CHECKING:
    from transformers import PreTrainedModel


class _PlainHead(NamedTuple):
    name: str
    transform: LogitTransform


_OBSERVED: WeakKeyDictionary[nn.Module, _PlainHead | None] = WeakKeyDictionary()


def logits_of(model: "PreTrainedModel", batch: Mapping[str, Any], chunked: bool = True) -> Logits:
    """Return the logits at every position. With `chunked`, a plain head is left to apply."""
    plain = _plain_head(model) if chunked else None
    if plain is None:
        return computed_logits(model, batch)
    head = model.get_output_embeddings()
    hidden = _head_input(model, plain.name, batch).flatten(0, -2)
    if plain.transform.factor != 1:
        hidden = hidden * plain.transform.factor
    return Logits(hidden, head.weight, head.bias, plain.transform.softcap)


def computed_logits(model: nn.Module, batch: Mapping[str, Any]) -> Logits:
    """Return the logits that a whole call of any model gives, with one row for each prediction."""
    output = call(model, batch)
    return Logits(getattr(output, "logits", output).flatten(0, -2))


def has_plain_head(model: nn.Module) -> bool:
    """Return whether `logits_of` can leave the head to apply. No weight's values are needed."""
    return _plain_head(model) is not None


def softcap_of(model: nn.Module) -> float | None:
    """Return the softcap on the logits of a model with a plain head, if it has one."""
    plain = _plain_head(model)
    if plain is None:
        return None
    return plain.transform.softcap


def _plain_head(model: nn.Module) -> _PlainHead | None:
    """Probe the model's code once, and check its head each time, since that may get converted."""
    head = head_of(model)
    if type(head) is not nn.Linear or _is_fsdp_unit(model):
        return None
    if model not in _OBSERVED:
        _OBSERVED[model] = torch.compiler.disable(_observe)(model, head)
    plain = _OBSERVED[model]
    if plain is None or not _is_bare_down_to(model, plain.name):
        return None
    if plain.transform.factor != 1 and head.bias is not None:
        return None  # the factor goes into the hidden states, where it would miss the bias
    return plain


def _observe(model: nn.Module, head: nn.Module) -> _PlainHead | None:
    names = [name for name, module in model.named_modules() if module is head]
    if not names:
        return None
    transform = observe_transform(model, names[0])
    if transform is None:
        return None
    return _PlainHead(names[0], transform)


def _is_fsdp_unit(model: nn.Module) -> bool:
    """Return whether the model gathers its own shards, which it does only in a whole call."""
    return any(cls.__name__ == "FSDPModule" for cls in type(model).__mro__)


def _is_bare_down_to(model: nn.Module, head_name: str) -> bool:
    """Return whether no hook lies on the head, or on a module between it and the model."""
    module = model
    for step in head_name.split("."):
        module = module.get_submodule(step)
        if not is_bare(module):
            return False
    return True


def _head_input(model: nn.Module, head_name: str, batch: Mapping[str, Any]) -> Tensor:
    """Run the model's own `forward` up to its head, and return what the head would get."""
    end = _EndOfPass(model.get_submodule(head_name))
    with suppress(Stop):
        call(twin_with_head(model, head_name, end), batch)
    return end.hidden


class _EndOfPass(nn.Module):
    """Stands in for the head: it keeps its input, and ends the forward pass."""

    hidden: Tensor

    def __init__(self, head: nn.Module) -> None:
        super().__init__()
        self.weight = head.weight  # models ask for its dtype and device
        self.out_features = head.out_features

    def forward(self, hidden: Tensor) -> Tensor:
        self.hidden = hidden
        raise Stop
