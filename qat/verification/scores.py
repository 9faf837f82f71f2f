"""A runtime's predictions, and how far they are from those of the trained model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from qat.utils.batches import Inputs, as_dict

if TYPE_CHECKING:
    from transformers import PreTrainedModel

_COMPARED_OUTPUTS = ("logits", "start_logits", "last_hidden_state")


@dataclass(frozen=True)
class Scores:
    """A runtime's log-probabilities at each position: all, or only those of the tokens `ids`.

    Each method takes the trained model's log-probabilities, as [positions, vocabulary].
    """

    log_probs: Tensor
    ids: Tensor | None = None

    def has_vocabulary_of(self, trained: Tensor) -> bool:
        if self.ids is None:
            return self.log_probs.shape == trained.shape
        return bool(self.ids.max() < trained.shape[-1])

    def kl(self, trained: Tensor) -> float:
        """Return the mean KL(trained || runtime). The tokens that are not listed count as one."""
        if self.ids is not None:
            trained = trained.gather(-1, self.ids)
        log_p = trained.double()
        log_q = self.log_probs.double()
        p = log_p.exp()
        listed = (p * (log_p - log_q)).where(p > 0, 0).sum(-1)
        other_p = (1 - p.sum(-1)).clamp(min=1e-6)
        other_q = (1 - log_q.exp().sum(-1)).clamp(min=1e-6)
        return float((listed + other_p * (other_p / other_q).log()).mean().clamp(min=0))

    def agreement(self, trained: Tensor) -> float:
        """Return the share of positions at which the likeliest token is the same."""
        likeliest = self.log_probs.argmax(-1, keepdim=True)
        if self.ids is not None:
            likeliest = self.ids.gather(-1, likeliest)
        return float((likeliest[:, 0] == trained.argmax(-1)).float().mean())


def log_probs(
    model: "PreTrainedModel", ids: list[int], device: torch.device, media: Inputs | None = None
) -> Tensor:
    """Return a model's log-probabilities after each token but the last, on the CPU.

    A classifier has one row. For a model without logits, its hidden states take their place.
    """
    tokens = torch.tensor([ids], device=device)
    inputs = as_dict(media or tokens, device)
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = tokens
    output = model(**inputs)
    logits: Tensor = next(output[name] for name in _COMPARED_OUTPUTS if name in output)
    if logits.shape[-1] == 1:  # A lone score counts as a choice between yes and no.
        logits = F.pad(logits, (1, 0))
    if ids and logits.ndim == 3:
        logits = logits[:, :-1]
    return logits.flatten(0, -2).float().log_softmax(-1).cpu()
