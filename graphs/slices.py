"""Runs transforms on a batch a few rows at a time: to bound memory, and to isolate bad images.

A TensorFlow graph can't catch an error, so one broken file fails all the rows that run with it.
"""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np
import pyarrow as pa

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.schemas.columns import sizes
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature

Result = TypeVar("Result")
Applied = tuple[pa.Table, list[Fault]]
# Into how many parts a slice that fails is cut.
_PARTS = 8
# How many rows are tried, to see how large the results are.
_SAMPLE_ROWS = 16


def in_slices(
    run: Callable[[pa.Table], Result], table: pa.Table, rows: int | None, images: Sequence[str]
) -> Iterator[tuple[int, Result]]:
    """Calls `run` on slices of at most `rows` rows, and yields each one's first row and result.

    If `run` fails on a value in one of the columns `images`, that value is replaced by empty bytes.
    The decoder reports those as a fault, and doesn't raise.
    """
    images = [name for name in images if name in table.column_names]
    if rows and table.num_rows > rows:
        for start in range(0, table.num_rows, rows):
            for at, result in in_slices(run, table.slice(start, rows), None, images):
                yield start + at, result
        return
    if not images:
        yield 0, run(table)
        return
    try:
        result = run(table)
    except tensorflow().errors.OpError:
        if table.num_rows > 1:
            yield from in_slices(run, table, -(-table.num_rows // _PARTS), images)
            return
        result = _without_the_image(run, table, images)
    yield 0, result


def applied_in_parts(
    apply: Callable[[pa.Table], Applied],
    table: pa.Table,
    rows: int | None,
    images: Sequence[str],
    made: Sequence[Feature],
) -> Iterator[Applied]:
    """Calls `apply` on slices of a table, and yields the results in parts of bounded size.

    `made` are the features that it computes. A fault's row counts from the start of its part.
    """
    first_parts = sizes.WHOLE_PARTS
    if not rows or rows > _SAMPLE_ROWS:
        fitting = max(1, sizes.PART_BYTES // max(1, _row_bytes(apply, table, images, made)))
        if len(table) > sizes.WHOLE_PARTS * fitting:
            rows, first_parts = min(rows or fitting, fitting), 1

    def size_of(result: Applied) -> int:
        return int(result[0].nbytes) if rows else 0

    results: Iterator[Applied] = (result for _, result in in_slices(apply, table, rows, images))
    first = collections.deque(next(sizes.in_parts(results, size_of, first_parts)))
    if (
        sum(len(result[0]) for result in first) < len(table) and rows
    ):  # More than one part is needed.
        results = itertools.chain((first.popleft() for _ in range(len(first))), results)
    else:
        yield joined(first)
    yield from map(joined, sizes.in_parts(results, size_of))


def joined(parts: Iterable[Applied]) -> Applied:
    """Concatenates the results for consecutive rows, and renumbers their faults' rows."""
    tables, faults, start = [], list[Fault](), 0
    for table, found in parts:
        tables.append(table)
        faults += [replace(fault, row=start + fault.row) for fault in found] if start else found
        start += len(table)
    return tables[0] if len(tables) == 1 else pa.concat_tables(tables), faults


def _row_bytes(
    apply: Callable[[pa.Table], Applied],
    table: pa.Table,
    images: Sequence[str],
    made: Sequence[Feature],
) -> int:
    """Estimates the bytes computed for a row: from the shapes if fixed, else from a sample."""
    known = {f.name: f.size * f.dtype.numpy.itemsize for f in made if f.kind == "dense" and f.size}
    size = sum(known.values())
    if len(known) < len(made) and len(table) > _SAMPLE_ROWS:
        sample = table.take(np.linspace(0, len(table) - 1, _SAMPLE_ROWS, dtype=np.int64))
        for _, (result, _) in in_slices(apply, sample, None, images):
            others = {f.name for f in made}.intersection(result.column_names) - known.keys()
            size += result.select(list(others)).nbytes // _SAMPLE_ROWS
    return size


def _without_the_image(
    run: Callable[[pa.Table], Result], row: pa.Table, images: Sequence[str]
) -> Result:
    """Reruns a failed row with its broken image emptied: each image in turn, and then all."""
    if len(images) > 1:
        for name in images:
            try:
                return run(_emptied(row, [name]))
            except tensorflow().errors.OpError:
                continue
    return run(_emptied(row, images))


def _emptied(row: pa.Table, names: Sequence[str]) -> pa.Table:
    for name in names:
        empty = pa.array([b""], row[name].type)
        row = row.set_column(row.column_names.index(name), name, empty)
    return row
