"""Refusing a model that holds a NaN or an infinity, by the tensor's name."""

from torch import Tensor, nn

from qat.storage.saved import origin_of

_CHUNK = 2**24


def check_finite(model: nn.Module) -> None:
    """Check the parameters, the buffers, and the tensors of the source that are carried over."""
    for name, parameter in model.named_parameters():
        if not _is_finite(parameter):
            raise _refusal(name)
    for name, tensor in (*model.named_buffers(), *origin_of(model).unused.items()):
        if not (_is_finite(tensor) or _is_mask_or_bound(tensor.float())):
            raise _refusal(name)


def _is_finite(tensor: Tensor) -> bool:
    if not tensor.is_floating_point():
        return True
    for chunk in tensor.detach().reshape(-1).split(_CHUNK):
        if chunk.element_size() == 1:  # torch cannot test every 8-bit float.
            chunk = chunk.float()
        if not chunk.isfinite().all():
            return False
    return True


def _is_mask_or_bound(buffer: Tensor) -> bool:
    """An additive mask holds minus infinity on purpose, and so may the open end of a clamp."""
    if buffer.ndim == 0:
        return bool(buffer.isinf())
    return bool((buffer.isneginf() | buffer.isfinite()).all())


def _refusal(name: str) -> ValueError:
    return ValueError(f"{name} holds a NaN or an infinity, so nothing was exported")
