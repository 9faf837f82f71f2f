"""A runtime's predictions, and how far they are from those of the trained model."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from torch import Tensor

if TYPE_CHECKING:
    from transformers import PreTrainedModel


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


def log_probs(model: "PreTrainedModel", ids: list[int], device: torch.device) -> Tensor:
    """Return a model's log-probabilities after each token but the last, on the CPU."""
    inputs = {"input_ids": torch.tensor([ids], device=device)}
    if model.config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"]
    logits: Tensor = model(**inputs).logits
    return logits[0, :-1].float().log_softmax(-1).cpu()
