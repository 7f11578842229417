"""What a map is given, and the features of the rows that come of it."""

from dataclasses import replace

from shardmill.building.incremental.append import check_columns
from shardmill.building.incremental.fitted_from import map_identities
from shardmill.building.incremental.kept_types import KeptHints, SourceTypes, kept_hints
from shardmill.building.plan.states import Surveyed
from shardmill.rows.maps.calling import Mapper
from shardmill.rows.maps.findings import Findings
from shardmill.rows.maps.merging import schema_with
from shardmill.rows.operations.loading import loaders_of
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.model import FormatOptions
from shardmill.sources.format import Note, Workspace
from shardmill.sources.inference.evidence import Hints
from shardmill.sources.inference.source_plan import (
    FileHead,
    SourcePlan,
    check_declared,
    plan_source,
)
from shardmill.sources.memory.in_memory import memory_file

# Without a `batch_size`, a source is cut into this many batches, if their rows are within bounds.
_BATCHES = 64
_FEWEST_ROWS, _MOST_ROWS = 64, 1024
_ROWS_WITH_FILES = 16


def mapper_for(rows: Surveyed) -> Mapper:
    """The `Mapper` of the first map that the rows haven't been through."""
    context, schema, at = rows.context, rows.reader.schema, len(rows.map_types)
    function, spec_file = context.request.maps[at], context.spec_file
    names = schema.resolve(
        function.features or schema.names, spec_file.where("map", at, "features")
    )
    loaders = loaders_of(spec_file, schema, set(names if function.features else ()) - rows.contents)
    usual = min(max(rows.rows_read // _BATCHES, _FEWEST_ROWS), _MOST_ROWS)
    return Mapper(
        function=function.for_workers(rows.scratch),
        schema=schema,
        names=tuple(names),
        loaders=loaders,
        folder=context.inputs.folder,
        batch_size=function.batch_size or (_ROWS_WITH_FILES if loaders else usual),
        hints=_hints(rows),
        budget=rows.reader.budget,
        workspace=Workspace(rows.scratch, context.request.piece_bytes),
    )


def with_results(
    rows: Surveyed, found: Findings, mapper: Mapper
) -> tuple[Surveyed, SourcePlan | None, list[Note]]:
    """Settles the types of a map's results.

    Returns the state after the map, whose units are still the old ones; the plan for typing the
    results, if any column changed; and notes on that typing.
    """
    context, reader, earlier = rows.context, rows.reader, _earlier(rows)
    found.check_agreement(mapper.hints, mapper.function.where)
    # An append stores what the earlier build did, even if today no call changed that column.
    changed = found.changed | {column.route[0] for column in (earlier.columns if earlier else ())}
    evidence = [item for item in found.evidence if item.route[0] in changed]
    plan, types = None, None if found.rows else earlier
    notes: list[Note] = []
    if evidence:
        heads = [FileHead(memory_file(0, split, mapper.function.where), ()) for split in found.rows]
        plan, notes = plan_source(evidence, heads, found.rows, mapper.hints, context.spec_file, {})
        if isinstance(mapper.hints, KeptHints):
            plan, more = mapper.hints.applied(plan, evidence, FormatOptions())
            notes += more
        types = SourceTypes.of(plan, FormatOptions())
        absent = {
            split: (*(n for n in lacking if n not in plan.schema), *plan.absent.get(split, ()))
            for split, lacking in reader.source.absent.items()
        }
        reader = replace(reader, source=replace(reader.source, absent=absent))
    if types and context.previous.is_append and context.previous.fitted:
        known = {*reader.schema.by_name, *(earlier.schema.by_name if earlier else ())}
        check_columns(
            types.schema, {*known, *context.spec.drop}, context.spec, context.previous.fitted
        )
    mapped = replace(
        rows,
        reader=replace(reader, operated=schema_with(reader.schema, types.schema))
        if types
        else reader,
        map_types=(*rows.map_types, types),
        contents=rows.contents | (mapper.loaders.keys() & found.changed),
    )
    if found.rows and len(mapped.map_types) == len(context.request.maps):
        _check_declared(mapped)
    return mapped, plan, notes


def _earlier(rows: Surveyed) -> SourceTypes | None:
    """How the build whose types are taken over typed the results of the same map."""
    fitted, spec_file = rows.context.previous.fitted, rows.context.spec_file
    is_same = fitted and fitted.maps == map_identities(spec_file.saved)
    return fitted.map_types(len(rows.map_types)) if fitted and is_same else None


def _hints(rows: Surveyed) -> Hints:
    """How to type the next map's results.

    An entry of `features` applies to the first column with its name, so not to one that the rows
    have already.
    """
    declared = {n: d for n, d in rows.context.spec.features.items() if n not in rows.reader.schema}
    hints, earlier = Hints(declared, frozenset()), _earlier(rows)
    if earlier is None or (fitted := rows.context.previous.fitted) is None:
        return hints
    return kept_hints(
        hints, earlier.declared, earlier, (), {*fitted.labels, *rows.context.spec.label}
    )


def _check_declared(rows: Surveyed) -> None:
    context, schemas = rows.context, [types.schema for types in rows.map_types if types]
    names = context.spec.features.keys() - context.hints.unused
    typed = tuple(f for schema in (rows.reader.source.schema, *schemas) for f in schema.features)
    check_declared(names, RowSchema(typed), context.spec_file)
