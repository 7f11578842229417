"""The decisions between fitting and writing: what is kept, measured and shuffled."""

import functools
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from shardmill.building.incremental.append import with_late_features
from shardmill.building.inputs.context import BuildContext
from shardmill.building.plan.inherited import source_label
from shardmill.building.plan.states import Prepared
from shardmill.building.plan.withheld import withheld_sources
from shardmill.graphs.description import GraphDescription
from shardmill.graphs.running import StoredGraph
from shardmill.records.example.layout import Layout, layout_of
from shardmill.records.files import storage
from shardmill.records.manifest import Compression
from shardmill.records.names import TRANSFORM_FN
from shardmill.records.shards.framing import FRAME_BYTES
from shardmill.records.versions.publish import Draft
from shardmill.rows.exchange.route import MOST_LEVELS, Route
from shardmill.rows.unit_reader import UnitReader
from shardmill.rows.units import SplitKey, Unit
from shardmill.schemas import nests
from shardmill.schemas.columns.sizes import batch_size_factor
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.model import TRAIN
from shardmill.sources.registry import format_of
from shardmill.stats.measure import Measurer
from shardmill.transforms.program import Program
from shardmill.transforms.unknown_ids import unknown_ids

# A shuffled split is sorted in buckets of about this many pieces' size.
_BUCKET_PIECES = 4
# What a key costs in a record, besides its name and its values.
_ENTRY_BYTES = 12
# With fewer rows than this in a parcel, it is cheaper to send records than columns.
_PARCEL_ROWS = 64


@dataclass(frozen=True)
class WritePlan:
    """All that a worker needs to turn units into shards.

    Attributes:
      graph: Describes the saved graph in `graph_folder`, if that is run in place of `program`:
        for a `preprocessing_fn`, or for an earlier build's transforms.
      schema: The features that are written.
      routes: For each split that is shuffled, the way to the buckets that it is sorted in.
      first_units: The number of each partition's first unit.
      shuffles_columns: Rows are shuffled as columns, which are smaller than their records.
    """

    draft: Draft
    reader: UnitReader
    program: Program
    graph: GraphDescription | None
    graph_folder: str
    schema: RowSchema
    label: tuple[str, ...]
    compression: Compression
    block_bytes: int | None
    shards: int | None
    routes: dict[SplitKey, Route]
    first_units: dict[int, int]
    shuffles_columns: bool
    seed: int
    measurer: Measurer

    @property
    def scratch(self) -> str:
        return self.draft.scratch

    def sender_of(self, unit: Unit) -> int:
        """The unit's number as a sender in the shuffle.

        It counts within the unit's partition, so that one partition's results depend on no other.
        """
        return unit.number - self.first_units[unit.partition]

    @functools.cached_property
    def layout(self) -> Layout:
        return layout_of(self.schema)

    @functools.cached_property
    def transformer(self) -> Program | StoredGraph:
        if self.graph is None:
            return self.program
        return StoredGraph(storage.join(self.graph_folder, TRANSFORM_FN), self.graph)


def plan_write(rows: Prepared, levels: int = 1) -> WritePlan:
    """Settles what is written, and how. `levels` is the graph's number of exchange levels."""
    context, draft, program = rows.context, rows.started.draft, rows.fitted_program
    previous, output = context.previous, context.spec.output
    graph, folder, made = None, draft.directory, program.schema
    if rows.graph:
        graph, folder, made = rows.graph.description, rows.graph.folder, rows.graph.made
    elif previous.fitted:
        graph, made = previous.fitted.adapted(rows.reader.schema, context.added_columns)
    schema, label = output_schema(made, rows.columns, context)
    if previous.is_append and previous.current:
        schema = with_late_features(schema, previous.current.manifest.schema)
    measurer = _measurer(program, graph, schema, label, context)
    kept = previous.kept.splits if previous.kept else ()
    rows.started.expectations.value.check_names(measurer, [*rows.splits, *kept])
    units = rows.units.value
    buckets = _shuffle_buckets(context, rows.reader, schema, units, rows.splits)
    senders = Counter(unit.partition for unit in units)
    is_narrow = batch_size_factor(len(schema.features)) == 1
    return WritePlan(
        draft=draft,
        reader=rows.reader,
        program=program,
        graph=graph,
        graph_folder=folder,
        schema=schema,
        label=label,
        compression=(previous.kept and previous.kept.compression) or output.compression,
        block_bytes=output.block_size and int(output.block_size),
        shards=output.shards,
        routes={
            key: Route.of(senders[key.partition], count, levels, draft.scratch)
            for key, count in buckets.items()
        },
        first_units={unit.partition: unit.number for unit in reversed(units)},
        shuffles_columns=is_narrow and _pays_in_columns(units, buckets),
        seed=output.seed,
        measurer=measurer,
    )


