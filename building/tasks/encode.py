"""The tasks of `WriteShards` that turn units into runs."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.building.plan.tally import (
    SavedGraph,
    SplitTally,
    Tally,
    save_rejects,
    tally_of,
)
from shardmill.building.plan.write_plan import WritePlan
from shardmill.building.tasks.events import Count
from shardmill.building.tasks.measure import AT_ONCE, merged, save_summaries
from shardmill.building.tasks.work import Part
from shardmill.graphs.description import FOLD_HASH
from shardmill.graphs.running import StoredGraph
from shardmill.records.example.encode import encode, widths_of
from shardmill.records.files import storage
from shardmill.records.shards.framing import MAX_RECORD_BYTES, frame
from shardmill.records.shards.runs import HeldRecords, write_run
from shardmill.rows.batches import Batch
from shardmill.rows.exchange.parcels import Bucket, Sent, send
from shardmill.rows.exchange.sorting import SortedRows
from shardmill.rows.folds import fold_hashes, were_fitted
from shardmill.rows.packed_numbers import packed, unpacked
from shardmill.rows.raw_features import fit_to_graph
from shardmill.rows.traits import Traits
from shardmill.rows.units import SplitKey, Unit
from shardmill.schemas.columns import sizes
from shardmill.schemas.columns.coded import decode_dictionaries
from shardmill.schemas.columns.parts import contiguous, text_buffers
from shardmill.schemas.errors import DataError
from shardmill.schemas.hashing import shuffle_keys
from shardmill.schemas.spec.model import TRAIN
from shardmill.stats.summary import SplitSummary
from shardmill.transforms.saved_model import TransformGraph
from shardmill.transforms.steps.masks_and_boxes import SIZE_COLUMNS, size_faults

ROWS_WRITTEN = "rows_written"
# In a bucket of rows this long, each is a block of its own.
_LONG_ROW_BYTES = 1 << 20
_KEY = "\0key"


@dataclass(frozen=True)
class SaveGraph:
    """The item of work that saves the transforms: as a plan, and with `transform_fn` as a graph.

    It runs beside the units, so that they needn't wait for TensorFlow's tracing.
    """

    transform_fn: bool


class Transformed(NamedTuple):
    """Some of a unit's good rows: their positions and splits, before the transforms and after."""

    rows: np.ndarray
    splits: np.ndarray
    raw: pa.Table
    table: pa.Table


def encode_unit(unit: Unit | SaveGraph, plan: WritePlan) -> Iterator[Tally | Sent | Part | Count]:
    """Writes a run for each split that keeps its order, and sends off the rows of the others."""
    if isinstance(unit, SaveGraph):
        folder = storage.unique(plan.scratch, "graph")
        graph = TransformGraph(plan.program, None, plan.schema)
        description = graph.save(folder, transform_fn=unit.transform_fn)
        yield Tally(graph=SavedGraph(folder, description, plan.program.schema, {}))
        return
    batch, splits = plan.reader.read_coded(unit, is_last=True)
    tally, held = Tally(doubts=set(plan.program.doubts(batch.table))), dict[SplitKey, HeldRecords]()
    tally.traits = Traits.of(batch.table, plan.reader.schema)
    summaries: dict[SplitKey, list[SplitSummary]] = {}
    for number, part in enumerate(transformed(unit, batch, splits, plan)):
        for at, split in enumerate(plan.reader.rule.targets(unit.split)):
            if not (chosen := part.splits == at).any():
                continue
            table = part.table if chosen.all() else part.table.filter(chosen)
            if not table.num_columns:
                raise DataError(
                    f'The split "{split}" has none of the features that are to be written.'
                )
            key = SplitKey(split, unit.partition)
            tally.absorb(Tally({key: tally_of(table, plan.schema)}))
            own = [*summaries.get(key, ()), plan.measurer.measure(part.raw, table, chosen)]
            summaries[key] = own if len(own) < AT_ONCE else [merged(own)]
            if key in plan.routes:
                rows, sender = unit.first_row + part.rows[chosen], plan.sender_of(unit)
                yield from _send_to_shuffle(table, rows, key, (sender, number), plan)
            else:
                held.setdefault(key, HeldRecords(plan.scratch)).extend(_framed(table, plan))
    for key, records in held.items():
        run = write_run(unit.number, [records], plan.scratch, plan.compression, plan.block_bytes)
        tally.splits[key].runs.append(run)
        yield Count(ROWS_WRITTEN, run.rows)
    whole = {key: merged(own) for key, own in summaries.items()}
    yield from save_summaries(plan.measurer, whole, plan.sender_of(unit), plan.scratch)
    tally.absorb(save_rejects(batch.describe(batch.faults, None), plan.scratch))
    yield tally


