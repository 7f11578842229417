"""Adds up counts of values in an exchange. One table carries those of many features.

Its columns are `feature`, a number; `value`, as text; and `count`.
"""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from shardmill.rows.operations.tracked_rows import first_of_each, group_numbers
from shardmill.schemas.columns.parts import contiguous


def stacked(summaries: Sequence[pa.Table]) -> pa.Table:
    """Concatenates tables of `value` and `count`. Each one's position becomes its `feature`."""
    values = [_as_text(contiguous(summary["value"])) for summary in summaries]
    features = np.repeat(np.arange(len(values), dtype=np.int32), list(map(len, values)))
    counts = np.concatenate([summary["count"].to_numpy() for summary in summaries])
    return pa.table({"feature": features, "value": pa.concat_arrays(values), "count": counts})


def unstacked(table: pa.Table, kind: pa.DataType) -> pa.Table:
    """The `value` and `count` of one feature's rows, with values of their own type again."""
    values = table["value"]
    values = values if kind == pa.large_binary() else values.cast(pa.large_string()).cast(kind)
    return pa.table({"value": values, "count": table["count"]})


def summed(table: pa.Table) -> pa.Table:
    """Adds up the counts, leaving one row for each value of each feature."""
    groups = group_numbers(
        pa.array(group_numbers(table["value"]) << 32 | table["feature"].to_numpy())
    )
    firsts = first_of_each(groups)
    counts = np.zeros(len(firsts), np.int64)
    np.add.at(counts, groups, table["count"].to_numpy())
    at = table.schema.get_field_index("count")
    return table.take(firsts).set_column(at, "count", pa.array(counts))


def _as_text(values: pa.Array) -> pa.Array:
    """Values as the bytes of their text.

    Nothing is lost, since Arrow writes a number with all the digits that it takes to read it back.
    """
    if values.type == pa.large_binary():
        return values
    return values.cast(pa.large_string()).cast(pa.large_binary())
