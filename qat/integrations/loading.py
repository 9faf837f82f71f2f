"""What the two quantizers through which `from_pretrained` opens our checkpoints share."""

from collections.abc import Iterable
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def expect_keys(model: "PreTrainedModel", patterns: Iterable[str]) -> None:
    """Keep transformers from warning of stored tensors whose names match these expressions."""
    expected = model._keys_to_ignore_on_load_unexpected or ()
    model._keys_to_ignore_on_load_unexpected = {*expected, *patterns}
