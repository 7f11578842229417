"""Converts the NumPy values that PyTorch's DataLoader can't convert by itself."""

import sys
from collections.abc import Mapping
from typing import Any

import numpy as np

# The dtypes whose values need `for_torch`.
DTYPES_TO_CONVERT = frozenset({"bfloat16", "uint64"})


def for_torch(value: Any) -> Any:
    """Converts the values in a row or a batch that PyTorch's DataLoader would fail on.

    Other values stay as they are. Nothing is converted unless PyTorch has been imported.
    """
    if isinstance(value, Mapping):
        return {key: for_torch(member) for key, member in value.items()}
    if isinstance(value, tuple):
        members = map(for_torch, value)
        return value._make(members) if hasattr(value, "_make") else tuple(members)
    if not isinstance(value, np.ndarray | np.generic) or "torch" not in sys.modules:
        return value
    torch = sys.modules["torch"]
    if value.dtype.name == "bfloat16":
        return torch.from_numpy(np.array(value).view(np.int16)).view(torch.bfloat16)
    is_subclass = isinstance(value, np.ndarray) and hasattr(value, "numpy")
    return np.asarray(value) if is_subclass or isinstance(value, np.uint64) else value
