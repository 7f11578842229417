"""Summarizes a batch, a whole column at a time."""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas.columns.coded import codes_of
from shardmill.schemas.columns.parts import (
    Parts,
    contiguous,
    offsets_of,
    take_apart,
    text_array,
    text_buffers,
)
from shardmill.schemas.dtypes import DType, Values
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.hashing import hash_text, mix
from shardmill.stats.numbers import Numbers
from shardmill.stats.sketches import Tokens, hash_bytes, key_totals, smallest
from shardmill.stats.summary import ROW_HASHES, SplitSummary, Statistics, Summary

_MISSING = np.uint64(0x6D697373696E6721)
# Tensors of one shape up to this size are hashed as the rows of a matrix.
_SHORT_BYTES = 2048


@dataclass(frozen=True)
class Measurer:
    """Computes a batch's statistics. Its last three fields are as in `Statistics`."""

    raw: RowSchema
    written: RowSchema
    label: tuple[str, ...] = ()
    origins: dict[str, list[str]] = field(default_factory=dict)
    unknown_ids: dict[str, list[int]] = field(default_factory=dict)
    withheld: list[str] = field(default_factory=list)

    def statistics(self, splits: dict[str, SplitSummary]) -> Statistics:
        return Statistics(splits, self.origins, self.unknown_ids, self.withheld)

    @property
    def sources(self) -> list[str]:
        """The raw features to measure: those that steps read and that aren't written unchanged."""
        names = dict.fromkeys(name for sources in self.origins.values() for name in sources)
        return [name for name in names if name in self.origins or name not in self.written]

    def measure(self, raw: pa.Table, written: pa.Table, chosen: np.ndarray) -> SplitSummary:
        """Summarizes the `chosen` rows of `raw`. `written` has those same rows, transformed."""
        read = {name for sources in self.origins.values() for name in sources}
        raw = raw.select([name for name in raw.column_names if name in read])
        raw = raw if chosen.all() or not raw.num_columns else raw.filter(chosen)
        found = SplitSummary(written.num_rows)
        apart = {source for name in self.label for source in self.origins.get(name, [name])}
        if self.raw.by_name.keys() & {"image", "audio", "text"}:
            apart.add("path")  # Two copies of one file differ in their paths.
        hashes, hashed = np.zeros(written.num_rows, np.uint64), False
        for table, schema, names, summaries in (
            (raw, self.raw, self.sources, found.sources),
            (written, self.written, self.written.names, found.written),
        ):
            columns = dict(zip(table.column_names, table.columns, strict=True))
            salts = hash_text(pa.array(names, pa.large_string())) | np.uint64(1)
            for name, salt in zip(names, salts, strict=True):
                if name not in columns:
                    continue
                is_made = summaries is found.written and name in self.origins
                parts = _parts_of(schema[name], contiguous(columns[name]))
                summaries[name], token_hashes = _summarize(schema[name], parts)
                if is_made and name in self.unknown_ids:
                    unknown = self._unknown(name, parts, raw)
                    summaries[name] = replace(summaries[name], unknown=unknown)
                if not is_made and name not in apart:
                    # A sum, so that the order of the columns makes no difference.
                    hashes += _row_hashes(schema[name], parts, token_hashes) * salt
                    hashed = True
        return replace(found, row_hashes=smallest(mix(hashes), ROW_HASHES)) if hashed else found

    def measure_stored(self, written: pa.Table) -> SplitSummary:
        """Summarizes rows that were read back from shards, whose raw values are unknown."""
        found = self.measure(pa.table({}), written, np.ones(len(written), bool))
        for name, own in found.written.items():
            source = self.raw.by_name.get(self.origins.get(name, [name])[0])
            if own.unknown and own.feature.is_scalar and source and source.optional:
                found.written[name] = replace(own, unknown=None)  # Missing ones have that id too.
        return replace(found, row_hashes=found.row_hashes[:0]) if self.sources else found

    def _unknown(self, name: str, parts: Parts, raw: pa.Table) -> int:
        """How many of a feature's values have an id for unseen tokens."""
        first, stop = self.unknown_ids[name]
        unknown = (parts.values >= first) & (parts.values < stop)
        if (there := parts.present) is not None:
            unknown &= there
        # A missing token gets that id too, but says nothing about the vocabulary.
        source = self.origins[name][0]
        if not parts.offsets and raw.schema.get_field_index(source) >= 0:
            unknown &= _validity(contiguous(raw[source]))
        return int(np.count_nonzero(unknown))


def _parts_of(feature: Feature, column: pa.Array) -> Parts:
    """As `take_apart`, but a missing scalar may hold anything, which saves copying the column."""
    if pa.types.is_dictionary(column.type):
        return Parts(column, valid={0: _validity(column)} if column.null_count else {})
    if not feature.is_scalar or feature.dtype.family == "bool" or not column.null_count:
        return take_apart(feature, column)
    if feature.dtype.is_text:
        return Parts(column, valid={0: _validity(column)})
    buffers = [None, column.buffers()[1]]
    whole = pa.Array.from_buffers(column.type, len(column), buffers, offset=column.offset)
    return Parts(feature.dtype.to_values(whole), valid={0: _validity(column)})


def _validity(column: pa.Array) -> np.ndarray:
    if not column.null_count:
        return np.ones(len(column), bool)
    bits = np.unpackbits(np.frombuffer(column.buffers()[0], np.uint8), bitorder="little")
    return bits[column.offset : column.offset + len(column)].view(bool)