def transformed(
    unit: Unit, batch: Batch, splits: np.ndarray, plan: WritePlan
) -> Iterator[Transformed]:
    """Runs the transforms a part at a time. Rows that they refuse are added to `batch.faults`."""
    rows = batch.rows
    if plan.graph:
        fit_to_graph(batch, plan.reader.schema, plan.graph)
    if all(name in plan.schema for name in SIZE_COLUMNS):
        steps = plan.graph or plan.program
        for image, drawn in steps.box_frames.items():
            batch.reject(size_faults(decode_dictionaries(batch.table), steps.raw[image], drawn))
    splits = splits if len(rows) == len(batch.rows) else splits[np.isin(rows, batch.rows)]
    is_train = np.equal(plan.reader.rule.targets(unit.split), TRAIN)[splits]
    start, given = 0, _with_fold_hashes(batch.table, is_train, plan)
    for table, faults in plan.transformer.apply_in_parts(given) if len(splits) else ():
        # A table without columns has forgotten its length.
        some = slice(start, start + len(table) if table.num_columns else len(splits))
        start, kept = some.stop, sorted(plan.schema.by_name.keys() & table.column_names)
        part = Transformed(batch.rows[some], splits[some], batch.table[some], table.select(kept))
        if faults:
            batch.faults += [replace(fault, row=int(part.rows[fault.row])) for fault in faults]
            good = ~np.isin(np.arange(len(part.rows)), [fault.row for fault in faults])
            raw, table = part.raw.filter(good), part.table.filter(good)
            part = Transformed(part.rows[good], part.splits[good], raw, table)
        yield part
    plan.reader.check_budget(batch)


def _with_fold_hashes(table: pa.Table, is_train: np.ndarray, plan: WritePlan) -> pa.Table:
    """Adds the hashes by which no row sees its own target, if a step has learned targets.

    A stored graph knows the rows that it was fitted on, in whatever split they are now. If they
    were too many to list, all of `train` counts as such.
    """
    if plan.program.folds:
        hashes = fold_hashes(table, plan.program.raw, plan.program.folds.key)
        is_fitted = is_train
    elif plan.graph and plan.graph.fold_key is not None and len(table):
        assert isinstance(plan.transformer, StoredGraph)
        hashes = fold_hashes(table, plan.graph.raw, plan.graph.fold_key)
        listed = plan.transformer.fitted_rows
        is_fitted = is_train if listed is None else were_fitted(hashes, listed)
    else:
        return table
    return table.append_column(FOLD_HASH, pa.array(np.where(is_fitted, hashes, -1)))


def sort_bucket(bucket: Bucket, plan: WritePlan) -> Iterator[Tally | Count]:
    """Sorts a bucket of a shuffled split by its random keys, and writes it as one run."""
    rows = SortedRows(bucket.parts(), [_KEY], plan.scratch)
    tables = (table.drop_columns(_KEY) for table in rows)
    framed = (part for table in tables for part in _from_shuffle(table, plan))
    if rows.bytes > _LONG_ROW_BYTES * rows.rows:
        singles = (part[row : row + 1] for part in framed for row in range(len(part)))
        batches = (HeldRecords(plan.scratch, [record]) for record in singles)
    else:
        batches = (HeldRecords(plan.scratch, parts) for parts in [framed])
    run = write_run(bucket.number, batches, plan.scratch, plan.compression, plan.block_bytes)
    yield Count(ROWS_WRITTEN, run.rows)
    yield Tally({bucket.channel: SplitTally(runs=[run])})


def _framed(table: pa.Table, plan: WritePlan) -> Iterator[pa.Array]:
    """Encodes rows as framed TFRecords.

    It yields a part at a time, since encoding takes several times a table's size.
    """
    part_bytes = sizes.PART_BYTES * sizes.batch_size_factor(table.num_columns)
    step = max(1, len(table) * part_bytes // max(1, table.nbytes))
    widths = widths_of(plan.schema, plan.layout, table) if step < len(table) else None
    for start in range(0, len(table), step):
        records = encode(plan.schema, plan.layout, table[start : start + step], widths)
        if np.diff(text_buffers(records)[0]).max() > MAX_RECORD_BYTES:
            raise DataError(
                "A row is over 2 GiB, which no tf.train.Example can hold. Cut it into several."
            )
        yield frame(records)


def _send_to_shuffle(
    table: pa.Table, rows: np.ndarray, split: SplitKey, order: tuple[int, int], plan: WritePlan
) -> Iterator[Sent]:
    """Gives each row a random key, and sends it to that key's bucket.

    Buckets are ranges of keys, so the final order doesn't depend on how many there are.
    """
    route, keys = plan.routes[split], shuffle_keys(rows, plan.seed)
    table = _to_shuffle(table, plan)
    buckets = route.buckets_by_range(keys)
    return send(table.append_column(_KEY, pa.array(keys)), buckets, route, split, order)


def _to_shuffle(table: pa.Table, plan: WritePlan) -> pa.Table:
    """The rows as they travel through the shuffle: as records, or as packed columns."""
    if not plan.shuffles_columns:
        return pa.table([pa.concat_arrays(list(_framed(table, plan)))], [""])
    return packed(decode_dictionaries(table), plan.schema)


def _from_shuffle(table: pa.Table, plan: WritePlan) -> Iterator[pa.Array]:
    """The framed records of rows that `_to_shuffle` gave."""
    if not plan.shuffles_columns:
        return iter([contiguous(table.column(0))])
    return _framed(unpacked(table), plan)
