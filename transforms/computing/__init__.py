"""Expressions as TensorFlow operations, which give what `filter` gives on Arrow."""
