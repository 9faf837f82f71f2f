"""Integer codes in the 32-bit words of compressed-tensors, and decoding that library's weights.

A code of 3, 5, 6 or 7 bits may not fit the rest of a word. Version 0.17 then starts a new word. In
0.21, in vLLM and in our files, the code runs on into the next.
"""

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor, pack_to_int32
from compressed_tensors.quantization import QuantizationScheme
from torch import Tensor

from qat.qtypes.codes import pack_bits, unpack_bits

IN_WORDS = "pack-quantized"


def decode(tensors: dict[str, Tensor], scheme: QuantizationScheme, layout: str) -> Tensor:
    """The weight, by the library's own code, whichever version wrote the words."""
    bits, tensors = scheme.weights.num_bits, dict(tensors)
    if layout == IN_WORDS and 32 % bits:
        rows, columns = tensors["weight_shape"].tolist()
        words, zeros = tensors["weight_packed"], tensors.get("weight_zero_point")
        padded = words.shape[1] > -(-columns * bits // 32)
        if padded != pads_words(bits):
            values = _from_words(words, bits, columns, padded)
            tensors["weight_packed"] = pack_to_int32(values, bits)
            if zeros is not None and zeros.dtype == torch.int32:
                values = _from_words(zeros.T, bits, rows, padded).T
                tensors["weight_zero_point"] = pack_to_int32(values, bits, 0)
    compressor = BaseCompressor.get_value_from_registry(layout)
    weight: Tensor = compressor.decompress(tensors, scheme)["weight"]
    return weight


def pads_words(bits: int) -> bool:
    """Whether the installed library leaves some bits of a word unused."""
    return bool(pack_to_int32(torch.zeros(1, 32, dtype=torch.int8), bits).numel() != bits)


def in_words(values: Tensor, bits: int) -> Tensor:
    """Each row's signed values as one run of bits, in int32."""
    rows, columns = values.shape
    codes = F.pad(values.int() + (1 << bits - 1), (0, -columns % 32))
    words = pack_bits(codes, bits).view(torch.int32).view(rows, -1)
    return words[:, : -(-columns * bits // 32)]


def _from_words(words: Tensor, bits: int, columns: int, padded: bool) -> Tensor:
    if padded:
        codes = words[..., None] >> bits * torch.arange(32 // bits).int() & (1 << bits) - 1
    else:
        whole = F.pad(words, (0, -words.shape[1] % bits)).flatten()
        codes = unpack_bits(whole.view(torch.uint8), bits, whole.numel() * 32 // bits)
    return (codes.reshape(len(words), -1)[:, :columns].int() - (1 << bits - 1)).to(torch.int8)
