"""An expression's functions of text, in a graph."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensor

# No letter beyond the first two planes has a case.
_CASED = (range(0xD800), range(0xE000, 0x20000))


def in_case(values: Tensor, change: Callable[..., Any]) -> Tensor:
    """Changes the case of text letter by letter, exactly as the Arrow function `change` does.

    TensorFlow's own function would turn "ß" into "SS".
    """
    tf, (before, after) = tensorflow(), _case_table(change)
    decoded = tf.strings.unicode_decode(values, "UTF-8")
    points = decoded.flat_values
    at = tf.minimum(tf.searchsorted(before, points), len(before) - 1)
    changed = tf.where(tf.gather(before, at) == points, tf.gather(after, at), points)
    return tf.strings.unicode_encode(decoded.with_flat_values(changed), "UTF-8")


@functools.cache
def _case_table(change: Callable[..., Any]) -> tuple[np.ndarray, np.ndarray]:
    """The code points that `change` alters, in rising order, and what each becomes."""
    before = np.concatenate(_CASED).astype("<i4")
    text = change(pa.scalar(before.tobytes().decode("utf-32-le"))).as_py()
    after = np.frombuffer(text.encode("utf-32-le"), "<i4")
    return before[before != after], after[before != after]


def has(values: Tensor, name: str, pattern: str) -> Tensor:
    """Whether each text has `pattern`, by `contains`, `startswith`, `endswith` or `matches`."""
    if name != "matches":
        pattern = "".join(rf"\x{{{ord(letter):x}}}" for letter in pattern)
    before, after = (r"\C*" * (name != end) for end in ("startswith", "endswith"))
    return tensorflow().strings.regex_full_match(values, f"{before}(?:{pattern}){after}")
