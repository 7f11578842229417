"""From evidence and the spec's declarations to the features of a source."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from shardmill.schemas import nests
from shardmill.schemas.columns.arrow_tree import Route, path_of
from shardmill.schemas.dtypes import BOOL, BYTES, STRING, DType, parse_dtype
from shardmill.schemas.errors import quoted
from shardmill.schemas.features import Feature, Shape
from shardmill.schemas.nests import MARKER
from shardmill.schemas.spec.model import Declared, FormatOptions
from shardmill.sources.format import Note
from shardmill.sources.inference.cell_types import CellType, cell_type, habits_of
from shardmill.sources.inference.claims import Claim
from shardmill.sources.inference.common_types import check_zones, common_type
from shardmill.sources.inference.evidence import Evidence, Hints


@dataclass(frozen=True)
class Column:
    """How one feature is read from a source's batches."""

    route: Route
    feature: Feature
    marker: bool = False
    decimal: str = "."
    dates: str = "year-first"
    bytes: int = 0

    @property
    def path(self) -> nests.Path:
        return (*path_of(self.route), MARKER) if self.marker else path_of(self.route)


class Resolver:
    """Decides a source's columns from the evidence about its rows.

    Where rows disagree on whether a node is an object, a list or a value, the majority decides.
    """

    def __init__(
        self,
        evidence: Sequence[Evidence],
        hints: Hints,
        options: FormatOptions,
        claims: Mapping[str, Claim],
    ) -> None:
        self._hints, self._options, self._claims = hints, options, claims
        self._habits = habits_of(evidence)
        self.notes: list[Note] = []
        self._nodes: dict[Route, Evidence] = {}
        self._children: dict[Route, list[Route]] = {}
        self._splits: dict[Route, set[str]] = {}
        for item in sorted(evidence, key=lambda item: item.first):
            self._splits.setdefault(item.route, set()).update(item.present)
            if item.route not in self._nodes:
                self._children.setdefault(item.route[:-1], []).append(item.route)
            rivals = [self._nodes.get(item.route, item), item]
            self._nodes[item.route] = max(rivals, key=lambda r: (r.count, r.kind != "null"))

    def columns(self, rows: Mapping[str, int]) -> list[tuple[Column, set[str]]]:
        """Each column, with the splits that have it. `rows` is each split's number of rows."""
        found = []
        for route in self._children.get((), []):
            top = self._nodes[route]
            if top.count or "named" in top.traits:
                # A split that lacks the column altogether doesn't make it optional.
                splits = self._splits[route]
                total = sum(rows[split] for split in splits)
                found += [(column, splits) for column in self._walk(route, total, total, [], ())]
        names = nests.names_for([column.path for column, _ in found])
        return [
            (replace(column, feature=replace(column.feature, name=names[column.path])), splits)
            for column, splits in found
        ]

    def _walk(
        self,
        route: Route,
        slots: int,
        within: int,
        lists: list[Evidence],
        nullable: tuple[int, ...],
    ) -> Iterator[Column]:
        """Yields the columns at and below a route.

        Args:
          slots: How many entries the enclosing list level has, or how many rows at the top.
          within: How many of those have their parent object present.
          lists: The evidence of each enclosing list, outermost first.
          nullable: The enclosing levels at which something is missing.
        """
        item = self._nodes.get(route) or Evidence(route, "null", (), {})
        here = nullable + ((len(lists),) if item.count < slots else ())
        if item.kind == "list":
            yield from self._walk((*route, None), item.entries, item.entries, [*lists, item], here)
        elif item.kind == "object":
            members = [child for child in self._children.get(route, []) if child[-1] is not None]
            for child in members:
                yield from self._walk(child, slots, item.count, lists, nullable)
            if item.count < within or not members:
                marker = _listed(Feature("", BOOL), lists, nullable)
                yield Column(route, marker, marker=True)
        else:
            yield self._leaf(item, lists, here)

    def _leaf(self, item: Evidence, lists: list[Evidence], nullable: tuple[int, ...]) -> Column:
        """Settles the dtype, shape and nullability of the values at one route."""
        name, declared = "/".join(path_of(item.route)), self._hints.of(item.route)
        wanted = parse_dtype(declared.dtype) if declared.dtype else None
        if declared.file and "not_utf8" in item.traits:
            wanted = BYTES  # The column holds the files themselves, and not their paths.
        counted = [(feature.dtype, count) for feature, count in item.typed]
        words = sum(count for dtype, count in counted if dtype == STRING)
        if 0 < words == item.spelled_missing < item.count:  # JSON's "n/a" among numbers.
            counted = [(dtype, count) for dtype, count in counted if dtype != STRING]
        cells = CellType(STRING)
        if item.cells:
            date_format = declared.date_format or self._options.date_format
            cells = cell_type(item, name, wanted, date_format, self._habits, self._options.decimal)
            counted.append((cells.dtype, item.cells))
            self.notes += [cells.note] if cells.note else []
        claim = self._claims.get(name)
        if not counted and claim:
            counted = [(claim.dtype, 0)]
        if wanted is None:
            check_zones(counted, name)
        dtype, by_majority = common_type(counted, item.traits)
        if by_majority and wanted is None:
            kinds = " and ".join(sorted({str(kind) for kind, count in counted if count}))
            text = f"the column {quoted(name)} mixes {kinds}, and is read as {dtype}"
            self.notes.append(Note(f"{text}. Declare its dtype to settle this.", warning=True))
        dtype = wanted or dtype
        if item.spelled_missing and dtype.family not in ("string", "bytes"):
            nullable += (len(lists),)
        natural = _common_form(
            [feature for feature, _ in sorted(item.typed, key=_commonest)], dtype
        )
        natural = replace(natural, nullable=tuple(sorted({*natural.nullable, *nullable})))
        if lists:
            natural = _listed(natural, lists, natural.nullable)
            if all("flat_lists" in level.traits for level in lists):
                natural = _by_content(natural, lists, claim)
        feature = _as_declared(natural, declared, lists)
        return Column(
            item.route, feature, decimal=cells.decimal, dates=cells.dates, bytes=item.bytes
        )


