"""PyTorch's tensors and NumPy's arrays as views of each other, in any type."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from tensorkiln.frontend.pytorch.table import element_type

_WORDS = {1: torch.uint8, 2: torch.int16}  # In which NumPy and PyTorch can exchange narrow floats.


def as_array(tensor: Any) -> np.ndarray[Any, Any]:
    """In row-major order, and so a copy only if the tensor is not."""
    if tensor.is_floating_point() and tensor.itemsize in _WORDS:
        words = tensor.detach().resolve_neg().contiguous().view(_WORDS[tensor.itemsize])
        return np.asarray(words.numpy(force=True)).view(element_type(tensor.dtype).numpy)
    return np.asarray(tensor.contiguous().numpy(force=True))


def from_numpy(array: np.ndarray[Any, Any], dtype: Any) -> Any:
    if array.dtype.isbuiltin == 1:
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(f"i{array.itemsize}")).view(dtype)
