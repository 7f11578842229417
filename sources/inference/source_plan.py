"""Settles a source's columns and their types, from the evidence of all its rows."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from shardmill.schemas import nests
from shardmill.schemas.convert.fills import physical_fill
from shardmill.schemas.errors import DataError, listed, quoted, suggestion
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.file import SpecFile
from shardmill.sources.format import Note, SourceFile
from shardmill.sources.inference import evidence
from shardmill.sources.inference.claims import Claim
from shardmill.sources.inference.columns import Column, Resolver
from shardmill.sources.inference.evidence import Evidence, Hints
from shardmill.sources.registry import FORMATS


@dataclass(frozen=True)
class SourcePlan:
    """How every later pass types the source's rows.

    Attributes:
      aliases: Column names that some files spell in another letter case, and their usual spelling.
      absent: For each of the source's splits, the features that it lacks altogether.
      class_names: What the source's writer calls the numbers of some features.
    """

    hints: Hints
    columns: tuple[Column, ...]
    schema: RowSchema
    aliases: dict[str, str]
    absent: dict[str, tuple[str, ...]]
    class_names: dict[str, list[str]] = field(default_factory=dict)


@dataclass(frozen=True)
class FileHead:
    """A file's top-level columns, for formats in which all of a file's rows have the same.

    `unparsed` counts the rows of the file's whole split that couldn't be parsed.
    """

    file: SourceFile
    names: tuple[str, ...]
    unparsed: int = 0


def plan_source(
    found: list[Evidence],
    heads: Sequence[FileHead],
    rows: dict[str, int],
    hints: Hints,
    spec_file: SpecFile,
    claims: dict[str, Claim],
) -> tuple[SourcePlan, list[Note]]:
    """Settles a source's features from its evidence. Returns the plan, and notes for the user.

    `heads` has each different list of columns of each split, in order.
    """
    aliases = _aliases(heads)
    found = evidence.merge(
        [replace(item, route=(aliases.get(item.route[0] or "", item.route[0]), *item.route[1:]))]
        for item in found
    )
    first = heads[0].file
    resolver = Resolver(found, hints, first.options, claims)
    # A row that is rejected whole doesn't make every column optional.
    unparsed = {head.file.split: head.unparsed for head in heads}
    resolved = resolver.columns({s: count - unparsed.get(s, 0) for s, count in rows.items()})
    if not resolved:
        raise DataError(f"{first.name}: no column is left to store. Check the file and `drop`.")
    label = spec_file.spec.label
    absent: dict[str, list[str]] = {split: [] for split in rows}
    columns = []
    for column, splits in resolved:
        feature = column.feature
        for split in rows.keys() - splits:
            # An object that may be null is simply null where its column is lacking.
            may_lack = feature.optional or (column.marker and feature.is_scalar)
            if not may_lack or feature.name in label:
                absent[split].append(feature.name)
        if (fill := hints.of(column.route).fill) is not None and not column.marker:
            where = spec_file.where("features", feature.name, "fill")
            feature = replace(feature, fill=physical_fill(fill, feature.dtype, where))
        columns.append(replace(column, feature=feature))
    schema = _schema(columns, first)
    if not spec_file.spec.map:  # A map may make a declared feature later.
        # Files that follow an earlier build may lack an optional column.
        wanted = {
            name for name, own in hints.declared.items() if not (hints.earlier and own.optional)
        }
        check_declared(wanted - hints.unused, schema, spec_file)
    plan = SourcePlan(
        hints, tuple(columns), schema, aliases, {s: tuple(n) for s, n in absent.items()}
    )
    notes = [Note(f"took the column {quoted(a)} for {quoted(b)}") for a, b in aliases.items()]
    _check_same_table(heads, aliases, schema, hints)
    return plan, [*notes, *resolver.notes, *_uneven_files(heads, aliases, schema)]


def check_declared(names: Iterable[str], schema: RowSchema, spec_file: SpecFile) -> None:
    if unknown := [name for name in names if name not in schema]:
        name, maps = min(unknown), ", and no map makes one" if spec_file.spec.map else ""
        message = f"the source has no column {quoted(name)}{maps}. {suggestion(name, schema.names)}"
        raise spec_file.error(("features", name), message)


def _aliases(heads: Sequence[FileHead]) -> dict[str, str]:
    """Maps each column name to its first spelling, where files differ only in letter case.

    Such names are one column, unless some file has both.
    """
    usual: dict[str, str] = {}
    ambiguous = set()
    named = [head.names for head in heads if FORMATS[head.file.format].has_header]
    for names in named:
        folded = [name.casefold() for name in names]
        if len(set(folded)) < len(folded):
            ambiguous |= {name for name in folded if folded.count(name) > 1}
        usual = dict(zip(folded, names, strict=True)) | usual
    return {
        name: usual[name.casefold()]
        for names in named
        for name in names
        if name != usual[name.casefold()] and name.casefold() not in ambiguous
    }


def _check_same_table(
    heads: Sequence[FileHead], aliases: dict[str, str], schema: RowSchema, hints: Hints
) -> None:
    """Raises if two files of a split each have a column that the other lacks.

    A column was then renamed, or the files hold different tables. One that the spec declares as
    optional doesn't count. Formats without a header only need to share a column with the others.
    """
    features = set(schema.names)
    counted = {
        name
        for name in {aliases.get(name, name) for head in heads for name in head.names}
        if (name in features or nests.find(schema.structure, name))
        and name not in hints.unused
        and not (name in hints.declared and hints.declared[name].optional)
    }
    columns = [(head.file, counted & {aliases.get(n, n) for n in head.names}) for head in heads]
    # Files without a header may have any number of different sets of keys, so one stands for them.
    firsts = {(file.split, file.format): (file, names) for file, names in reversed(columns)}
    tables = [pair for pair in columns if FORMATS[pair[0].format].has_header]
    tables.sort(key=lambda pair: (pair[0].split, len(pair[1])))
    unrelated = (
        (one, other)
        for one, other in itertools.combinations(firsts.values(), 2)
        if one[1].isdisjoint(other[1].difference(other[0].partition))
    )
    for (one, ours), (other, theirs) in itertools.chain(itertools.pairwise(tables), unrelated):
        if one.split == other.split and ours - theirs and theirs - ours:
            raise DataError(
                f"{one.name} has {listed(sorted(ours - theirs), 5)}, and {other.name} has "
                f"{listed(sorted(theirs - ours), 5)} instead.\nIf a file holds another table, "
                "leave it out of `path`. If a column was renamed, give it one name. If rows may "
                "lack these columns, declare each as `optional: true` under `features`."
            )


def _uneven_files(
    heads: Sequence[FileHead], aliases: dict[str, str], schema: RowSchema
) -> Iterable[Note]:
    """A warning for each file that lacks columns which other files of its split have."""
    tables = [head for head in heads if FORMATS[head.file.format].has_header]
    names = [[aliases.get(name, name) for name in head.names] for head in tables]
    for head, own in zip(tables, names, strict=True):
        siblings = (
            ns
            for other, ns in zip(tables, names, strict=True)
            if other.file.split == head.file.split
        )
        expected = dict.fromkeys(name for some in siblings for name in some)
        if lacking := [n for n in expected if n not in own and nests.find(schema.structure, n)]:
            text = f"{head.file.name} lacks {listed(lacking)}, which other files have"
            yield Note(f"{text}; its rows count as missing there", warning=True)


def _schema(columns: Sequence[Column], first: SourceFile) -> RowSchema:
    # The marker of an object that has members, outside any list, is hidden; others are features.
    parents = {
        column.path[:depth]
        for column in columns
        if not column.marker
        for depth in range(len(column.path))
    }
    hidden = {
        column.path[:-1]: column.feature.name
        for column in columns
        if column.marker and column.feature.is_scalar and column.path[:-1] in parents
    }
    visible = {c.path: c.feature.name for c in columns if c.feature.name not in hidden.values()}
    structure: nests.Node = nests.from_paths(visible, hidden)
    if (template := nests.from_json(first.detail.get("structure"))) is not None:
        assert isinstance(structure, nests.Group)
        structure = nests.graft(template, structure)
    return RowSchema(tuple(column.feature for column in columns), structure)
