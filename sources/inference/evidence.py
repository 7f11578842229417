"""What the rows of a source show about its columns. Evidence merges in any order."""

from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas.columns.arrow_tree import MAX_COLUMNS, Node, NodeKind, Route, Tree, path_of
from shardmill.schemas.columns.parts import take_apart, text_buffers
from shardmill.schemas.convert import casts, number_cells
from shardmill.schemas.dtypes import BYTES, FLOAT64, STRING, parse_dtype
from shardmill.schemas.errors import DataError
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.model import Declared, FormatOptions
from shardmill.sources.format import Chunk, Piece
from shardmill.sources.inference.readings import Fit, Misfit, try_readings
from shardmill.sources.registry import FORMATS

_CODE = r"^(0[0-9]+|\+[0-9 ]{7,})$"


@dataclass
class Evidence:
    """What a source's rows show about one column, or one node of a nested column.

    There is one for each route and kind (object, list, value or null) that occurs.

    Attributes:
      first: Where the route first occurs, which orders the features.
      present: For each split, how many entries are not missing.
      bytes: The size of its values as Arrow.
      entries, shortest, longest: For lists, their total, least and greatest length.
      typed: For values that came with a type: each type, and how many values had it.
      cells: How many values are text that may spell another type.
      spelled_missing: How many of those say "NA" or the like.
      fits: How well each reading, such as a decimal mark or a date order, fits the other cells.
      traits: `written_numbers` (floats were decimal text), `flat_lists` (a list may stand for a
        scalar or a fixed shape), `varies` (the type doesn't fix the lists' length), `named`,
        `over_float32`, `not_utf8`, `codes` (text such as 007, which no number can stand for).
      grouped: Pairs (decimal mark, CSV delimiter). In the files with that delimiter, reading by
        that decimal mark takes the other mark for a thousands mark in some cell.
      proven: Pairs of the same form, where that decimal mark fits more cells than the other.
    """

    route: Route
    kind: NodeKind
    first: tuple[int, ...]
    present: dict[str, int]
    bytes: int = 0
    entries: int = 0
    shortest: int | None = None
    longest: int = 0
    typed: list[tuple[Feature, int]] = field(default_factory=list)
    cells: int = 0
    spelled_missing: int = 0
    fits: dict[str, Fit] = field(default_factory=dict)
    traits: set[str] = field(default_factory=set)
    grouped: set[tuple[str, str]] = field(default_factory=set)
    proven: set[tuple[str, str]] = field(default_factory=set)

    @property
    def count(self) -> int:
        return sum(self.present.values())

    def absorb(self, other: "Evidence") -> None:
        """Adds other rows' evidence about the same route and kind to this, in place."""
        self.first = min(self.first, other.first)
        for split, count in other.present.items():
            self.present[split] = self.present.get(split, 0) + count
        self.bytes += other.bytes
        self.entries += other.entries
        lows = [low for low in (self.shortest, other.shortest) if low is not None]
        self.shortest, self.longest = min(lows, default=None), max(self.longest, other.longest)
        typed = Counter(dict(self.typed))
        typed.update(dict(other.typed))
        self.typed = list(typed.items())
        self.cells += other.cells
        self.spelled_missing += other.spelled_missing
        for name, fit in other.fits.items():
            self.fits[name] = self.fits.get(name, Fit()).merged(fit)
        self.traits |= other.traits
        self.grouped |= other.grouped
        self.proven |= other.proven


def merge(groups: Iterable[Iterable[Evidence]]) -> list[Evidence]:
    """Merges the evidence of each route and kind. It changes and reuses the objects given."""
    merged: dict[tuple[Route, NodeKind], Evidence] = {}
    for group in groups:
        for item in group:
            if (known := merged.setdefault((item.route, item.kind), item)) is not item:
                known.absorb(item)
    if len(merged) > 2 * MAX_COLUMNS:
        raise DataError(
            f"The source has over {MAX_COLUMNS:,} different columns, which is the limit.\n"
            "If an object's keys are data, such as ids, write it as a list of key and value "
            "objects, or name it in `drop`."
        )
    return list(merged.values())


@dataclass(frozen=True)
class Hints:
    """The parts of the spec, and of an earlier build, that guide type inference.

    Attributes:
      unused: The top-level columns that nothing needs, and that are never typed.
      earlier: The types that an earlier build settled, for columns that aren't declared.
      partition: The column whose distinct values the survey collects.
    """

    declared: Mapping[str, Declared]
    unused: frozenset[str]
    earlier: Mapping[str, Declared] = field(default_factory=dict)
    partition: str | None = None

    def of(self, route: Route) -> Declared:
        """What is declared for a route. A column of file paths counts as declared `string`."""
        name = "/".join(path_of(route))
        declared = self.declared.get(name) or self.earlier.get(name, _NOTHING)
        is_path = declared.file and declared.dtype != "bytes"
        return declared.model_copy(update={"dtype": "string"}) if is_path else declared

    def used(self, table: pa.Table) -> pa.Table:
        return table.select(
            [at for at, name in enumerate(table.column_names) if name not in self.unused]
        )


_NOTHING = Declared.model_construct()


def spellings(
    declared: Declared, options: FormatOptions
) -> tuple[bool | int | float | str, ...] | None:
    """What counts as missing for a feature in a file; None for the defaults."""
    chosen = options.missing if declared.missing is None else declared.missing
    return None if chosen is None else tuple(chosen)


