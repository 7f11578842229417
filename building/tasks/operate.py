"""Plans the row operations, and makes the build's next state of what they leave."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from shardmill.building.incremental.kept_types import SourceTypes
from shardmill.building.inputs.context import BuildContext
from shardmill.building.inputs.files import decoded_images
from shardmill.building.plan.ledger import empty_split
from shardmill.building.plan.overwriting import check_splits_stay
from shardmill.building.plan.splits import (
    check_sampled_splits,
    folds_of,
    named_splits,
    row_key,
    sampled_splits,
    split_rule,
    splits_after_operations,
)
from shardmill.building.plan.states import Prepared, Surveyed
from shardmill.building.plan.tally import Tally
from shardmill.building.plan.write_plan import bucket_bytes, output_schema
from shardmill.building.tasks.events import Began, Ended, Event
from shardmill.building.tasks.operate_units import ROWS_OPERATED, OperatePlan
from shardmill.building.tasks.pack import packer_of
from shardmill.building.tasks.work import Work
from shardmill.records.files.sharing import Shared
from shardmill.rows.exchange.route import Route
from shardmill.rows.operations.joining import joined_schema
from shardmill.rows.operations.plan import Operations, has_operations, plan_operations
from shardmill.rows.operations.tracking import Tracker
from shardmill.rows.unit_reader import UnitReader
from shardmill.rows.units import Unit, renumbered, spooled_units
from shardmill.schemas.errors import DataError, quoted
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.model import TRAIN
from shardmill.sources.format import Note
from shardmill.transforms.program import Program


def keep_rows(rows: Surveyed) -> Iterator[Prepared]:
    schema = rows.reader.schema
    rule = split_rule(schema, rows.reader.source.schema, rows.context.spec_file)
    check_splits_stay(rows.context, rule, schema, rows.reader.source.schema)
    _check_features(rows, schema)
    yield _prepared(rows, replace(rows.reader, rule=rule), named_splits(rows.context))


def _operations(rows: Surveyed) -> Operations:
    context, reader = rows.context, rows.reader
    joined = reader.operated or joined_schema(reader.schema, rows.sides)
    rule = split_rule(joined, reader.source.schema, context.spec_file)
    decoded = decoded_images(context.request, context.previous)
    filters, folder = context.request.filters, context.inputs.folder
    key = row_key(joined, reader.source.schema, context.spec, ())
    operations = plan_operations(
        context.spec_file, joined, filters, rule, key, decoded, rows.contents, folder
    )
    sampler = operations.sampler and replace(operations.sampler, splits=sampled_splits(context))
    return replace(operations, sampler=sampler)


def _needs_no_pass(rows: Surveyed) -> bool:
    """Whether there is only a `partition`, and each unit lies in one, as it does with folders."""
    partitioner = rows.reader.partitioner
    if has_operations(rows.context.spec) or rows.map_types or (partitioner and partitioner.taken):
        return False
    return all(len(unit.values) == 1 and None not in unit.values for unit in rows.units.value)


def plan_operating(rows: Surveyed, levels: int) -> Work:
    if _needs_no_pass(rows):
        return Work(rows)
    operations, units = _operations(rows), rows.units.value
    # Coded cells have another size than parsed ones, and sizes must not depend on the runner.
    units = [replace(u, pieces=tuple(replace(c, is_lines=False) for c in u.pieces)) for u in units]
    source = rows.reader.source.schema
    check_splits_stay(rows.context, operations.divider.rule, operations.joined, source)
    _check_features(rows, operations.result)
    buckets = 1 + sum(unit.bytes for unit in units) // bucket_bytes(rows.context)
    plan = OperatePlan(
        tracker=Tracker.of(rows.reader, rows.sides, units),
        operations=operations,
        given_splits={unit.split for unit in units} - {TRAIN},
        route=Route.of(len(units), buckets, levels, rows.scratch),
        piece_bytes=rows.context.request.piece_bytes,
        has_history=bool(rows.context.spec.history),
    )
    total = sum(unit.rows for unit in units)
    return Work(rows, plan, units, Began("Operating on rows", ROWS_OPERATED, total))


def use_operated_rows(rows: Surveyed, tally: Tally) -> Iterator[Prepared | Event]:
    if _needs_no_pass(rows):
        yield from keep_rows(_retained(rows, _placed_units(rows)))
        return
    context, operations = rows.context, _operations(rows)
    yield Ended(ROWS_OPERATED, sum(unit.rows for unit in rows.units.value))
    tally.absorb(rows.tally)
    operations.divider.check_made({table.split for table in tally.spooled})
    tally.check_rejects(rows.reader.budget)
    for side in rows.sides:
        count = tally.matched.get(side.where, 0)
        advice = "" if count else "; check that both tables spell their keys alike"
        yield Note(f"{side.where}: {count:,} rows had a match{advice}", not count)
    rows = _retained(replace(rows, tally=replace(tally, spooled=[])), spooled_units(tally.spooled))
    units, named = rows.units.value, named_splits(context)
    made = {unit.split for unit in units}
    needs_train = context.request.chains or context.request.function or not made
    needed = [*([] if context.request.sample_rows else named), *([TRAIN] if needs_train else [])]
    empty = [name for name in needed if name not in made]
    if empty and not context.previous.is_append:
        raise empty_split(empty[0], rows.rows_read, rows.tally)
    if not (context.previous.is_append or context.request.sample_rows):
        check_sampled_splits(context, [*named, *made])
    reader = replace(rows.reader, operated=operations.result)
    yield _prepared(rows, reader, splits_after_operations(named, units))


def _placed_units(rows: Surveyed) -> list[Unit]:
    """Gives each unit the number of its one partition, or -1 if the build doesn't take that."""
    assert rows.change is not None
    places = {value: at for at, value in enumerate(rows.change.value.values)}
    return [replace(u, partition=places.get(u.values.pop(), -1)) for u in rows.units.value]


