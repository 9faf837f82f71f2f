"""Making a model stop at the tokens that ended the answers which it learned."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import GenerationConfig


def add_stop_tokens(generation: "GenerationConfig", tokens: Iterable[int]) -> bool:
    """Append those of `tokens` that `generation` does not stop at. Return whether there were any.

    A base model stops only at the end of a document, while a chat's turns end in another token.
    """
    stop_tokens = generation.eos_token_id
    if stop_tokens is None:
        stop_tokens = []
    elif isinstance(stop_tokens, int):
        stop_tokens = [stop_tokens]
    missing = [token for token in dict.fromkeys(tokens) if token not in stop_tokens]
    if not missing:
        return False
    generation.eos_token_id = [*stop_tokens, *missing]
    # Transformers 4 may otherwise derive the generation config from config.json again.
    generation._from_model_config = False
    return True
