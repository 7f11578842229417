"""Makes a column hold a given feature, or says exactly which rows can't."""

import json
from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.schemas.columns.parts import (
    Parts,
    contiguous,
    offsets_of,
    put_together,
    take_apart,
    validity,
)
from shardmill.schemas.columns.tensor_columns import dense_column, with_gaps
from shardmill.schemas.convert import casts
from shardmill.schemas.convert.casts import CellRules
from shardmill.schemas.convert.number_cells import without_default_missing
from shardmill.schemas.convert.reshaping import reshape
from shardmill.schemas.convert.tensor_bytes import is_serialized, unpack_tensor
from shardmill.schemas.dtypes import BYTES, STRING
from shardmill.schemas.errors import quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature

Conformed = tuple[pa.Array, list[Fault]]
_SHAPE_FIX = "fix the value, or declare the shape that it has"


def conform(column: pa.Array, have: Feature, want: Feature, rules: CellRules) -> Conformed:
    """Converts a column of `have` to one of `want`. Rows with a fault come back null."""
    column = contiguous(column)
    if column.null_count == len(column):
        nulls = pa.nulls(len(column), want.column_type)
        return nulls, [] if want.optional else _required(np.arange(len(column)), want, 0)
    if have.dtype == BYTES and have.shape == (None,) and _packs_tensors(column, have, want, rules):
        # An Example holds even one byte string in a list.
        single = Feature(have.name, BYTES, nullable=(0,))
        packed = reshape(take_apart(have, column), have, single)
        if isinstance(packed, Parts):
            column, have = put_together(single, packed), single
    if have.dtype == BYTES and have.rank and want.rank and not want.dtype.is_text:
        column, have, faults = _from_strings(take_apart(have, column), want, rules)
        return _conform_remaining(
            faults, column, have, want, replace(rules, missing=None, encoding=None)
        )
    if have.is_scalar and want.is_scalar:
        return _scalars(column, have, want, rules)
    if have.is_scalar and (have.dtype == STRING or _packs_tensors(column, have, want, rules)):
        unpack = _from_json if have.dtype == STRING else _from_bytes
        column, have, faults = unpack(casts.without_missing(column, have.dtype, rules), want, rules)
        rules = replace(rules, missing=None, encoding=None)
        return _conform_remaining(faults, column, have, want, rules)
    parts, faults = _cast_leaves(take_apart(have, column), have, want, rules)
    shaped = reshape(parts, replace(have, dtype=want.dtype), want)
    if not isinstance(shaped, Parts):
        misfits = [
            Fault(row, want.name, f"the value {why}", _SHAPE_FIX) for row, why in shaped.items()
        ]
        return _conform_remaining(faults + misfits, column, have, want, rules)
    for level in shaped.valid.keys() - set(want.nullable):
        faults += _required(
            shaped.rows_of(np.flatnonzero(~shaped.valid[level]), level), want, level
        )
    if faults:
        return _conform_remaining(faults, column, have, want, rules)
    return put_together(want, shaped), []


def _packs_tensors(column: pa.Array, have: Feature, want: Feature, rules: CellRules) -> bool:
    """Whether each byte string holds a whole value of `want`, rather than being one."""
    if have.dtype != BYTES:
        return False
    if rules.encoding or (want.rank and not want.dtype.is_text):
        return True
    values = take_apart(have, column.drop_null()[:1]).values
    unpacks = bool(want.rank) or want.dtype != BYTES
    return unpacks and len(values) == 1 and is_serialized(values[0].as_py())


def _scalars(column: pa.Array, have: Feature, want: Feature, rules: CellRules) -> Conformed:
    """`conform` for a scalar feature that is to stay a scalar."""
    if _packs_tensors(column, have, want, rules):
        column, have, faults = _from_bytes(column, want, rules)
        return _conform_remaining(faults, column, have, want, replace(rules, encoding=None))
    result, misfits = casts.cast(column, have.dtype, want.dtype, rules)
    faults = _mistyped(column, misfits, misfits, have, want)
    if result.null_count > len(misfits) and not want.optional:
        missing = np.flatnonzero(np.asarray(result.is_null()))
        faults += _required(np.setdiff1d(missing, misfits), want, 0)
    return result, faults


def _cast_leaves(
    parts: Parts, have: Feature, want: Feature, rules: CellRules
) -> tuple[Parts, list[Fault]]:
    """Converts the single values to the wanted dtype, and leaves their arrangement as it is."""
    if have.dtype == want.dtype and not (rules.missing or rules.strip_spaces):
        return parts, []
    depth = len(parts.offsets)
    leaves = have.dtype.to_array(parts.values, parts.valid.get(depth))
    # A dense tensor has no way to miss one value, so there the spellings stand for themselves.
    rules = rules if have.kind == "ragged" or not depth else replace(rules, missing=())
    result, misfits = casts.cast(leaves, have.dtype, want.dtype, rules)
    valid = dict(parts.valid)
    if (there := validity(result)) is not None:
        valid[depth] = there
    faults = _mistyped(leaves, misfits, parts.rows_of(misfits), have, want)
    return replace(parts, values=want.dtype.to_values(result), valid=valid), faults


def _conform_remaining(
    faults: list[Fault], column: pa.Array, have: Feature, want: Feature, rules: CellRules
) -> Conformed:
    """Conforms the rows that have no fault yet, and puts null in place of the others."""
    if not faults:
        return conform(column, have, want, rules)
    good = np.ones(len(column), bool)
    good[[fault.row for fault in faults]] = False
    result, more = conform(column.filter(good), have, want, rules)
    rows = np.flatnonzero(good)
    faults = faults + [replace(fault, row=int(rows[fault.row])) for fault in more]
    return with_gaps(result, good), faults


