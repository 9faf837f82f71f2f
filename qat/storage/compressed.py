"""Packs integer codes into the 32-bit words of compressed-tensors, and decodes its weights.

A code of 3, 5, 6 or 7 bits may not fit the rest of a word. Version 0.17 then starts a new word,
which we call padded. In 0.21, in vLLM and in our files, the code runs on into the next.
"""

import math

import torch
import torch.nn.functional as F
from compressed_tensors.compressors import BaseCompressor, pack_to_int32
from compressed_tensors.quantization import QuantizationScheme
from torch import Tensor

from qat.qtypes.codes import pack_bits, unpack_bits

IN_WORDS = "pack-quantized"
"""The library's name for the layout with integer codes in words."""

_WORD_BITS = 32


def decode(tensors: dict[str, Tensor], scheme: QuantizationScheme, layout: str) -> Tensor:
    """Decode one layer's weight with the library's own code, whichever version wrote the words."""
    tensors = dict(tensors)
    bits = scheme.weights.num_bits
    if layout == IN_WORDS and _WORD_BITS % bits != 0:
        tensors |= _repacked_for_library(tensors, bits)
    compressor = BaseCompressor.get_value_from_registry(layout)
    weight: Tensor = compressor.decompress(tensors, scheme)["weight"]
    return weight


def pads_words(bits: int) -> bool:
    """Return whether the installed library leaves some bits of a word unused."""
    words = pack_to_int32(torch.zeros(1, _WORD_BITS, dtype=torch.int8), bits)
    return bool(words.numel() != bits)


def in_words(values: Tensor, bits: int) -> Tensor:
    """Pack each row's signed values as one run of bits, in int32 words."""
    rows, columns = values.shape
    codes = values.int() + _zero_code(bits)
    codes = F.pad(codes, (0, -columns % _WORD_BITS))  # so that each row ends with a word
    words = pack_bits(codes, bits).view(torch.int32).view(rows, -1)
    return words[:, : _word_count(columns, bits)]


def _repacked_for_library(tensors: dict[str, Tensor], bits: int) -> dict[str, Tensor]:
    """Return anew the tensors whose words are not laid out as the installed library expects."""
    rows, columns = tensors["weight_shape"].tolist()
    words = tensors["weight_packed"]
    is_padded = words.shape[1] > _word_count(columns, bits)
    if is_padded == pads_words(bits):
        return {}
    repacked = {"weight_packed": pack_to_int32(_from_words(words, bits, columns, is_padded), bits)}
    zero_points = tensors.get("weight_zero_point")
    if zero_points is not None and zero_points.dtype == torch.int32:  # they run down the columns
        values = _from_words(zero_points.T, bits, rows, is_padded).T
        repacked["weight_zero_point"] = pack_to_int32(values, bits, 0)
    return repacked


def _from_words(words: Tensor, bits: int, columns: int, is_padded: bool) -> Tensor:
    """Unpack the first `columns` signed values of each row of words."""
    if is_padded:
        shifts = bits * torch.arange(_WORD_BITS // bits).int()
        codes = (words[..., None] >> shifts) & (2**bits - 1)
    else:
        # A run of `bits` words holds exactly 32 codes.
        full_runs = F.pad(words, (0, -words.shape[1] % bits)).flatten()
        count = full_runs.numel() * _WORD_BITS // bits
        codes = unpack_bits(full_runs.view(torch.uint8), bits, count)
    codes = codes.reshape(len(words), -1)[:, :columns]
    return (codes.int() - _zero_code(bits)).to(torch.int8)


def _zero_code(bits: int) -> int:
    return 1 << (bits - 1)


def _word_count(values: int, bits: int) -> int:
    return math.ceil(values * bits / _WORD_BITS)
