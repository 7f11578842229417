"""Converts a batch to the raw features that a stored transform graph was saved for."""

from collections.abc import Collection
from dataclasses import replace

import pyarrow as pa

from shardmill.graphs.description import GraphDescription
from shardmill.rows.batches import Batch
from shardmill.schemas.columns.coded import decode_dictionaries
from shardmill.schemas.convert.casts import CellRules
from shardmill.schemas.convert.conform import conform
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import RowSchema


def fit_to_graph(batch: Batch, schema: RowSchema, graph: GraphDescription) -> None:
    """Types rows of `schema` as a stored graph takes them, and rejects those that don't fit."""
    if graph.raw != schema and len(batch.rows):
        needed = {name for names in graph.needs.values() for name in names}
        batch.table, faults = _as_raw(decode_dictionaries(batch.table), schema, graph.raw, needed)
        batch.reject(faults)


def _as_raw(
    table: pa.Table, have: RowSchema, raw: RowSchema, needed: Collection[str]
) -> tuple[pa.Table, list[Fault]]:
    """The batch as the features that a graph was saved for. An optional one may be lacking."""
    columns, faults = {}, []
    for feature in raw.features:
        if feature.name in table.schema.names:
            columns[feature.name], misfits = conform(
                table[feature.name], have[feature.name], feature, CellRules(())
            )
            faults += [
                replace(fault, fix="fix the value, or fit the transforms anew") for fault in misfits
            ]
        elif feature.optional and feature.name in needed:
            columns[feature.name] = pa.nulls(len(table), feature.column_type)
    return pa.table(columns), faults
