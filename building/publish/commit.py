"""Checks what was written, describes it, and makes it the current build."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from shardmill.building.incremental.append import with_old_columns
from shardmill.building.incremental.fitted_from import copy_graph
from shardmill.building.incremental.previous_build import Mode
from shardmill.building.incremental.saved_files import save_spec, save_types
from shardmill.building.inputs.context import BuildContext
from shardmill.building.inputs.live_tables import check_not_repeated, with_query_partitions
from shardmill.building.plan.inherited import source_transforms
from shardmill.building.plan.ledger import manifest_of
from shardmill.building.plan.overwriting import check_no_rows_lost
from shardmill.building.plan.partition_change import PartitionChange, intake_change
from shardmill.building.plan.states import NoNewRows, Started
from shardmill.building.plan.withheld import dropped_names
from shardmill.building.publish.id_names import save_tokenizers, with_class_names
from shardmill.building.publish.origin import (
    origin_of,
    save_spec_and_inputs,
    with_notes,
)
from shardmill.building.publish.partitions import write_partitions
from shardmill.building.publish.request_rules import request_rules
from shardmill.building.publish.statistics import judge_and_save_statistics
from shardmill.building.tasks.events import Count
from shardmill.building.tasks.work import Skip
from shardmill.building.tasks.write import Written
from shardmill.graphs.description import rules_to_json
from shardmill.records.files import storage
from shardmill.records.manifest import Ledger, Manifest, Split, Stored, read_current
from shardmill.records.names import REJECTS_FILE, SPEC_FILE
from shardmill.records.versions import revisions
from shardmill.records.versions.events import EventFile, without_partitions, write_events
from shardmill.records.versions.partitions import texts_of
from shardmill.records.versions.publish import publish, published
from shardmill.rows.rejects import without_values
from shardmill.sources.format import Note
from shardmill.stats.summary import Statistics
from shardmill.transforms.growth import with_sizes

Tell = Callable[[Note], None]


def publish_on_worker(state: Written | Skip) -> Iterator[dict | Count | Note]:
    notes: list[Note] = []
    if isinstance(state, Skip):
        stored = publish_without_new_rows(state.outcome, notes.append)
        if not state.outcome.removing:
            storage.remove_tree(state.outcome.draft.directory)
    else:
        stored = publish_build(state, notes.append)
        for name in ("rejected", "filtered", "added"):
            yield Count(f"rows_{name}", getattr(stored.manifest.ledger, name))
        shards = [shard for split in state.tally.splits.values() for shard in split.shards]
        yield Count("shards_written", len(shards))
        yield Count("bytes_written", sum(shard.bytes for shard in shards))
    yield from notes
    yield {"directory": stored.directory, "splits": stored.manifest.counts}


def publish_build(written: Written, tell: Tell) -> Stored:
    """Checks and describes a written build, and makes it the dataset's current one.

    It may be called again after a failure at any point, or after it has succeeded.
    """
    draft = written.plan.draft
    if done := published(draft):
        storage.remove_tree(draft.scratch)
        return done
    context, previous = written.rows.context, written.rows.context.previous
    new = _manifest_of_new_rows(written)
    previous.check_not_overtaken(draft.root, read_current(draft.root))
    folder = storage.unique(draft.scratch, "files")
    manifest = previous.joined(new)
    of_partitions, notes = judge_and_save_statistics(written, manifest, folder)
    manifest, more = _copy_source_transforms(manifest, written)
    notes += more
    manifest, more = with_class_names(manifest, written.plan, context, _mapped(written))
    manifest = save_tokenizers(manifest, written.plan, written.rows, folder)
    notes += [*more, *(Note(text, warning=True) for text in sorted(written.tally.doubts))]
    if written.rows.change:
        made = {at: (own, of_partitions.get(at)) for at, own in _by_partition(written).items()}
        manifest, more = write_partitions(manifest, made, written.rows.change.value, context, draft)
        notes += more
        manifest, more = _with_query_partitions(manifest, written.rows.change.value, context)
        notes += more
    check_no_rows_lost(context, manifest)
    events = [file for entry in written.rows.events for file in entry.value]
    manifest = _write_event_list(manifest, events, written.rows.started)
    revisions.write_schema(manifest, folder)
    _save_for_later_builds(written, folder)
    draft.copy_in(folder)
    _save_rejects(written)
    if graph := written.rows.graph or written.tally.graph:
        draft.copy_in(graph.folder)
    elif previous.mode is Mode.KEEP_SPLITS and previous.kept:
        copy_graph(previous.kept.stored, draft)
    return _commit(written.rows.started, manifest, notes, tell)


def publish_without_new_rows(outcome: NoNewRows, tell: Tell) -> Stored:
    """Ends an append that found no rows, and returns the current build.

    It publishes a new one only if partitions have expired, or are replaced by nothing.
    """
    started, current, draft = outcome.removing, outcome.current, outcome.draft
    if started is None:
        return current
    if done := published(draft):
        return done
    context, partitioning = started.context, current.manifest.partitioning
    assert partitioning is not None
    intake = context.inputs.intake
    change = PartitionChange(partitioning.feature)
    if intake and intake.replaced:
        started.expectations.value.judge(Statistics({}))
        named = {path: (value,) for path, value in intake.named.items()}
        change = intake_change(intake, partitioning.feature, context, of_files=named)
    manifest = revisions.revised(current, draft, "append", Ledger(0, 0))
    origin = origin_of(context, context.request.code, ()) | _inheritance(current.manifest)
    manifest, notes = write_partitions(replace(manifest, origin=origin), {}, change, context, draft)
    events = without_partitions(context.previous.events, change.replaced.__contains__)
    manifest = _write_event_list(manifest, events, started)
    revisions.copy_files(current, manifest, draft, (SPEC_FILE,))
    save_spec(context.spec_file, folder := storage.unique(draft.scratch, "files"))
    draft.copy_in(folder)
    return _commit(started, manifest, notes, tell)


def _with_query_partitions(
    manifest: Manifest, change: PartitionChange, context: BuildContext
) -> tuple[Manifest, list[Note]]:
    if "tables" not in manifest.origin:
        return manifest, []
    kept = context.request.appending.chosen(change.values, change.feature).kept
    added_to = list(set(change.values) - kept - set(change.replaced))
    check_not_repeated(
        manifest.origin["tables"], context.inputs.versions, texts_of(added_to, change.feature)
    )
    tables, notes = with_query_partitions(
        manifest.origin["tables"],
        context.inputs.versions,
        texts_of(change.values, change.feature),
        replaced=context.request.replaces,
    )
    return replace(manifest, origin=manifest.origin | {"tables": tables}), notes


def _write_event_list(manifest: Manifest, files: list[EventFile], started: Started) -> Manifest:
    if manifest.partitioning:
        files = without_partitions(files, manifest.partitioning.has_expired)
    previous = started.context.previous
    return write_events(
        manifest, files, previous.current if previous.events else None, started.draft
    )


def _commit(started: Started, manifest: Manifest, notes: list[Note], tell: Tell) -> Stored:
    """Checks that no input has changed, tells the notes, and swaps the manifest.

    The notes come before the swap, since a program may have turned warnings into errors.
    """
    context, draft = started.context, started.draft
    context.inputs.check_unchanged()
    for note in notes:
        tell(note)
    check = functools.partial(context.previous.check_not_overtaken, draft.root)
    return publish(draft, with_notes(manifest, notes), check)


def _manifest_of_new_rows(written: Written) -> Manifest:
    rows, plan, tally = written.rows, written.plan, written.tally
    context, graph, fitted = rows.context, rows.graph or tally.graph, rows.context.previous.fitted
    tally.check_rejects(plan.reader.budget)
    grown = {key.split for key in tally.splits}  # In an append, not every split need grow.
    splits = [name for name in rows.splits if name in grown or not context.previous.keeps_rows]
    origin = origin_of(
        context, context.request.code | (graph.code if graph else {}), rows.notes.value
    )
    if context.previous.is_append and not context.previous.keeps_rows:
        origin["action"] = "replace"
    transform, rules = None, request_rules(rows, tally.traits, _mapped(written))
    if graph:
        described = replace(graph.description, rules=rules)
        if rows.change and rows.program.sees_targets:
            change, trained = rows.change.value, sorted({u.partition for u in rows.train_units})
            values = (change.values[at] for at in trained)
            described = replace(described, taught_by=texts_of(values, change.feature))
        transform = described.to_json()
    elif fitted and fitted.passes_on_graph:
        transform, origin = (
            fitted.stored.manifest.transform,
            origin | _inheritance(fitted.stored.manifest),
        )
    elif fitted and fitted.stored.manifest.transform and plan.graph:
        transform = replace(with_sizes(plan.graph, rows.sizes), rules=rules).to_json()
    elif rules:
        origin["rules"] = rules_to_json(rules)
    shuffled = {key.split for key in plan.routes}
    return replace(
        manifest_of(plan.draft, tally, plan.schema, splits, shuffled, rows.rows_read),
        label=plan.label,
        transform=transform,
        origin=origin,
    )


def _inheritance(manifest: Manifest) -> dict[str, Any]:
    """The entries of a manifest's `origin` that the next build of its dataset carries over."""
    kept = ("inherits", "class_names", "tokenizers", "tokenized_with", "rules")
    return {key: own for key, own in manifest.origin.items() if key in kept}