def _summarize(feature: Feature, parts: Parts) -> tuple[Summary, np.ndarray | None]:
    """A feature's summary and, if it is text, the hash of each of its values."""
    there = parts.present
    absent = {
        level: len(valid) - int(np.count_nonzero(valid)) for level, valid in parts.valid.items()
    }
    missing, count = absent.get(0, 0), len(parts.values) - absent.get(len(parts.offsets), 0)
    found = Summary(feature, parts.rows, missing, count, sum(absent.values()) - missing)
    if parts.offsets:
        ends = parts.row_offsets() if there is None else offsets_of(there)[parts.row_offsets()]
        sizes = Numbers.of(np.diff(ends)[parts.is_valid(0)])
        found = replace(found, sizes=sizes, shapes=_shapes(feature, parts))
    hashes = None
    if feature.dtype.is_text:
        tokens, lengths, hashes = _tokens(parts.values, there)
        if feature.dtype.family != "decimal":
            return replace(found, tokens=tokens, lengths=lengths), hashes
    values = parts.values
    if there is not None:
        values = values.filter(there) if feature.dtype.is_text else values.compress(there)
    numbers = Numbers.of(_as_numbers(values, feature.dtype), may_sample=not feature.is_scalar)
    return replace(found, numbers=numbers), hashes


def _as_numbers(values: Values, dtype: DType) -> np.ndarray:
    if dtype.family == "decimal" and dtype.is_text:
        return values.cast(pa.float64()).to_numpy()
    if dtype.family == "decimal":
        return values / 10.0 ** int(dtype.logical.scale)
    return np.abs(values) if dtype.family == "complex" else values


def _tokens(values: pa.Array, there: np.ndarray | None) -> tuple[Tokens, Numbers, np.ndarray]:
    """Summarizes text: its frequent values, their lengths, and a hash of every value."""
    words = codes_of(values) or codes_of(pc.dictionary_encode(values))
    assert words is not None
    distinct, indices = words
    keys, counts = hash_bytes(distinct), np.bincount(indices, minlength=len(distinct))
    hashes, lengths = keys.take(indices), np.diff(text_buffers(distinct)[0])
    if there is not None:  # The missing values all have one entry: null, or the empty string.
        counts[indices[there.argmin()]] -= len(there) - np.count_nonzero(there)
    used = np.flatnonzero(counts)
    counts = counts[used]
    lengths = lengths[used]
    first, totals = key_totals(lengths, counts)
    return (
        Tokens.of(keys[used], distinct, used, counts),
        Numbers.counted(lengths[first], totals),
        hashes,
    )


def _shapes(feature: Feature, parts: Parts) -> tuple[tuple[int, int] | None, ...]:
    """The least and the greatest length of each dimension; None for one that no row has."""
    if feature.kind == "ragged":
        dims = [np.diff(ends)[parts.is_valid(level)] for level, ends in enumerate(parts.offsets)]
    else:
        shapes = np.array([feature.shape]) if parts.shapes is None else parts.shapes
        dims = list((shapes if parts.shapes is None else shapes[parts.is_valid(0)]).T)
    return tuple((int(dim.min()), int(dim.max())) if len(dim) else None for dim in dims)


def _row_hashes(feature: Feature, parts: Parts, token_hashes: np.ndarray | None) -> np.ndarray:
    """A hash of each row's exact bits. `hashing.hash_rows` rounds floats, and costs more."""
    values = parts.values if token_hashes is None else token_hashes
    if not parts.offsets and values.itemsize <= 8:
        hashes = values.view(f"u{values.itemsize}").astype(np.uint64, copy=False)
        # A salt scatters whole numbers well enough, but not floats, which end in many zero bits.
        hashes = hashes if values.dtype.kind in "iub" else mix(hashes)
        return np.where(parts.valid[0], hashes, _MISSING) if 0 in parts.valid else hashes
    if feature.kind == "dense" and 0 < (feature.size or 0) * values.itemsize <= _SHORT_BYTES:
        words = np.ascontiguousarray(values).view(f"u{min(values.itemsize, 4)}")
        width = (feature.size or 0) * max(values.itemsize // 4, 1)
        weights = mix(np.arange(width, dtype=np.uint64))
        sums = mix(np.einsum("ij,j", words.reshape(-1, width), weights))
        hashes, there = np.full(parts.rows, _MISSING), parts.is_valid(0)
        hashes[there] = sums if parts.offsets else sums[there]  # A missing scalar holds a place.
        return hashes
    hashes = _hash_runs(values, parts.row_offsets())
    for level, ends in list(enumerate(parts.offsets))[1:]:
        hashes = mix(hashes) ^ _hash_runs(np.diff(ends), parts.row_offsets(level))
    for level, valid in parts.valid.items():
        gaps = np.flatnonzero(~valid) if level else np.empty(0, np.int64)
        rows = parts.rows_of(gaps, level)
        places = (gaps - parts.row_offsets(level)[rows]) * 64 + level
        np.add.at(hashes, rows, mix(places.view(np.uint64)))
    if parts.indices is not None:
        hashes = mix(hashes) ^ _hash_runs(
            parts.indices, parts.row_offsets() * parts.indices.shape[1]
        )
    return np.where(parts.is_valid(0), hashes, _MISSING)


def _hash_runs(values: np.ndarray, offsets: np.ndarray) -> np.ndarray:
    data = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
    return hash_bytes(text_array(offsets * values.itemsize, data))