def _commonest(counted: tuple[Feature, int]) -> tuple[int, str]:
    return -counted[1], counted[0].describe()


def _common_form(features: Sequence[Feature], dtype: DType) -> Feature:
    """The kind and shape that hold all `features` of the same rank as the first, the commonest."""
    if not features:
        return Feature("", dtype)
    alike = [feature for feature in features if feature.rank == features[0].rank]
    shape = tuple(
        dims[0] if len(set(dims)) == 1 else None
        for dims in zip(*(f.shape for f in alike), strict=True)
    )
    base = next((feature for feature in alike if feature.kind == "ragged"), alike[0])
    nullable = tuple({level for feature in alike for level in feature.nullable})
    return replace(base, dtype=dtype, shape=shape, nullable=nullable, stored_shape=None)


def _listed(leaf: Feature, lists: Sequence[Evidence], nullable: tuple[int, ...]) -> Feature:
    """The feature for a value inside lists. It is ragged if inner lists vary or miss entries."""
    shape = tuple(
        level.longest if "varies" not in level.traits and level.shortest == level.longest else None
        for level in lists
    )
    is_dense = None not in shape[1:] and not set(nullable) - {0}
    return Feature("", leaf.dtype, "dense" if is_dense else "ragged", shape, nullable)


def _by_content(feature: Feature, lists: Sequence[Evidence], claim: Claim | None) -> Feature:
    """Infers scalars and fixed shapes from lengths, since an Example holds only flat lists."""
    values, outer = lists[-1], feature.shape[:-1]
    length = values.longest if values.shortest == values.longest else None
    if values.shortest is None and claim and claim.shape is not None:
        length = math.prod(claim.shape)
    inner: Shape = (None,) if not length else () if length == 1 else (length,)
    if claim and claim.shape is not None and math.prod(claim.shape) == length:
        # tensorflow-metadata writes the shape of a single value as [1].
        inner = () if claim.shape == (1,) else claim.shape
    elif claim and claim.is_list:
        inner = (None,)
    if None in inner or set(feature.nullable) - {0}:
        return feature
    return replace(feature, kind="dense", shape=(*outer, *inner))


def _as_declared(natural: Feature, declared: Declared, lists: Sequence[Evidence]) -> Feature:
    """An inferred feature with the spec's `shape`, `ragged` and `optional` applied to it."""
    feature = natural
    if declared.shape is not None:
        uneven = len(declared.shape) == natural.rank and None in declared.shape[1:]
        kind = natural.kind if natural.kind == "sparse" or uneven else "dense"
        feature = replace(feature, shape=declared.shape, kind=kind)
        if not declared.shape and lists and lists[0].shortest == 0:
            feature = replace(feature, nullable=(0,))
    if declared.ragged is not None and feature.rank:
        feature = replace(feature, kind="ragged" if declared.ragged else "dense")
    nullable = set(feature.nullable) & set(feature.levels)
    if feature.rank != natural.rank:
        nullable &= {0}
    if declared.optional is not None:
        nullable = nullable | {0} if declared.optional else nullable - {0}
    inner_dims = (
        feature.inner_dims if (feature.kind, feature.shape) == (natural.kind, natural.shape) else 0
    )
    return replace(feature, nullable=tuple(sorted(nullable)), inner_dims=inner_dims)
