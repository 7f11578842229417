"""Decodes Example and SequenceExample records that other tools wrote."""

import itertools
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.records.example.encode import encode
from shardmill.records.example.layout import Slot, layout_of, wire_of
from shardmill.records.example.tfx_bsl_internals import sequence_example_decoder
from shardmill.schemas.columns.arrow_tree import Tree
from shardmill.schemas.convert.casts import CellRules
from shardmill.schemas.convert.conform import conform
from shardmill.schemas.convert.tensor_bytes import is_serialized
from shardmill.schemas.errors import DamagedError
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature, RowSchema

# The decoder gathers a SequenceExample's feature lists in a struct column of this name.
_LISTS = "##SEQUENCE##"
_CONTROL = re.compile(r"[\0-\x08\x0e-\x1f]")
# The length of a SequenceExample that has no features.
_EMPTY_BYTES = 4


def decode_foreign(
    records: Sequence[bytes],
) -> tuple[list[tuple[pa.Table, np.ndarray]], list[Fault]]:
    """Decodes records to tables, each with its rows' positions, and faults for the others.

    A feature is a column of lists, and a feature list a column of lists of lists. Null stands for
    a feature that is absent or has no kind. An Example is a SequenceExample with only a context.
    """
    decoder = sequence_example_decoder(_LISTS)
    tables = []
    # Protobuf passes over fields that it doesn't know, so any other message would parse as empty.
    others = [at for at, record in enumerate(records) if record[:1] not in (b"", b"\n", b"\x12")]
    faults = [_not_an_example(at, records[at]) for at in others]
    bounds = itertools.pairwise([-1, *others, len(records)])
    pending = [(last + 1, stop) for last, stop in bounds if last + 1 < stop][::-1]
    while pending:
        start, stop = pending.pop()
        try:
            batch = decoder.DecodeBatch(list(records[start:stop]))
            columns = dict(zip(batch.schema.names, batch.columns, strict=True))
            if (lists := columns.pop(_LISTS, None)) is not None:
                for name, column in zip(lists.type.names, lists.flatten(), strict=True):
                    columns[f"{name}$steps" if name in columns else name] = column
            _check_names(columns, records[start:stop])
        except (RuntimeError, ValueError):
            # Either a record is broken or another message, or two disagree on a feature's kind.
            if stop - start > 1:
                pending += [((start + stop) // 2, stop), (start, (start + stop) // 2)]
            else:
                faults.append(_not_an_example(start, records[start]))
            continue
        empty = pa.Table.from_struct_array(pa.array([{}] * (stop - start), pa.struct([])))
        table = pa.table(dict(sorted(columns.items()))) if columns else empty
        tables.append((table, np.arange(start, stop)))
    return tables, faults


def _check_names(names: Collection[str], records: Sequence[bytes]) -> None:
    """Raises ValueError if the records seem to be other messages that parsed as Examples.

    The signs are control characters in feature names, or records with content but no features.
    """
    if any(map(_CONTROL.search, names)) or (not names and max(map(len, records)) > _EMPTY_BYTES):
        raise ValueError("not an Example")


def _not_an_example(row: int, record: bytes) -> Fault:
    reason = "this is not a tf.train.Example or SequenceExample"
    if is_serialized(record):
        fix = "give files of nothing but such tensors to `shardmill build`"
        return Fault(row, None, f"{reason}, but a serialized tensor", fix)
    return Fault(row, None, reason, "write it as one, or parse it with a `format: FILE.py:NAME`")


def transcode(
    records: Sequence[bytes],
    schema: RowSchema,
    adopted: Mapping[str, Any],
    absent: Collection[str],
    name: str,
) -> np.ndarray:
    """Re-encodes an adopted shard's records in our layout, so that the usual decoders apply."""
    tables, faults = decode_foreign(records)
    result = np.empty(len(records), object)
    for table, positions in tables:
        tree, columns = Tree(table), {}
        tree.rows = len(positions)
        for feature in (feature for feature in schema.features if feature.name not in absent):
            lists = 2 if feature.name in adopted["feature_lists"] else 1
            column, have, strays = tree.extract((feature.name, *[None] * lists), feature.name)
            columns[feature.name], misfits = conform(column, have, feature, CellRules())
            faults += strays + misfits
        if not faults:
            result[positions] = encode(schema, layout_of(schema), pa.table(columns)).to_numpy(False)
    if faults:
        raise DamagedError(
            f"{name} no longer holds what was adopted: {faults[0].reason}. Adopt it again."
        )
    return result


def plain_slot(feature: Feature) -> Slot:
    """The one key that holds a feature in another tool's records."""
    return Slot(feature.name, "values", wire_of(feature), feature.size)


def schema_of(schema: RowSchema, adopted: Mapping[str, Any]) -> Any:
    """The Schema proto of adopted records, with feature lists in a struct as tfx-bsl has them."""
    from tensorflow_metadata.proto.v0 import schema_pb2

    from shardmill.records.schema_proto import to_proto

    def described(features: list[Feature]) -> Any:
        return to_proto(RowSchema(tuple(features)), {f.name: (plain_slot(f),) for f in features})

    lists = [f for f in schema.features if f.name in adopted["feature_lists"]]
    proto = described([f for f in schema.features if f not in lists])
    if lists:
        steps = [replace(f, kind="dense", shape=(None,), nullable=(0,)) for f in lists]
        struct = proto.feature.add(name=_LISTS, type=schema_pb2.STRUCT).struct_domain
        struct.feature.extend(described(steps).feature)
    return proto
