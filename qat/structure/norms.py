"""Telling by trial which known form a norm has, whatever its class is called."""

import inspect
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from qat.layers.base import is_bare, shallow_copy
from qat.layers.norm import RMS_STYLES, epsilon_of, rms_norm

_DTYPES = (torch.float32, torch.float32), (torch.bfloat16, torch.float32), (torch.bfloat16,) * 2


@torch.no_grad()
def form_of(module: nn.Module) -> str | None:
    """ "layer", a style of RMSNorm, or None. A form must also round as the module does in bf16."""
    own = dict(module.named_parameters())
    if own.keys() - {"bias"} != {"weight"} or own["weight"].ndim != 1 or not is_bare(module):
        return None
    if [*module.buffers()] or len(inspect.signature(module.forward).parameters) != 1:
        return None
    twin, random = shallow_copy(module, type(module)), torch.Generator().manual_seed(0)
    twin._parameters = twin._parameters.copy()
    left = ["layer"] if "bias" in own else list(RMS_STYLES)
    draw = partial(torch.randn, generator=random, device="cpu")
    for x_dtype, dtype in _DTYPES:
        values = {name: draw(len(own["weight"])).to(dtype) for name in own}
        twin._parameters.update({name: nn.Parameter(value) for name, value in values.items()})
        try:
            eps = epsilon_of(module)
            sizes = torch.tensor([[1], [30], [eps**0.5]], device="cpu")
            x = ((draw(2, 3, len(own["weight"])) + 0.5) * sizes).to(x_dtype)
            expected = twin(x)
            left = [form for form in left if _alike(_apply(form, x, eps, **values), expected)]
        except Exception:  # it takes another shape, or needs a GPU
            return None
    return next(iter(left), None)


def _apply(form: str, x: Tensor, eps: float, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    if form == "layer":
        return F.layer_norm(x, weight.shape, weight, bias, eps)
    return rms_norm(form, x, weight, eps)


def _alike(found: Tensor, expected: object) -> bool:
    """A last bit in fp32 changes a few values in bf16. Another order of casts changes many."""
    if not isinstance(expected, Tensor) or (found.dtype, found.shape) != (
        expected.dtype,
        expected.shape,
    ):
        return False
    differ = ~torch.isclose(found.float(), expected.float(), rtol=1e-5, atol=1e-6)
    return bool(differ.float().mean() < 0.02)
