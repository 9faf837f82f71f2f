"""Refusing a model that holds a NaN or an infinity, by the tensor's name."""

from itertools import chain

from torch import Tensor, nn

from qat.storage.saved import origin_of

_VALUES_AT_ONCE = 2**24


def check_finite(model: nn.Module) -> None:
    """Check the parameters, the buffers, and the tensors of the source that are carried over.

    Packed weights are bytes here. `Exporter.verify` checks their values, as it decodes them.
    """
    for name, parameter in model.named_parameters():
        if not _is_finite(parameter):
            raise _refusal(name)
    for name, tensor in chain(model.named_buffers(), origin_of(model).unused.items()):
        if not (_is_finite(tensor) or _is_mask_or_bound(tensor.float())):
            raise _refusal(name)


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return True
    for chunk in tensor.detach().reshape(-1).split(_VALUES_AT_ONCE):
        if chunk.element_size() == 1:  # torch cannot test every 8-bit float.
            chunk = chunk.float()
        if not chunk.isfinite().all():
            return False
    return True


def _is_mask_or_bound(buffer: Tensor) -> bool:
    """Tell whether infinities are meant: an additive mask's, or the open end of a clamp."""
    if buffer.ndim == 0:
        return bool(buffer.isinf())
    return bool((buffer.isneginf() | buffer.isfinite()).all())


def _refusal(name: str) -> ValueError:
    return ValueError(f"{name} holds a NaN or an infinity, so nothing was exported")
