"""Observes what a language model does to the output of its head.

The model's own `forward` runs on a twin, in which small stand-ins on the CPU take the place of the
head and of everything else that has weights. So the probe reads no weight and moves none, and it
serves a meta model too.
"""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

_TOKENS = 3
# No softcap bends the small logit, and every softcap flattens the large one.
_SMALL_LOGIT = 2.0**-20
_LARGE_LOGIT = 2.0**40
_TOLERANCE = 1e-5  # many models cast their logits to fp32


class LogitTransform(NamedTuple):
    """The logits are `softcap * tanh(factor * head(hidden) / softcap)`, or not capped if None."""

    factor: float
    softcap: float | None

    def apply(self, head_output: Tensor) -> Tensor:
        logits = head_output * self.factor
        if self.softcap is None:
            return logits
        return (logits / self.softcap).tanh() * self.softcap


def twin_with_head(model: nn.Module, head_name: str, stand_in: nn.Module) -> nn.Module:
    """Return a twin of `model` that shares all its parts, but has `stand_in` for its head.

    The modules above the head are copied, and the copies run the plain `forward` of their classes,
    without hooks. The model itself stays untouched.
    """
    if not head_name:
        return stand_in
    twin = object.__new__(type(model))
    state = vars(twin)
    state.update(vars(model))
    # Torch has no public way to copy a module without its hooks and its compiled call.
    nn.Module.__init__(twin)
    state.pop("forward", None)
    state.pop("_compiled_call_impl", None)
    twin.training = model.training
    twin._parameters.update(model._parameters)
    twin._buffers.update(model._buffers)
    twin._modules.update(model._modules)
    child, _, rest = head_name.partition(".")
    twin._modules[child] = twin_with_head(model.get_submodule(child), rest, stand_in)
    return twin


def observe_transform(model: nn.Module, head_name: str) -> LogitTransform | None:
    """Return how `model` turns its head's output into logits, or None if that is not plain.

    It is not plain if the model masks, cuts or shifts its logits, adds a term to its loss, does
    something else while training, or cannot run on stand-ins.
    """
    with torch.no_grad(), torch.random.fork_rng(devices=[]), torch.device("cpu"):
        try:
            evaluating = _observe(model, head_name, training=False)
            training = _observe(model, head_name, training=True)
        except Exception:  # its forward needs more than the stand-ins offer
            return None
    if evaluating != training:
        return None
    return evaluating


def _observe(model: nn.Module, head_name: str, training: bool) -> LogitTransform | None:
    head: Any = model.get_submodule(head_name)
    head_output = _test_logits(head.out_features)
    stand_in = _Head(head_output)
    hidden = torch.ones(1, _TOKENS, head.in_features, dtype=torch.float64)
    twin = twin_with_head(model, head_name, stand_in)
    _remove_weights(twin, head_name, _BaseOutput(hidden), training)

    ids = torch.arange(_TOKENS)[None]
    mask = (ids < _TOKENS - 1).long()
    output = twin(input_ids=ids, attention_mask=mask, labels=ids, use_cache=False)
    logits = output.logits.double()
    if stand_in.calls != 1 or logits.shape != head_output.shape:
        return None
    transform = _fit_transform(logits)
    if not torch.allclose(logits, transform.apply(head_output), rtol=_TOLERANCE, atol=0):
        return None
    if not _is_cross_entropy(output.loss, logits[0], ids[0]):
        return None
    return transform


def _test_logits(vocabulary: int) -> Tensor:
    """Return logits that differ for each token and position, and end with the two extreme ones."""
    logits = torch.linspace(-64, 63, _TOKENS * vocabulary, dtype=torch.float64)
    logits[-2] = _SMALL_LOGIT
    logits[-1] = _LARGE_LOGIT
    return logits.view(1, _TOKENS, vocabulary)


def _fit_transform(logits: Tensor) -> LogitTransform:
    """Read the factor and the softcap from what became of the two extreme logits."""
    small, large = logits[0, -1, -2:].tolist()
    factor = small / _SMALL_LOGIT
    if math.isclose(factor, 1, rel_tol=_TOLERANCE):
        factor = 1.0
    if math.isclose(large, factor * _LARGE_LOGIT, rel_tol=_TOLERANCE):
        return LogitTransform(factor, None)
    return LogitTransform(factor, large)


def _is_cross_entropy(loss: Tensor, logits: Tensor, labels: Tensor) -> bool:
    """Return whether `loss` has no other term. A few decoders expect labels that are shifted."""
    of_next_token = F.cross_entropy(logits[:-1], labels[1:])
    of_same_token = F.cross_entropy(logits, labels)
    plain_losses = (float(of_next_token), float(of_same_token))
    return any(math.isclose(float(loss), plain, rel_tol=_TOLERANCE) for plain in plain_losses)


def _remove_weights(twin: nn.Module, head_name: str, output: "_BaseOutput", training: bool) -> None:
    """Put stand-ins beside the way to the head. Code that reads any other tensor then raises."""
    module = twin
    for step in head_name.split("."):
        module.training = training
        module._parameters.clear()
        module._buffers.clear()
        for name, child in module._modules.items():
            if name != step and child is not None:
                module._modules[name] = _Base(child, output)
        module = module.get_submodule(step)


class _Head(nn.Module):
    """Stands in for the head, and returns the given logits."""

    def __init__(self, logits: Tensor) -> None:
        super().__init__()
        self.weight = nn.Parameter(logits.new_zeros(1, 1))  # models ask for its dtype and device
        self.out_features = logits.shape[-1]
        self.logits = logits
        self.calls = 0

    def forward(self, hidden: Tensor) -> Tensor:
        self.calls += 1
        return self.logits.clone()


class _BaseOutput:
    """Stands in for a base model's output. It holds the last hidden states, and nothing else."""

    def __init__(self, hidden: Tensor) -> None:
        self.last_hidden_state = hidden

    def __getattr__(self, name: str) -> None:
        return None

    def __getitem__(self, index: int) -> Tensor:
        return [self.last_hidden_state][index]

    def get(self, name: str, default: object = None) -> object:
        return vars(self).get(name, default)


class _Base(nn.Module):
    """Stands in for a base model, or for any other module beside the head.

    It shows the real module's settings, and stand-ins for its children, but no tensor or method.
    """

    def __init__(self, real: nn.Module, output: _BaseOutput) -> None:
        super().__init__()
        vars(self)["_real"] = real  # not a child, whose parameters would show
        self._output = output

    def __getattr__(self, name: str) -> Any:
        value = getattr(self._real, name)
        if isinstance(value, nn.Module):
            return _Base(value, self._output)
        if isinstance(value, Tensor) or callable(value):
            raise AttributeError(name)
        return value

    def forward(self, *args: object, **kwargs: object) -> _BaseOutput:
        return self._output
