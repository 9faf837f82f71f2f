"""A language model's logits, left uncomputed where the family's head is known to be plain."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from torch import Tensor, nn

from qat.layers import tied
from qat.layers.base import is_bare
from qat.layers.loss import Logits
from qat.structure.families import BUILT_IN, FAMILIES
from qat.utils.batches import call

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def logits_of(model: "PreTrainedModel", batch: Mapping[str, Any], chunked: bool = True) -> Logits:
    """The logits at every position; left uncomputed if the head is known to be a plain one."""
    if chunked and has_plain_head(model):
        head = model.get_output_embeddings()
        batch, weight = _embedded(model, batch) or (batch, head.weight)
        hidden = call(model.base_model, batch).last_hidden_state
        return Logits(hidden.flatten(0, -2), weight, head.bias, softcap_of(model))
    output = call(model, batch)
    return Logits(getattr(output, "logits", output).flatten(0, -2))


def softcap_of(model: "PreTrainedModel") -> float | None:
    return getattr(model.config, "final_logit_softcapping", None)


def _embedded(
    model: "PreTrainedModel", batch: Mapping[str, Any]
) -> tuple[dict[str, Any], Tensor] | None:
    """The batch with its ids looked up, and the head's weight, if one gradient can serve both."""
    # A model of another family may need the ids for more than their embeddings.
    if model.config.model_type not in BUILT_IN or not is_bare(model.base_model):
        return None
    table, inputs = model.get_input_embeddings(), dict(batch)
    if "inputs_embeds" in batch or not tied.can_join(table, model.get_output_embeddings()):
        return None
    inputs["inputs_embeds"], weight = tied.look_up(table, inputs.pop("input_ids"))
    return inputs, weight


def has_plain_head(model: "PreTrainedModel") -> bool:
    # Other families scale or transform their logits in ways that only their own forward knows.
    kind = getattr(getattr(model, "config", None), "model_type", None)
    if not any(f.name == kind for f in FAMILIES) or not hasattr(type(model), "base_model_prefix"):
        return False
    head = model.get_output_embeddings()
    own = type(model).__module__.startswith("transformers.")
    direct = set(model.children()) == {model.base_model, head}
    return own and direct and type(head) is nn.Linear and is_bare(head)
