"""Number formats: descriptors, the quantizer and its kernels, and packing."""

from qat.qtypes.custom import register_format
from qat.qtypes.descriptor import QType
from qat.qtypes.ops import fake_quantize
from qat.qtypes.packing import PackedTensor, pack

__all__ = ["PackedTensor", "QType", "fake_quantize", "pack", "register_format"]
