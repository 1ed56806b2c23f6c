"""Between torch and numpy, keeping the dtypes that numpy lacks."""

from __future__ import annotations

import warnings

import numpy as np
import torch

_NARROW_NAMES = ("bfloat16", "float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz")
_NARROW = {name: getattr(torch, name) for name in _NARROW_NAMES}
_BITS = {1: torch.int8, 2: torch.int16}


def to_numpy(tensor: torch.Tensor) -> np.ndarray:
    """Return the tensor on the host, sharing its memory where possible."""
    if tensor.is_quantized:
        tensor = tensor.dequantize()
    if tensor.layout != torch.strided:
        tensor = tensor.to_dense()
    if tensor.dtype in _NARROW.values():
        import ml_dtypes  # slow to import, and float32 does without

        bits = tensor.detach().cpu().view(_BITS[tensor.dtype.itemsize])
        return bits.numpy().view(getattr(ml_dtypes, dtype_name(tensor.dtype)))
    return tensor.numpy(force=True)


def to_torch(array: np.ndarray) -> torch.Tensor:
    """Return a tensor that shares the array's memory where possible; do not write to it."""
    if any(stride < 0 for stride in array.strides) or not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The given NumPy array is not writable")
        narrow = _NARROW.get(array.dtype.type.__name__)
        if narrow is not None:
            return torch.from_numpy(array.view(f"i{array.dtype.itemsize}")).view(narrow)
        return torch.from_numpy(array)


def dtype_name(dtype: torch.dtype | np.dtype) -> str:
    """Spell a dtype of either library the same way."""
    return str(dtype).removeprefix("torch.")
