"""Turns a survey into a reader of typed rows, for the source and for each side table."""

from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from shardmill.building.incremental.kept_types import KeptHints, kept_hints
from shardmill.building.inputs.context import BuildContext
from shardmill.building.inputs.files import decoded_images, side_spec
from shardmill.rows import rejects
from shardmill.rows.operations.joining import side_key_dtype
from shardmill.rows.operations.tracked_rows import one_value
from shardmill.rows.splitting import SplitRule
from shardmill.rows.survey import Survey
from shardmill.rows.unit_reader import UnitReader
from shardmill.schemas.errors import DataError, quoted
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.model import Declared
from shardmill.sources.format import Needs, Note, SourceFile
from shardmill.sources.inference.evidence import Hints
from shardmill.sources.inference.misread_rows import check_embedded_files, check_wrapped_rows
from shardmill.sources.inference.source_plan import plan_source
from shardmill.sources.registry import format_of
from shardmill.sources.repeated_files import check_no_copies
from shardmill.sources.unpacking import plain_name


@dataclass(frozen=True)
class InputTable:
    """The source or a side table: its files, and what is declared about their columns."""

    files: Sequence[SourceFile]
    spec_file: SpecFile
    hints: Hints


class TypedSource(NamedTuple):
    """A source's survey, the reader of its typed rows, and notes on what was detected."""

    survey: Survey
    reader: UnitReader
    notes: list[Note]


def typed_source(survey: Survey, context: BuildContext) -> TypedSource | None:
    """Settles the source's types. Returns None if an append has found no row.

    That is no error: on a quiet day, a file may have only its header.
    """
    table = source_table(context)
    if context.previous.keeps_rows:
        survey = replace(survey, pieces=[each for each in survey.pieces if each.rows])
        grown = {each.piece.file.split for each in survey.pieces}
        table = replace(table, files=[file for file in table.files if file.split in grown])
        if not grown:
            return None
    if context.previous.seen:
        read = (context.inputs.files[each.piece.file.order[0]] for each in survey.pieces)
        context.previous.seen.check_no_copies(path for file in read for path in file.paths)
    reader, notes = typed_reader(survey, table, context)
    return TypedSource(survey, context.previous.aligned(reader, context.spec), notes)


def source_table(context: BuildContext) -> InputTable:
    decoded = decoded_images(context.request, context.previous)
    files = _with_needs(context.inputs.files, context.hints, decoded)
    return InputTable(files, context.spec_file, context.hints)


def _with_needs(
    files: Sequence[SourceFile], hints: Hints, decoded: Iterable[str] = ()
) -> list[SourceFile]:
    """Tells each file which columns are unused, are declared as text, or will be decoded."""
    texts = (n for n, own in {**hints.earlier, **hints.declared}.items() if own.dtype == "string")
    needs = Needs(hints.unused, frozenset(texts), frozenset(decoded))
    return [replace(file, needs=needs) for file in files]


def side_table(context: BuildContext, at: int, schema: RowSchema) -> InputTable:
    """The table of the join at position `at`, with its keys typed as they are in `schema`."""
    join, where = context.spec.join[at], context.spec_file.where("join", at)
    keys = {
        theirs: join.features.get(theirs, Declared()).model_copy(
            update={"dtype": side_key_dtype(one_value(schema, ours, where).dtype).name}
        )
        for ours, theirs in zip(join.key, join.side_keys, strict=True)
    }
    declared = {name: key for name, key in keys.items() if name in join.features}
    spec_file = replace(side_spec(context.spec_file, join, declared), name=where)
    hints = Hints(spec_file.spec.features, frozenset(), keys)
    types = context.previous.fitted.types(1 + at) if context.previous.fitted else None
    if types and types.declared.keys() >= keys.keys():
        hints = kept_hints(hints, types.declared | keys, types, [join])
    return InputTable(_with_needs(context.inputs.sides[at], hints), spec_file, hints)


