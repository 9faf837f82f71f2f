"""Tells which quantized layer can take the place of a module."""

from torch import nn
from torch.nn.modules.linear import NonDynamicallyQuantizableLinear

from qat.layers import QConv2d, QLinear
from qat.layers.base import QuantizedLayer
from qat.layers.embedding import QEmbedding, QScaledEmbedding
from qat.layers.experts import QDenseExperts, QExperts
from qat.layers.linear import QConv1D
from qat.layers.multihead import QMultiheadAttention

_COUNTERPARTS: dict[type[nn.Module], type[QuantizedLayer]] = {
    nn.Linear: QLinear,
    NonDynamicallyQuantizableLinear: QLinear,
    nn.Conv2d: QConv2d,
    nn.Embedding: QEmbedding,
    nn.MultiheadAttention: QMultiheadAttention,
}
# Classes of other libraries go by name, so that none of them has to be imported.
_COUNTERPARTS_BY_NAME: dict[str, type[QuantizedLayer]] = {
    "Conv1D": QConv1D,
    "FalconLinear": QLinear,
    "Llama4TextExperts": QDenseExperts,
    "Gemma2TextScaledWordEmbedding": QScaledEmbedding,
    "Gemma3TextScaledWordEmbedding": QScaledEmbedding,
    "Gemma4TextScaledWordEmbedding": QScaledEmbedding,
    "GemmaTextScaledWordEmbedding": QScaledEmbedding,
}
# Attributes that start so only change how a layer is built or printed.
_HARMLESS = ("__", "reset_parameters", "extra_repr")


def own_matrices(module: nn.Module) -> list[nn.Parameter]:
    """Return the weights with two or more dimensions that `module` itself holds."""
    parameters = module.named_parameters(recurse=False)
    return [value for name, value in parameters if value.ndim >= 2 and "bias" not in name]


def counterpart_of(module: nn.Module) -> type[QuantizedLayer] | None:
    """Return the class that `module` would be converted to, or None if there is none."""
    if isinstance(module, QuantizedLayer):
        return type(module)
    if not all(weight.is_floating_point() for weight in own_matrices(module)):
        return None
    if getattr(module, "max_norm", None) is not None:  # such an embedding writes to its table
        return None
    if QExperts.accepts(module):
        return QExperts
    for base, counterpart in _COUNTERPARTS.items():
        if _computes_as(type(module), base):
            return counterpart
    return _COUNTERPARTS_BY_NAME.get(type(module).__name__)


def _computes_as(cls: type, base: type) -> bool:
    """Return whether `cls` is `base`, or a subclass that adds only harmless attributes."""
    if not issubclass(cls, base):
        return False
    subclasses = cls.__mro__[: cls.__mro__.index(base)]
    return all(name.startswith(_HARMLESS) for subclass in subclasses for name in vars(subclass))
