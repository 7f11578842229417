"""`Dataset.where`: chooses partitions by their values, without reading a row."""

from collections.abc import Sequence

import pyarrow as pa

from shardmill.records.files import storage
from shardmill.records.manifest import Stored, Value
from shardmill.records.versions.partitions import column_of, narrowed
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.features import Feature, RowSchema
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
    expression = Expression(text, "where")
    if others := sorted(
        expression.names() & stored.manifest.schema.by_name.keys() - {feature.name}
    ):
        raise UsageError(
            f"`where` chooses whole partitions, so it can name {quoted(feature.name)} but not "
            f"{quoted(others[0])}. Filter the rows as you read them, or build a dataset from this "
            "one with a `filter`."
        )
    chosen = set(matching(expression, [segment.value for segment in segments], feature))
    return narrowed(stored, (segment for segment in segments if segment.value in chosen))


def matching(
    expression: Expression, values: Sequence[Value], feature: Feature | None
) -> list[Value]:
    """The partitions' values for which a condition is true. With no `feature`, it can name none."""
    schema = RowSchema((feature,) if feature else ())
    expression.check(schema)
    columns = {feature.name: column_of(values, feature)} if feature else {"": pa.nulls(len(values))}
    chosen = expression.evaluate(pa.table(columns), schema, UsageError)
    return [value for value, is_chosen in zip(values, chosen, strict=True) if is_chosen]