def typed_reader(
    survey: Survey, table: InputTable, context: BuildContext
) -> tuple[UnitReader, list[Note]]:
    """Settles a table's types from its finished survey. The notes say what was detected."""
    files, hints = table.files, table.hints
    rows = Counter(dict.fromkeys((file.split for file in files), 0))
    by_file = Counter[tuple[int, ...]]()
    for surveyed in survey.pieces:
        rows[surveyed.piece.file.split] += surveyed.rows
        by_file[surveyed.piece.file.order[:1]] += surveyed.rows
    if empty := [split for split, count in rows.items() if not count]:
        names = ", ".join(file.name for file in files if file.split == empty[0])[:300]
        text = f"The split {quoted(empty[0])} has no rows: there are none in {names}."
        if all(plain_name(file.path).endswith(".txt") and not file.format for file in files):
            text += "\nSet `format: documents` for a row for each file, or else `format: lines`."
        raise DataError(text)
    # A JSON file of one object is a document, which may equal another.
    tables = [f for f in files if by_file[f.order[:1]] > (1 if f.format == "json" else 0)]
    check_no_copies(tables, context.inputs.stamps)
    budget = table.spec_file.spec.rejects.budget(rows.total())
    is_side = table.spec_file is not context.spec_file
    if survey.unparsed > budget:
        raise rejects.over_budget(
            survey.first_unparsed, survey.unparsed, budget, in_side_table=is_side
        )
    kept, options = hints if isinstance(hints, KeptHints) else None, files[0].options
    evidence = kept.narrowed(survey.evidence, options) if kept else survey.evidence
    first = survey.heads[0].file
    claims = format_of(first).claims(first, context.inputs.folder)
    source, notes = plan_source(evidence, survey.heads, dict(rows), hints, table.spec_file, claims)
    if kept:
        source, more = kept.applied(source, survey.evidence, options)
        notes += more
    if survey.empty_rows:
        notes.append(Note(f"passed over {survey.empty_rows:,} empty row(s) or repeated header(s)"))
    read = [each.piece.file for each in survey.pieces]
    if not (kept or table.spec_file.spec.explode or table.spec_file.spec.map):
        check_wrapped_rows(evidence, read, rows.total())
    check_embedded_files(evidence, hints)
    by_classes = {file.detail["classes"]: file for file in read if "classes" in file.detail}
    class_names = _class_names(list(by_classes.values()) or [first], source.schema, hints)
    source = replace(source, class_names=class_names)
    reader = UnitReader(source, SplitRule({}), budget, is_side_table=is_side)
    return reader, [*_file_notes(read, hints), *notes]


def _class_names(
    files: Sequence[SourceFile], schema: RowSchema, hints: Hints
) -> dict[str, list[str]]:
    """The names of class numbers. Raises if a number stands for different classes in two files."""
    known: dict[str, tuple[list[str], SourceFile]] = {}
    for file in files:
        for feature, names in format_of(file).class_names(file).items():
            others, other = known.setdefault(feature, (names, file))
            is_used = feature in schema and feature not in hints.unused
            if is_used and names[: len(others)] != others[: len(names)]:
                raise DataError(
                    f"{other.name} and {file.name} give the numbers of {quoted(feature)} different "
                    "names.\nWrite them with one list of classes, or add the column to `drop`."
                )
            if len(names) > len(others):
                known[feature] = names, file
    return {feature: names for feature, (names, _) in known.items()}


def _file_notes(files: Iterable[SourceFile], hints: Hints) -> Iterable[Note]:
    named: dict[Note, dict[tuple[int, ...], str]] = {}
    for file in files:
        for note in (note for note in file.notes if note.about not in hints.unused):
            named.setdefault(note, {})[file.order] = file.name
    for note, names in named.items():
        more = f" and {len(names) - 1:,} more" if len(names) > 1 else ""
        yield replace(note, text=f"{next(iter(names.values()))}{more}: {note.text}")
