"""Number formats: descriptors, the quantizer and its kernels, and packing.

`descriptor.py` parses a name such as "nvfp4" into a `Format` of `table.py`. A format is an element
(`elements.py`), a shape of block (`blocks.py`) and a scale rule (`scales.py`, `rules.py`).
`reference.py` is the quantizer in plain torch, and the best place to start reading. The kernels in
`kernels/` give the same bits faster, and `ops.py` stands in front of them all.
"""

from qat.qtypes.custom import register_format
from qat.qtypes.descriptor import QType
from qat.qtypes.ops import fake_quantize
from qat.qtypes.packing import PackedTensor, pack

__all__ = ["PackedTensor", "QType", "fake_quantize", "pack", "register_format"]
