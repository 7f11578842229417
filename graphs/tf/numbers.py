"""The operations on each value alone."""

from typing import Any

from shardmill.graphs.tensorflow_import import tensorflow

# By their names in `tf.raw_ops`.
ONE_TO_ONE = {
    "add": "AddV2", "subtract": "Sub", "multiply": "Mul", "divide": "RealDiv",
    "floor_divide": "FloorDiv", "modulo": "FloorMod", "minimum": "Minimum", "negative": "Neg",
    "absolute": "Abs", "floor": "Floor", "ceil": "Ceil", "sqrt": "Sqrt",
    "is_nan": "IsNan", "equal": "Equal", "not_equal": "NotEqual", "less": "Less",
    "less_equal": "LessEqual", "logical_and": "LogicalAnd", "logical_or": "LogicalOr",
    "logical_not": "LogicalNot",
}  # fmt: skip


def one_to_one(op: str, *operands: Any) -> Any:
    return getattr(tensorflow().raw_ops, ONE_TO_ONE[op])(**dict(zip("xy", operands, strict=False)))


def where(rows: Any, a: Any, b: Any) -> Any:
    return tensorflow().where(rows, a, b)


def cast(values: Any, *, dtype: str) -> Any:
    return tensorflow().cast(values, dtype)


def log(values: Any) -> Any:
    """The C library's logarithm, which is what the determinant of a 1 x 1 matrix goes through.

    `tf.math.log` gives one float64 in eight another last bit in a batch than alone.
    """
    tf = tensorflow()
    is_plain = (values > 0) & tf.math.is_finite(values)
    matrices = tf.where(is_plain, values, tf.ones_like(values))[..., None, None]
    return tf.where(is_plain, tf.linalg.slogdet(matrices)[1], tf.math.log(values))


def log1p(values: Any) -> Any:
    """Keeps a NaN as it is. `tf.math.log1p` gives it other bits in a batch than alone."""
    tf = tensorflow()
    return tf.where(tf.math.is_nan(values), values, tf.math.log1p(values))