def _copy_source_transforms(manifest: Manifest, written: Written) -> tuple[Manifest, list[Note]]:
    """If the source is a dataset whose transforms still hold, copies them into the build."""
    found = source_transforms(written.rows.context, manifest.schema, _mapped(written))
    if found is None or isinstance(found, Note):
        return manifest, [found] if found else []
    stored, description = found
    copy_graph(stored, written.plan.draft)
    origin = manifest.origin | {"inherits": stored.manifest.build}
    return replace(manifest, transform=description.to_json(), origin=origin), []


def _by_partition(written: Written) -> dict[int, dict[str, Split]]:
    found: dict[int, dict[str, Split]] = {}
    for key, split in sorted(written.tally.splits.items()):
        found.setdefault(key.partition, {})[key.split] = split.as_split(key in written.plan.routes)
    return found


def _mapped(written: Written) -> set[str]:
    return {name for types in written.rows.map_types if types for name in types.schema.by_name}


def _save_for_later_builds(written: Written, folder: str) -> None:
    context, (source, *sides) = written.rows.context, written.rows.types
    if context.previous.is_append and context.previous.fitted:
        source = with_old_columns(source, context.previous.fitted.types())
    save_types(
        [source, *sides], written.rows.map_types, next(iter(context.sample_rates), None), folder
    )
    save_spec_and_inputs(context, folder)


def _save_rejects(written: Written) -> None:
    """Saves the rejected rows; without their values if a column's values may not be stored."""
    draft, files = written.plan.draft, sorted(written.tally.reject_files)
    if not files:
        return
    plan, context = written.plan, written.rows.context
    mapped = _mapped(written) & plan.reader.source.schema.by_name.keys()
    hidden = [*plan.measurer.withheld, *dropped_names(context), *mapped]
    # What the transforms or `pack` leave out is as good as dropped.
    used = {*plan.schema.by_name, *plan.measurer.sources}
    hidden += [name for name in plan.reader.source.schema.names if name not in used]
    hides = bool(hidden or context.spec.preprocessing_fn)
    path = storage.join(draft.directory, REJECTS_FILE)
    with storage.create_whole(path, draft.scratch, flushed=False) as whole:
        for _, part in files:
            lines = storage.read(part).splitlines(keepends=True)
            whole.writelines(without_values(line, hidden) if hides else line for line in lines)
