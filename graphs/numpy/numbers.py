"""The operations on each value alone, which give the bits that TensorFlow gives."""

from typing import Any

import numpy as np
import pyarrow.compute as pc

from shardmill.graphs.numpy.text import as_arrow

ONE_TO_ONE = {
    "add": np.add, "subtract": np.subtract, "multiply": np.multiply, "divide": np.divide,
    "floor_divide": np.floor_divide, "modulo": np.mod, "minimum": np.minimum,
    "negative": np.negative, "absolute": np.absolute, "floor": np.floor, "ceil": np.ceil,
    "sqrt": np.sqrt, "log1p": np.log1p, "is_nan": np.isnan, "equal": np.equal,
    "not_equal": np.not_equal, "less": np.less, "less_equal": np.less_equal,
    "logical_and": np.logical_and, "logical_or": np.logical_or, "logical_not": np.logical_not,
    "where": np.where,
}  # fmt: skip
# The same operations, where their operands are text.
ON_TEXT: dict[str, Any] = {
    "equal": lambda a, b: np.asarray(pc.equal(as_arrow(a), as_arrow(b))),
    "not_equal": lambda a, b: np.asarray(pc.not_equal(as_arrow(a), as_arrow(b))),
    "where": lambda rows, a, b: pc.if_else(rows, as_arrow(a), as_arrow(b)),
}


def cast(values: np.ndarray, *, dtype: str) -> np.ndarray:
    if dtype in ("float16", "bfloat16"):  # TensorFlow rounds to float32 first.
        values = values.astype(np.float32)
    return values.astype(dtype)


def log(values: np.ndarray) -> Any:
    """The C library's logarithm. NumPy's own has other last bits on some processors."""
    return pc.ln(values.ravel()).to_numpy().reshape(values.shape)


def flushed(values: np.ndarray, *, least: Any) -> np.ndarray:
    """The values, with a zero of the same sign for each that is nearer to 0 than `least`."""
    return values * (np.absolute(values) >= least)