def output_schema(
    schema: RowSchema, columns: Collection[str], context: BuildContext
) -> tuple[RowSchema, tuple[str, ...]]:
    """The schema to write, which is `schema` less the dropped features; and the label.

    `columns` are all that the source's files have, including those that were never typed.
    """
    spec_file, spec, fitted = context.spec_file, context.spec, context.previous.fitted
    unused = set(spec.drop) if fitted or spec.pack else context.hints.unused.intersection(columns)
    never_read = unused - schema.by_name.keys()
    dropped = schema.resolve([n for n in spec.drop if n not in never_read], spec_file.where("drop"))
    if not (kept := [name for name in schema.names if name not in dropped]):
        raise spec_file.error(("drop",), "this leaves no feature to write.")
    schema = schema.select(kept) if dropped else schema
    before = fitted.stored.manifest.label if fitted else ()
    # New data may well come without the earlier build's label.
    named = [
        name for name in spec.label if name not in before or nests.find(schema.structure, name)
    ]
    schema.resolve(named, spec_file.where("label"))
    # A step treats a label differently, so a transformed one has to be named as such.
    usual = format_of(context.inputs.files[0]).label
    if usual and not fitted and usual not in spec.transforms:
        before = (usual,)
    before = before or source_label(context)
    return schema, tuple(named or (name for name in before if nests.find(schema.structure, name)))


def _measurer(
    program: Program,
    graph: GraphDescription | None,
    schema: RowSchema,
    label: tuple[str, ...],
    context: BuildContext,
) -> Measurer:
    if graph:
        origins = {name: [raw] for name, raw in graph.passed.items() if raw != name} | graph.needs
    else:
        changing = (c for c in program.chains if c.steps or c.upstream or c.inputs != (c.name,))
        origins = {chain.name: sorted(chain.sources) for chain in changing}
    known = context.previous.fitted.unknown_ids if context.previous.fitted else None
    unknown = dict(unknown_ids(program, schema)) if known is None else known
    origins = {name: origins[name] for name in schema.names if name in origins}
    raw = graph.raw if graph else program.raw
    withheld = withheld_sources(context, raw, schema, origins, graph.hashed if graph else ())
    return Measurer(raw, schema, label, origins, unknown, withheld)


def bucket_bytes(context: BuildContext) -> int:
    """About how much one worker sorts or groups in memory at once. Shard bytes depend on it."""
    return _BUCKET_PIECES * context.request.piece_bytes


def _shuffle_buckets(
    context: BuildContext,
    reader: UnitReader,
    schema: RowSchema,
    units: Sequence[Unit],
    splits: Sequence[str],
) -> dict[SplitKey, int]:
    """How many buckets each shuffled split needs, judging by the likely size of its records."""
    keys = sum(
        len(slot.key) + _ENTRY_BYTES for slots in layout_of(schema).values() for slot in slots
    )
    tensors = sum(f.size * f.dtype.numpy.itemsize for f in schema.features if f.rank and f.size)
    sizes: Counter[SplitKey] = Counter()
    for unit in units:
        values = max(unit.bytes, tensors * unit.rows)
        for split in reader.rule.targets(unit.split):
            share = reader.rule.ratios.get(split, 1) if unit.split == TRAIN else 1
            size = int(share * (values + (keys + FRAME_BYTES) * unit.rows))
            sizes[SplitKey(split, unit.partition)] += size
    limit = bucket_bytes(context)
    shuffled = set(filter(context.spec.shuffles, splits))
    return {key: 1 + size // limit for key, size in sizes.items() if key.split in shuffled}


def _pays_in_columns(units: Sequence[Unit], buckets: Mapping[SplitKey, int]) -> bool:
    """Whether the shuffle's parcels have enough rows to be cheaper as columns than as records."""
    senders = max(Counter(unit.partition for unit in units).values(), default=0)
    route = Route.of(senders, max(buckets.values(), default=1), MOST_LEVELS, "")
    parcels = len(units) * route.fan_out
    return sum(unit.rows for unit in units) >= _PARCEL_ROWS * parcels
