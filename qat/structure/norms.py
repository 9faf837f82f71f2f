"""Tells by trial which known form a norm has, whatever its class is called."""

import inspect
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers.base import is_bare, shallow_copy
from qat.layers.norm import RMS_STYLES, epsilon_of, rms_norm

# The dtypes of the input and of the parameters in each trial.
_TRIALS = (
    (torch.float32, torch.float32),
    (torch.bfloat16, torch.float32),
    (torch.bfloat16, torch.bfloat16),
)
# A last bit in fp32 changes a few values in bf16. Another order of casts changes many.
_MOST_DIFFERING = 0.02


@torch.no_grad()
def form_of(module: nn.Module) -> str | None:
    """Return "layer" for a LayerNorm, the style of an RMSNorm, or None for any other module.

    A form counts only if it also rounds as the module does in bf16.
    """
    if not _could_be_norm(module):
        return None
    parameters = dict(module.named_parameters())
    width = len(parameters["weight"])
    forms = list(RMS_STYLES)
    if "bias" in parameters:
        forms = ["layer"]
    twin = shallow_copy(module, type(module))
    twin._parameters = twin._parameters.copy()  # the copy of a sharded module shares this table
    draw = partial(torch.randn, generator=torch.Generator().manual_seed(0), device="cpu")
    for input_dtype, parameter_dtype in _TRIALS:
        values = {name: draw(width).to(parameter_dtype) for name in parameters}
        twin._parameters.update({name: nn.Parameter(value) for name, value in values.items()})
        try:
            eps = epsilon_of(module)
            # The offset shows whether the mean is removed, and the last size where eps enters.
            sizes = torch.tensor([[1], [30], [eps**0.5]], device="cpu")
            x = ((draw(2, 3, width) + 0.5) * sizes).to(input_dtype)
            expected = twin(x)
            forms = [form for form in forms if _agree(_apply(form, x, eps, **values), expected)]
        except Exception:  # the module takes another shape, or needs a GPU
            return None
    return next(iter(forms), None)


def _could_be_norm(module: nn.Module) -> bool:
    """Return whether `module` has one input, and no state but a 1-D weight and perhaps a bias."""
    parameters = dict(module.named_parameters())
    if parameters.keys() - {"bias"} != {"weight"} or parameters["weight"].ndim != 1:
        return False
    if not is_bare(module) or list(module.buffers()):
        return False
    return len(inspect.signature(module.forward).parameters) == 1


def _apply(form: str, x: Tensor, eps: float, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if form == "layer":
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    return rms_norm(form, x, weight, eps)


def _agree(output: Tensor, expected: object) -> bool:
    if not isinstance(expected, Tensor):
        return False
    if output.dtype != expected.dtype or output.shape != expected.shape:
        return False
    differs = ~torch.isclose(output.float(), expected.float(), rtol=1e-5, atol=1e-6)
    return bool(differs.float().mean() < _MOST_DIFFERING)
