"""Qwen 3.5's head for multi-token prediction, with which llama.cpp drafts tokens.

Transformers does not load it, so it is not trained, and comes from the source as it is there.
llama.cpp takes it for one more block.
"""

import re
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor

_HEAD = re.compile(r"(?:model\.)?(?:language_model\.)?mtp\.(.*)")
_ONE_EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(.*)")
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)


class Parameter(NamedTuple):
    """One tensor of the source, or one for each expert."""

    parts: dict[str, Tensor]
    """By their names in the source, in the order of the experts."""
    is_stack: bool

    def values(self) -> Tensor:
        if self.is_stack:
            return torch.stack(list(self.parts.values()))
        return next(iter(self.parts.values()))


def parameters_of(unused: Mapping[str, Tensor], block: int) -> dict[str, Parameter]:
    """Find the head among a source's unused tensors, and key it as the block numbered `block`.

    The result is empty if the source holds it in a quantized form.
    """
    parameters = {}
    experts: dict[str, dict[int, str]] = defaultdict(dict)
    for name, tensor in unused.items():
        in_head = _HEAD.fullmatch(name)
        if in_head is None:
            continue
        if tensor.dtype not in _FLOATS:
            return {}
        path = f"mtp.{in_head[1]}".removeprefix("mtp.layers.0.")
        key = f"model.layers.{block}.{path}"
        of_expert = _ONE_EXPERT.fullmatch(key)
        if of_expert is None:
            parameters[key] = Parameter({name: tensor}, is_stack=False)
        else:
            experts[f"{of_expert[1]}.{of_expert[3]}"][int(of_expert[2])] = name
    for key, names in experts.items():
        parts = {name: unused[name] for _, name in sorted(names.items())}
        parameters[key] = Parameter(parts, is_stack=True)
    return parameters
