"""Quantization-aware training for PyTorch and Hugging Face models.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that the command
line starts without torch.
"""

import lazy_loader

from qat.integrations import registration

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)

# This lets transformers' `from_pretrained` open our packed and prepared checkpoints.
registration.install()
