"""The loss of a causal language model, without holding all its logits where the family is known."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from qat.layers import tied
from qat.layers.base import is_bare
from qat.layers.loss import IGNORED, Logits, summed_loss
from qat.structure.families import BUILT_IN, FAMILIES
from qat.utils.batches import Batch, as_dict, call, next_tokens
from qat.utils.devices import device_of


def lm_loss(model: nn.Module, batch: Batch, teacher: nn.Module | None = None) -> Tensor:
    """The mean next-token loss or, given a teacher, the mean KL(teacher ‖ model).

    Padding and labels of -100 do not count. The head runs on a few tokens at a time.
    """
    inputs = as_dict(batch, device_of(model))
    count = (next_tokens(inputs) != IGNORED).sum().clamp(min=1)
    return token_losses(model, inputs, teacher) / count


def token_losses(
    model: nn.Module, batch: Mapping[str, Any], teacher: nn.Module | None, chunked: bool = True
) -> Tensor:
    """`lm_loss`, summed over the tokens."""
    targets = next_tokens(batch).flatten()
    counted = (targets != IGNORED).nonzero()[:, 0]
    target: Tensor | Logits = targets[counted]
    if teacher is not None:
        with torch.no_grad():
            target = logits_of(teacher, batch, chunked).rows(counted)
    return summed_loss(logits_of(model, batch, chunked).rows(counted), target)


def logits_of(model: Any, batch: Mapping[str, Any], chunked: bool = True) -> Logits:
    """The logits at every position; left uncomputed if the head is known to be a plain one."""
    if chunked and _has_plain_head(model):
        head = model.get_output_embeddings()
        batch, weight = _embedded(model, batch) or (batch, head.weight)
        hidden = call(model.base_model, batch).last_hidden_state
        softcap = getattr(model.config, "final_logit_softcapping", None)
        return Logits(hidden.flatten(0, -2), weight, head.bias, softcap)
    output = call(model, batch)
    return Logits(getattr(output, "logits", output).flatten(0, -2))


def _embedded(model: Any, batch: Mapping[str, Any]) -> tuple[dict[str, Any], Tensor] | None:
    """The batch with its ids looked up, and the head's weight, if one gradient can serve both."""
    # A model of another family may need the ids for more than their embeddings.
    if model.config.model_type not in BUILT_IN or not is_bare(model.base_model):
        return None
    table, inputs = model.get_input_embeddings(), dict(batch)
    if "inputs_embeds" in batch or not tied.can_join(table, model.get_output_embeddings()):
        return None
    inputs["inputs_embeds"], weight = tied.look_up(table, inputs.pop("input_ids"))
    return inputs, weight


def _has_plain_head(model: Any) -> bool:
    # Other families scale or transform their logits in ways that only their own forward knows.
    kind = getattr(getattr(model, "config", None), "model_type", None)
    if not any(f.name == kind for f in FAMILIES) or not hasattr(type(model), "base_model_prefix"):
        return False
    head = model.get_output_embeddings()
    own = type(model).__module__.startswith("transformers.")
    direct = set(model.children()) == {model.base_model, head}
    return own and direct and type(head) is nn.Linear and is_bare(head)
