"""How a build typed its source, kept so that a later build can read new files the same way.

New files alone may suggest something else: 7 where there were codes such as 007, or no way to tell
whether 03/04 is in March.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from shardmill.schemas.errors import listed
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.spec.model import Declared, FormatOptions
from shardmill.sources.format import Note
from shardmill.sources.inference.columns import Column
from shardmill.sources.inference.evidence import Evidence, Hints
from shardmill.sources.inference.readings import DECIMALS, Fit
from shardmill.sources.inference.source_plan import SourcePlan

_ISO = "year-first"


@dataclass(frozen=True)
class SourceTypes:
    """How one table's columns were typed.

    `declared` has their dtypes, and the `missing` spellings and `encoding` that the spec gave.
    """

    schema: RowSchema
    columns: tuple[Column, ...]
    declared: dict[str, Declared]

    @staticmethod
    def of(plan: SourcePlan, options: FormatOptions) -> "SourceTypes":
        declared = {}
        for column in plan.columns:
            given = plan.hints.of(column.route)
            missing = options.missing if given.missing is None else given.missing
            declared[column.feature.name] = Declared(
                dtype=column.feature.dtype.name, missing=missing, encoding=given.encoding
            )
        return SourceTypes(plan.schema, plan.columns, declared)

    def to_json(self) -> dict[str, Any]:
        columns = [
            {"route": c.route, "marker": c.marker, "decimal": c.decimal, "dates": c.dates}
            | self.declared[c.feature.name].model_dump(include={"missing", "encoding"})
            for c in self.columns
        ]
        return {"schema": self.schema.to_json(), "columns": columns}

    @staticmethod
    def from_json(data: dict[str, Any]) -> "SourceTypes":
        schema, columns, declared = RowSchema.from_json(data["schema"]), [], {}
        for feature, c in zip(schema.features, data["columns"], strict=True):
            columns.append(
                Column(tuple(c["route"]), feature, c["marker"], c["decimal"], c["dates"])
            )
            declared[feature.name] = Declared(
                dtype=feature.dtype.name, missing=c["missing"], encoding=c["encoding"]
            )
        return SourceTypes(schema, tuple(columns), declared)


@dataclass(frozen=True)
class KeptHints(Hints):
    """Hints that make a source be typed as an earlier build's was, unless the new spec differs.

    Attributes:
      labels: The columns that a source may lack altogether, even if they are optional.
    """

    types: SourceTypes | None = None
    labels: frozenset[str] = field(default_factory=frozenset)

    def narrowed(self, evidence: Sequence[Evidence], options: FormatOptions) -> list[Evidence]:
        """The evidence, narrowed to the date order or decimal mark that was used before."""
        styles = self._styles(evidence, options)
        return [
            replace(item, fits={style: item.fits.get(style, Fit())})
            if (style := styles.get(item.route))
            else item
            for item in evidence
        ]

    def applied(
        self, plan: SourcePlan, evidence: Sequence[Evidence], options: FormatOptions
    ) -> tuple[SourcePlan, list[Note]]:
        """The plan with the earlier build's features. A required one may become optional."""
        if self.types is None:
            return plan, []
        styles, before = self._styles(evidence, options), self.types.schema
        inside = {c.route[:end] for c in self.types.columns for end in range(1, len(c.route))}
        # Lists that are all empty, or objects that are all missing, don't show their members.
        found = {
            c.feature.name: c
            for c in plan.columns
            if c.feature.name in before or c.route not in inside
        }
        tops = {column.route[0] for column in plan.columns}
        written = {item.route for item in evidence if item.cells > item.spelled_missing}
        columns, lacking = {}, []
        for old in self.types.columns:
            name = old.feature.name
            if new := found.get(name):
                # A column with no cells today hands the earlier spelling on to the next build.
                if new.route not in written:
                    new = replace(new, decimal=old.decimal, dates=old.dates)
                if style := styles.get(new.route):
                    is_mark = style in DECIMALS
                    new = replace(new, decimal=style) if is_mark else replace(new, dates=style)
                columns[name] = replace(new, feature=self._feature(old, new))
            elif old.route[0] in tops:
                columns[name] = old
            elif (old.feature.optional or old.marker) and name not in self.labels:
                columns[name] = old
                lacking += [] if old.marker else [name]
        columns |= {name: column for name, column in found.items() if name not in columns}
        kept = before.select(columns) if columns.keys() & set(before.names) else plan.schema
        columns = {n: c for n, c in columns.items() if n in kept or n in found}
        schema = kept.updated(column.feature for column in columns.values())
        absent = {
            split: self._absent(
                {c.route[0] for c in plan.columns if c.feature.name in names}, columns
            )
            for split, names in plan.absent.items()
        }
        text = f"the source lacks {listed(lacking)}, so its rows count as missing there"
        ordered = tuple(columns[name] for name in schema.by_name)
        notes = [Note(text, warning=True)] if lacking else []
        return replace(plan, columns=ordered, schema=schema, absent=absent), notes

    def _feature(self, old: Column, new: Column) -> Feature:
        declared = self.declared.get(new.feature.name)
        if declared and (
            declared.file or declared.shape is not None or declared.ragged is not None
        ):
            return new.feature
        levels = set(old.feature.with_nullable_levels(new.feature.nullable).nullable)
        levels -= {0} if declared and declared.optional is False else set()
        fill = old.feature.fill if new.feature.dtype == old.feature.dtype else None
        fill = fill if new.feature.fill is None else new.feature.fill
        return replace(
            old.feature, dtype=new.feature.dtype, nullable=tuple(sorted(levels)), fill=fill
        )

    def _absent(
        self, tops: Collection[str | None], columns: Mapping[str, Column]
    ) -> tuple[str, ...]:
        return tuple(
            name
            for name, column in columns.items()
            if column.route[0] in tops and (not column.feature.optional or name in self.labels)
        )

    def _styles(self, evidence: Sequence[Evidence], options: FormatOptions) -> dict[Any, str]:
        """By route, the decimal mark or the order of dates that cells are to be read with."""
        before = {c.route: c for c in (self.types.columns if self.types else ()) if not c.marker}
        styles = {}
        for item in evidence:
            if item.route not in before or item.cells <= item.spelled_missing:
                continue
            old, declared = before[item.route], self.of(item.route)
            if declared.date_format or declared.dtype != old.feature.dtype.name:
                continue
            if old.feature.dtype.family not in ("date", "timestamp"):
                styles[item.route] = options.decimal or old.decimal
            elif options.date_format in item.fits:
                styles[item.route] = options.date_format or old.dates
            elif item.fits.get(_ISO, Fit()).count == item.cells - item.spelled_missing:
                # Only a format such as %Y-%d-%m would read these cells otherwise.
                styles[item.route] = old.dates if old.dates.startswith("%Y") else _ISO
            elif old.dates != _ISO or options.date_format:
                styles[item.route] = old.dates
        return styles


def kept_hints(
    hints: Hints,
    earlier: Mapping[str, Declared],
    types: SourceTypes | None,
    options: Sequence[FormatOptions],
    labels: Collection[str] = (),
) -> KeptHints:
    """`hints`, with an earlier build's declarations wherever the spec has none."""
    if any(given.missing is not None for given in options):
        earlier = {name: d.model_copy(update={"missing": None}) for name, d in earlier.items()}
    declared = {
        name: earlier.get(name, own).model_copy(update={k: v for k, v in own if v is not None})
        for name, own in hints.declared.items()
    }
    needed = {column.route[0] for column in types.columns} if types else set(hints.unused)
    return KeptHints(
        declared, hints.unused - needed, earlier, hints.partition, types, frozenset(labels)
    )
