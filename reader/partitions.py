"""`Dataset.where`: chooses partitions by their values, without reading a row."""

import pyarrow as pa

from shardmill.records.files import storage
from shardmill.records.manifest import Stored
from shardmill.records.partitions import column_of, narrowed
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.features import RowSchema
from shardmill.schemas.language.expression import Expression


def where(stored: Stored, text: str) -> Stored:
    if (partitioning := stored.manifest.partitioning) is None:
        raise UsageError(
            f"`where` chooses partitions, and {storage.shown(stored.root)} has none. "
            "Build it with a `partition`, such as `partition: {by: day}`."
        )
    feature, segments = partitioning.feature, stored.segments or ()
    if not isinstance(text, str):
        raise UsageError(
            f'`where` takes text, such as "{feature.name} >= ...", not {quoted(text)}.'
        )
    expression, schema = Expression(text, "where"), RowSchema((feature,))
    if others := sorted(
        expression.names() & stored.manifest.schema.by_name.keys() - {feature.name}
    ):
        raise UsageError(
            f"`where` chooses whole partitions, so it can name {quoted(feature.name)} but not "
            f"{quoted(others[0])}. Filter the rows as you read them, or build a dataset from this "
            "one with a `filter`."
        )
    expression.check(schema)
    table = pa.table({feature.name: column_of((s.value for s in segments), feature)})
    chosen = expression.evaluate(table, schema, UsageError)
    return narrowed(stored, (s for s, is_chosen in zip(segments, chosen, strict=True) if is_chosen))