def _from_bytes(
    column: pa.Array, want: Feature, rules: CellRules
) -> tuple[pa.Array, Feature, list[Fault]]:
    """Unpacks a tensor from each row's bytes. Returns the column, its feature and faults."""
    tensors: list[np.ndarray | None] = []
    faults = []
    rank = None
    for row, data in enumerate(column.to_pylist()):
        tensors.append(None)
        try:
            if data is not None:
                tensor = unpack_tensor(data, want.dtype, rules.encoding)
                rank = tensor.ndim if rank is None else rank
                if tensor.ndim != rank:
                    raise ValueError(f"this tensor has rank {tensor.ndim}, and others rank {rank}")
                tensors[-1] = tensor
        except ValueError as error:
            faults.append(
                Fault(row, want.name, str(error), "check the declared dtype and encoding")
            )
    dtype = BYTES if want.dtype.is_text else want.dtype
    have = Feature(want.name, dtype, shape=(None,) * (rank or 0))
    return dense_column(have, tensors), have, faults


def _from_strings(
    parts: Parts, want: Feature, rules: CellRules
) -> tuple[pa.Array, Feature, list[Fault]]:
    """Unpacks rows of several byte strings, such as the steps of a feature list.

    Each byte string packs entries of its row's list. Returns the column, its feature and faults.
    """
    strings, faults = parts.values.to_pylist(), []
    entries, size = [], replace(want, kind="dense", shape=want.shape[1:]).size
    for row, data in zip(parts.rows_of(np.arange(len(strings))).tolist(), strings, strict=True):
        try:
            values = unpack_tensor(data or b"", want.dtype, rules.encoding).reshape(-1)
            if size and len(values) % size:
                raise ValueError(f"{len(values):,} values don't fit {want.describe()}")
        except ValueError as error:
            values = np.empty(0, want.dtype.numpy)
            faults.append(Fault(row, want.name, str(error), "check the declared dtype and shape"))
        entries.append(values)
    ends, starts = offsets_of(np.array([*map(len, entries)], np.int64)), parts.row_offsets()
    offsets = [ends[starts]] if size else [starts, ends]
    have = Feature(want.name, want.dtype, "ragged", (None,) * len(offsets), (0,))
    flat = np.concatenate([np.empty(0, want.dtype.numpy), *entries])
    valid = {0: parts.valid[0]} if 0 in parts.valid else {}
    return put_together(have, Parts(flat, offsets, valid)), have, faults


def _from_json(
    column: pa.Array, want: Feature, rules: CellRules
) -> tuple[pa.Array, Feature, list[Fault]]:
    """Parses text cells such as `[1, 2]` as lists. Returns the column, its feature and faults.

    The numbers stay text for now, so that none is rounded.
    """
    column = without_default_missing(column) if rules.missing is None else column
    have = Feature(want.name, STRING, "ragged", (None,) * want.rank)
    flat = replace(have, shape=(None,))
    lists, faults = [], []
    for row, text in enumerate(column.to_pylist()):
        try:
            lists.append(
                text and json.loads(text, parse_int=str, parse_float=str, parse_constant=str)
            )
        except (ValueError, RecursionError):
            lists.append(text)
        if text is not None and not isinstance(lists[-1], list):
            lists[-1] = None
            faults.append(Fault(row, want.name, f"{quoted(text)} is not a list such as [1, 2]"))
    if not any(isinstance(item, list) for items in lists for item in items or ()):
        have = flat
    for row, items in enumerate(lists):
        try:
            lists[row] = _as_text(items, have.rank)
        except TypeError:
            lists[row] = None
            faults.append(Fault(row, want.name, f"the value is not {want.describe()}", _SHAPE_FIX))
    return pa.array(lists, have.column_type), have, faults


def _as_text(item: object, depth: int) -> object:
    """Parsed JSON lists with their values as text. Raises TypeError unless `depth` deep."""
    if item is None:
        return None
    if isinstance(item, dict) or isinstance(item, list) != (depth > 0):
        raise TypeError
    return [_as_text(member, depth - 1) for member in item] if isinstance(item, list) else str(item)


def _mistyped(
    leaves: pa.Array, misfits: np.ndarray, rows: np.ndarray, have: Feature, want: Feature
) -> list[Fault]:
    """A fault for each of the `misfits`: the values that couldn't be cast to the wanted dtype."""
    if not len(misfits):
        return []
    values = have.dtype.to_natural(have.dtype.to_values(leaves.take(misfits)))
    name = (
        f"{'an' if want.dtype.family == 'int' and want.dtype.name[0] == 'i' else 'a'} {want.dtype}"
    )
    fix = f"fix the value, or declare the column as {have.dtype}"
    return [
        Fault(int(row), want.name, f"{quoted(value)} is not {name}", fix)
        for row, value in zip(rows, values, strict=True)
    ]


def _required(rows: np.ndarray, want: Feature, level: int) -> list[Fault]:
    """A fault for each of the `rows`, which miss a value at a level where none may be missing."""
    reason = "a value inside it is missing" if level else "the value is missing"
    fix = "fill it in" + ("" if level else ", or declare the column as `optional: true`")
    return [Fault(int(row), want.name, reason, fix) for row in rows]