def _retained(rows: Surveyed, units: list[Unit]) -> Surveyed:
    """The build with these units, less those of partitions that it has no use or room for."""
    if rows.change:
        kept = rows.change.value.retained([u for u in units if u.partition >= 0], rows.context)
        left_out = sum(unit.rows for unit in units) - sum(unit.rows for unit in kept)
        filtered = rows.tally.filtered + Counter(partition=left_out)
        rows = replace(rows, tally=replace(rows.tally, filtered=filtered))
        units = renumbered(kept)
    return replace(rows, units=Shared(units, rows.scratch))


def _check_features(rows: Surveyed, schema: RowSchema) -> None:
    """Finds mistakes in steps, `drop` and `label`, which needn't wait for another pass."""
    context = rows.context
    made = _program(schema, context).schema
    if not context.request.function and not context.previous.fitted:
        output_schema(made, rows.columns, context)


def _program(schema: RowSchema, context: BuildContext) -> Program:
    """The steps, for rows of these features once they are packed."""
    raw = packer_of(context, schema).schema if context.spec.pack else schema
    return Program(raw, context.request.chains)


def _prepared(rows: Surveyed, reader: UnitReader, splits: list[str]) -> Prepared:
    request, inputs = rows.context.request, rows.context.inputs
    for name in reader.source.absent.get(TRAIN, ()):
        if request.function or any(name in c.sources + c.fitted_on for c in request.chains):
            raise DataError(
                f"Transforms are fitted on `train`, which lacks the column {quoted(name)}. "
                "Add it there, or declare it as `optional: true`."
            )
    readers = [reader, *(side.reader for side in rows.sides)]
    types = [
        SourceTypes.of(own.source, files[0].options)
        for own, files in zip(readers, [inputs.files, *inputs.sides], strict=True)
    ]
    program = _program(reader.schema, rows.context)
    if program.sees_targets:
        folds = folds_of(program, reader.source.schema, rows.context.spec_file)
        program = replace(program, folds=folds)
    return Prepared(
        **vars(replace(rows, reader=reader, sides=())),
        splits=splits,
        types=types,
        program=program,
    )
