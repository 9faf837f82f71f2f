"""The text that `qat verify` gives to the trained model and to each runtime."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import torch

from qat.exporters.base import Tokenizer
from qat.utils.batches import Inputs

if TYPE_CHECKING:
    from transformers import PreTrainedModel

# It has prose, numbers, code, several scripts and a tab, so that it tries the tokenizer too.
_TEXT = """The ferry left at 6:45, ten minutes late, with 212 passengers and a piano on board. \
"We'll make it up past the lighthouse," said the captain, who didn't believe it herself. By noon \
the fog had lifted, and the café on the upper deck had sold its last crêpe for €3.50.

def median(values):
    ordered = sorted(values)
    middle = len(ordered) // 2
    if len(ordered) % 2 == 1:
        return ordered[middle]
    return (ordered[middle - 1] + ordered[middle]) / 2

Die Brücke wurde 1987 gebaut. 今天的天气很好。\tWater expands as it freezes, which is why ice \
floats and why pipes burst in winter. A lake therefore freezes from the top down, and the fish \
below it live until spring.
"""
_MOST_CHARACTERS_IN_A_TOKEN = 16
_MOST_SPECIAL_TOKENS = 8
_TOKENS_AFTER_MEDIA = 16


@dataclass(frozen=True)
class Sample:
    """What a runtime is given. Without a tokenizer, there are only random tokens."""

    ids: list[int]
    text: str | None = None
    """The text of `ids`."""
    probe: str | None = None
    """The same text followed by special tokens. It is only tokenized."""
    media: Inputs = field(default_factory=dict)
    """Noise in the shape of an image or a sound, for a model that takes one."""


def make_sample(
    model: "PreTrainedModel", tokenizer: Tokenizer, file: str | None, most_tokens: int
) -> Sample:
    """Take as much of `file`, or of our own text, as `most_tokens` and the context allow."""
    if model.main_input_name != "input_ids":
        return _media_sample(model)
    config = model.config.get_text_config()
    length = min(most_tokens, getattr(config, "max_position_embeddings", 2**31) - 2)
    if tokenizer is None:
        seeded = torch.Generator().manual_seed(0)
        return Sample(torch.randint(config.vocab_size, (length,), generator=seeded).tolist())

    text = _TEXT
    if file is not None:
        text = _beginning(Path(file), _MOST_CHARACTERS_IN_A_TOKEN * length)
    while text and len(tokenizer(text).input_ids) > length:
        text = text[: len(text) * 15 // 16]
    ids = tokenizer(text).input_ids
    if len(ids) < 2:
        raise ValueError("the text has fewer than two tokens; see --text and --tokens")
    special = tokenizer.all_special_tokens[:_MOST_SPECIAL_TOKENS]
    probe = text + "".join(f"{token}One {token} two\n" for token in special)
    return Sample(ids, text, probe)


def _media_sample(model: "PreTrainedModel") -> Sample:
    """Make up an image or a sound, with a few tokens if the model also has a decoder."""
    from qat.exporters.onnx.graphs import example_source

    seeded = torch.Generator().manual_seed(0)
    shape = example_source(model)[model.main_input_name].shape
    media = {model.main_input_name: torch.randn(1, *shape[1:], generator=seeded)}
    ids = []
    if model.config.is_encoder_decoder:
        vocabulary = model.get_output_embeddings().out_features
        ids = torch.randint(vocabulary, (_TOKENS_AFTER_MEDIA,), generator=seeded).tolist()
    return Sample(ids, media=media)


def _beginning(path: Path, characters: int) -> str:
    try:
        with path.open(encoding="utf-8-sig") as file:
            return file.read(characters)
    except UnicodeDecodeError:
        raise ValueError(f"{path} is not UTF-8 text") from None
