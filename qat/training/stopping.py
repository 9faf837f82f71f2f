"""Making a model stop at the tokens that ended the answers which it learned."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import GenerationConfig


def add_stop_tokens(generation: "GenerationConfig", tokens: Iterable[int]) -> bool:
    """Append those of `tokens` that `generation` does not stop at. Return whether there were any.

    A base model stops only at the end of a document, while a chat's turns end in another token.
    """
    listed = generation.eos_token_id
    if listed is None:
        listed = []
    elif isinstance(listed, int):
        listed = [listed]
    missing = [token for token in dict.fromkeys(tokens) if token not in listed]
    if not missing:
        return False
    generation.eos_token_id = [*listed, *missing]
    generation._from_model_config = False  # or transformers 4 may derive it from config.json again
    return True