def tree_of(table: pa.Table, piece: Piece, hints: Hints) -> Tree:
    try:
        return Tree(hints.used(table))
    except DataError as error:
        raise piece.file.error(str(error)) from None


def observe(chunk: Chunk, piece: Piece, hints: Hints) -> list[Evidence]:
    """The evidence that one chunk gives about each of its columns."""
    found = []
    for table, rows in chunk.tables:
        tree = tree_of(table, piece, hints)
        for at, node in enumerate(tree.nodes.values()):
            first = (*piece.order, int(rows[0]) if len(rows) else 0, at)
            item = Evidence(
                node.route, node.kind, first, {}, traits=set(FORMATS[piece.file.format].traits)
            )
            if node.route[0] not in chunk.unnamed:
                item.traits.add("named")
            array = node.array
            if node.kind == "list":
                _observe_lists(item, node)
            elif node.kind == "value":
                array = _observe_values(item, node, chunk, piece, hints, rows)
                item.bytes = array.nbytes if array.null_count < len(array) else 0
            item.present[piece.file.split] = len(array) - array.null_count
            found.append([item])
    return merge(found)


def _observe_lists(item: Evidence, node: Node) -> None:
    lengths = pc.list_value_length(node.array)
    item.entries = pc.sum(lengths).as_py() or 0
    item.shortest, item.longest = pc.min(lengths).as_py(), pc.max(lengths).as_py() or 0
    if node.size is None:
        item.traits.add("varies")
    elif item.shortest is None:
        item.shortest = item.longest = node.size


def _observe_values(
    item: Evidence, node: Node, chunk: Chunk, piece: Piece, hints: Hints, rows: np.ndarray
) -> pa.Array:
    """Records evidence about a node's values in `item`.

    Returns the values, with null for each that the spec names as missing.
    """
    feature, array = node.feature, node.array
    assert feature is not None
    declared, options = hints.of(node.route), piece.file.options
    if not feature.is_scalar:
        if feature.kind == "ragged":
            feature = feature.with_nullable_levels(take_apart(feature, array).valid)
        item.typed = [(feature, len(array) - array.null_count)]
        item.traits.discard("flat_lists")  # A whole tensor has its own shape and dtype.
        return array
    missing = spellings(declared, options)
    array = casts.without_missing(array, feature.dtype, casts.CellRules(missing))
    count = len(array) - array.null_count
    wanted = parse_dtype(declared.dtype) if declared.dtype else None
    is_cells = node.route[0] in chunk.cells
    if feature.dtype == STRING and (is_cells or (wanted and wanted.family != "string")):
        item.cells = count

        def misfit_at(at: int) -> Misfit:
            place = chunk.locate(int(rows[at])) if None not in node.route else None
            where = f"{piece.file.name}, {place.unit} {place.number}" if place else piece.file.name
            return Misfit((*piece.order, at), where, array[at].as_py()[:200])

        if wanted is None or wanted.family not in ("string", "bytes"):
            item.fits, item.spelled_missing = try_readings(
                array,
                codes=bool(wanted and (wanted.is_number or wanted.family == "decimal")),
                date_format=declared.date_format or options.date_format,
                default_missing=missing is None,
                misfit_at=misfit_at,
            )
            _observe_marks(item, piece.file.detail.get("syntax", {}).get("delimiter", ""))
        return array
    item.typed = [(feature, count)]
    if feature.dtype in (STRING, BYTES) and _has_codes(array):
        item.traits.add("codes")
    if "written_numbers" in item.traits and feature.dtype == STRING and missing is None:
        spelled = number_cells.without_default_missing(array)
        item.spelled_missing = spelled.null_count - array.null_count
    if "written_numbers" in item.traits and feature.dtype.family in ("int", "float"):
        numbers = feature.dtype.to_values(array)
        exact = feature.dtype == FLOAT64 or (np.abs(numbers.astype(np.float64)) <= 1 << 24).all()
        if not (exact and number_cells.survives_float32(numbers.astype(np.float64))):
            item.traits.add("over_float32")
    may_be_text = "flat_lists" in item.traits or declared.file
    if may_be_text and feature.dtype == BYTES and not _is_text(array):
        item.traits.add("not_utf8")
    return array


def _observe_marks(item: Evidence, delimiter: str) -> None:
    """Fills in `item.grouped` and `item.proven` from how well each decimal mark fits."""
    point, comma = (item.fits.get(mark, Fit()) for mark in ".,")
    for mark, fit, other, grouping in ((".", point, comma, "comma"), (",", comma, point, "point")):
        if grouping in fit.traits:
            item.grouped.add((mark, delimiter))
        if fit.count > other.count:
            item.proven.add((mark, delimiter))


def _has_codes(array: pa.Array) -> bool:
    """Whether any text is a code such as 007, or a telephone number."""
    offsets, data = text_buffers(array)
    if not len(data):
        return False
    firsts = data.take(offsets[:-1], mode="clip")
    likely = array.filter((firsts == ord("0")) | (firsts == ord("+")))
    return bool(len(likely) and pc.any(pc.match_substring_regex(likely, _CODE)).as_py())


def _is_text(array: pa.Array) -> bool:
    """Whether all values are valid UTF-8 with no zero byte, which would suggest raw numbers."""
    try:
        return not pc.any(pc.match_substring(array.cast(pa.large_string()), "\0")).as_py()
    except pa.ArrowInvalid:
        return False
