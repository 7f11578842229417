"""The tasks of `pack`."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import pyarrow as pa

from shardmill.building.inputs.context import BuildContext
from shardmill.building.plan.states import Prepared
from shardmill.building.plan.tally import Tally, save_rejects_and_tally
from shardmill.building.plan.write_plan import bucket_bytes
from shardmill.building.tasks.events import Began, Count, Ended
from shardmill.building.tasks.work import Work
from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.records.files.tables import load_table, to_buffer
from shardmill.rows.exchange.parcels import Bucket, Sent, send
from shardmill.rows.exchange.route import Route
from shardmill.rows.exchange.sorting import SortedRows
from shardmill.rows.operations.packing import Packer
from shardmill.rows.operations.tracked_rows import TrackedRows, features_of
from shardmill.rows.units import SplitKey, SpooledRows, Unit, spooled_units
from shardmill.schemas.features import RowSchema
from shardmill.schemas.hashing import shuffle_keys
from shardmill.sources.format import Note

_ROWS_PACKED = "rows_packed"
_KEY = "\0key"


@dataclass(frozen=True)
class _PackPlan:
    """What the tasks of `pack` need.

    `rows` has each split's row count, and `first_units` the number of each partition's first unit.
    """

    packer: Packer
    routes: dict[SplitKey, Route]
    rows: dict[SplitKey, int]
    first_units: dict[int, int]
    shuffled: set[str]
    seed: int


@dataclass
class Packed:
    """How many source rows some tasks packed, and how many slots those fill."""

    tally: Tally = field(default_factory=Tally)
    rows: int = 0
    filled: int = 0

    def absorb(self, other: "Packed") -> None:
        self.tally.absorb(other.tally)
        self.rows += other.rows
        self.filled += other.filled


def packer_of(context: BuildContext, schema: RowSchema) -> Packer:
    assert context.spec.pack is not None
    where = context.spec_file.where("pack")
    return Packer(context.spec.pack, where, schema, context.previous.is_append)


def plan_packing(rows: Prepared, levels: int) -> Work:
    context, units = rows.context, rows.units.value
    sizes, counts = Counter[SplitKey](), Counter[SplitKey]()
    for unit in units:
        sizes[key := SplitKey(unit.split, unit.partition)] += unit.bytes
        counts[key] += unit.rows
    senders, limit = Counter(unit.partition for unit in units), bucket_bytes(context)
    plan = _PackPlan(
        packer=packer_of(context, rows.reader.schema),
        routes={
            key: Route.of(senders[key.partition], 1 + size // limit, levels, rows.scratch)
            for key, size in sizes.items()
        },
        rows=counts,
        first_units={unit.partition: unit.number for unit in reversed(units)},
        shuffled=set(filter(context.spec.shuffles, rows.splits)),
        seed=context.spec.output.seed + 1,  # The packed rows get another order than their members.
    )
    return Work(rows, plan, units, Began("Packing", _ROWS_PACKED, counts.total()))


def send_unit(unit: Unit, plan: _PackPlan) -> Iterator[Sent | Packed]:
    assert unit.spooled is not None
    rows, split = TrackedRows(load_table(unit.spooled.path)), SplitKey(unit.split, unit.partition)
    keys, route = unit.first_row + plan.packer.keep_packable(rows), plan.routes[split]
    if unit.split in plan.shuffled:
        keys = shuffle_keys(keys, plan.seed)
        buckets = route.buckets_by_range(keys)
    else:
        buckets = keys * route.buckets // plan.rows[split]
    sender = unit.number - plan.first_units[unit.partition]
    yield from send(
        rows.table.append_column(_KEY, pa.array(keys)), buckets, route, split, (sender, 0)
    )
    yield Packed(save_rejects_and_tally(rows, route.scratch))


def pack_bucket(bucket: Bucket, plan: _PackPlan) -> Iterator[Packed | Count]:
    (split, partition), scratch = bucket.channel, bucket.route.scratch
    rows, found = SortedRows(bucket.parts(), [_KEY], scratch), Packed()
    for at, (table, filled) in enumerate(own for some in rows for own in plan.packer.apply(some)):
        storage.write(path := storage.unique(scratch, "packed"), to_buffer(table))
        size = features_of(table).nbytes
        spooled = SpooledRows((bucket.number, at), split, path, len(table), size, partition)
        found.absorb(Packed(Tally(spooled=[spooled]), filled=filled))
    yield Count(_ROWS_PACKED, rows.rows)
    yield replace(found, rows=rows.rows)


def use_packed_rows(rows: Prepared, packed: Packed) -> Iterator[Prepared | Ended | Note]:
    yield Ended(_ROWS_PACKED, packed.rows)
    packer, tally = packer_of(rows.context, rows.reader.schema), packed.tally
    units = spooled_units(tally.spooled)
    made = sum(unit.rows for unit in units)
    tally = replace(tally, spooled=[], added=max(0, made - packed.rows))
    tally.filtered["pack"] = max(0, packed.rows - made)
    tally.absorb(rows.tally)
    tally.check_rejects(rows.reader.budget)
    share = packed.filled / max(1, made * packer.spec.length)
    text = f"packed {packed.filled:,} tokens of {packed.rows:,} rows into {made:,}"
    yield (note := Note(f"{text}, which are {share:.1%} full"))
    yield replace(
        rows,
        reader=replace(rows.reader, operated=packer.schema),
        units=Shared(units, rows.scratch),
        tally=tally,
        notes=Shared([*rows.notes.value, note], rows.scratch),
    )
