"""The interface of a source format, and the files, pieces and chunks that it works on."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, NamedTuple

import numpy as np
import pyarrow as pa

from shardmill.schemas.errors import DataError
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import Feature
from shardmill.schemas.spec.model import FormatOptions
from shardmill.schemas.spec.sections import Section
from shardmill.sources.inference.claims import Claim
from shardmill.user_code.references import CodeFinder

# How much of a source one worker holds at a time. Shard bytes depend on it.
PIECE_BYTES = 8 << 20
# No record may be longer. This bounds what a file without line ends can make a worker hold.
MAX_RECORD_BYTES = 256 << 20


@dataclass(frozen=True)
class Note:
    """A message for the user about what was detected.

    A `warning` asks them to act. A note `about` a column isn't shown if nothing uses that column.

    One that is `about` a column isn't shown if nothing uses that column.
    """

    text: str
    warning: bool = False
    about: str | None = None


@dataclass(frozen=True)
class Needs:
    """How a build will use a file's columns. A format may skip work, or a fault, because of it.

    Attributes:
      unused: The columns that are dropped, with nothing made from them.
      texts: The columns that are declared as text.
      decoded: The images that a step will decode, which checks them.
    """

    unused: frozenset[str] = frozenset()
    texts: frozenset[str] = frozenset()
    decoded: frozenset[str] = frozenset()


@dataclass(frozen=True)
class SourceFile:
    """One file of a source, and what is known about it so far.

    Attributes:
      order: Sorts files into source order.
      name: What messages call the file.
      path: Where its bytes are, which for a compressed file is an unpacked copy.
      relative: Its path below the folder or pattern that found it.
      partition: The columns that its path gives to each of its rows.
      detail: Whatever the format worked out about it, as JSON values.
      resolved: What each format's `resolve` gave for its options, by the format's name.
      refuses_splits: If it is an archive of files like train.csv and test.csv, that is an error.
    """

    order: tuple[int, ...]
    split: str
    name: str
    path: str
    options: FormatOptions
    format: str = ""
    partition: dict[str, str | None] = field(default_factory=dict)
    detail: dict[str, Any] = field(default_factory=dict)
    notes: tuple[Note, ...] = ()
    relative: str = ""
    resolved: dict[str, Any] = field(default_factory=dict)
    needs: Needs = Needs()
    refuses_splits: bool = False

    @property
    def paths(self) -> list[str]:
        """The paths of the listed files behind this one: several, if a format combined them."""
        return list(self.detail.get("paths", {"": self.path}).values())

    def error(self, message: str, line: int | None = None) -> DataError:
        return DataError(f"{self.name}{f', line {line}' if line else ''}: {message}")


@dataclass(frozen=True)
class Piece:
    """A part of a file that one worker reads alone.

    Attributes:
      start, stop: Its bounds, in whatever the format counts.
      size: About how many bytes it holds.
      line: The number of its first line or row, from 1.
      spooled: The file that holds its rows as Arrow, if they were decoded ahead of time.
      scan: What `Format.scan` found out for `Format.settle`.
      limit: If set, only this many of its first rows are read.
    """

    file: SourceFile
    start: int
    stop: int
    size: int
    line: int = 1
    spooled: str | None = None
    scan: Any = None
    limit: int | None = None

    @property
    def order(self) -> tuple[int, ...]:
        return (*self.file.order, self.start, self.line)


class Place(NamedTuple):
    """Where a row came from, for error messages.

    An example is `("line", 12, the line's text)`. `file` is set if each row is a file of its own.
    """

    unit: str
    number: int
    raw: str | None
    file: str | None = None


@dataclass
class Chunk:
    """The parsed rows of one piece. Each row is either in one of `tables` or has a fault.

    Attributes:
      tables: Pairs of a table and its rows' positions. There are several only if types disagree.
      locate: Finds where the row at a position came from, for error messages.
      cells: The columns that are untyped text, whose types are still to be inferred.
      unnamed: The columns that had no name, and are dropped if they prove empty.
      empty_rows: The line numbers of skipped rows, which are bare separators or a header again.
      numbers: Returns every row's line number at once. None if they are consecutive.
      check: Raises if there are signs that these rows were misread. Only the first pass calls it.
    """

    rows: int
    tables: list[tuple[pa.Table, np.ndarray]]
    locate: Callable[[int], Place]
    faults: list[Fault] = field(default_factory=list)
    cells: frozenset[str] = frozenset()
    unnamed: frozenset[str] = frozenset()
    empty_rows: Sequence[int] = ()
    numbers: Callable[[], np.ndarray] | None = None
    check: Callable[[], None] | None = None

    def first(self, count: int) -> "Chunk":
        """The chunk cut down to its first `count` rows."""
        if count >= self.rows:
            return self
        kept = [(table.filter(rows < count), rows[rows < count]) for table, rows in self.tables]
        numbers = self.numbers
        return replace(
            self,
            rows=count,
            tables=[(table, rows) for table, rows in kept if len(rows)],
            faults=[fault for fault in self.faults if fault.row < count],
            empty_rows=[line for line in self.empty_rows if line < self.locate(count).number],
            numbers=numbers and (lambda: numbers()[:count]),
        )


@dataclass(frozen=True)
class Workspace:
    """Where a format may spool files, and how large its pieces should be."""

    scratch: str
    piece_bytes: int


class Format:
    """A file format. Its pieces depend on the file alone, never on the runner or the workers.

    A file goes through `open`, then each piece through `scan`, in parallel, then all of them
    through `settle`. The settled pieces hold each row exactly once. A format needs only `name`,
    `open` and `read`; the rest is all that a build may ask of one.
    """

    name: ClassVar[str]
    extensions: ClassVar[tuple[str, ...]] = ()
    # Its own keys under a spec's `source`. It gets their values from `file.options.own`.
    options: ClassVar[type[Section]] = Section
    # Whether a spec may give its name as the `format`.
    is_public: ClassVar[bool] = True
    # Whether every row of a file has the same columns, so that a file that lacks one stands out.
    has_header: ClassVar[bool] = True
    # Whether `open` takes a file as it is listed, and unpacks for itself whatever needs that.
    opens_itself: ClassVar[bool] = False
    # Whether its files are zip archives, which must not be taken for packed files.
    is_zip: ClassVar[bool] = False
    # Whether a file of no bytes is one of no rows, and not a mistake.
    may_be_empty: ClassVar[bool] = False
    # Whether the data at a path never changes, because each later version gets another path.
    is_immutable: ClassVar[bool] = False
    # Whether a source is a table that changes, which `take_snapshot` turns into files to read.
    is_live: ClassVar[bool] = False
    # Whether its features know more than a spec can declare, such as how many ids they have.
    stores_features: ClassVar[bool] = False
    # Whether reading runs a user's code, which may be slow however small the file is.
    runs_user_code: ClassVar[bool] = False
    # Whether a file names other files to read, whose changes a build can't detect.
    names_files: ClassVar[bool] = False
    # How many times its size a file is likely to be once it is decoded.
    expansion: ClassVar[float] = 1
    # If each file is one row, the kind of `media.Loader` that reads it, which names its feature.
    media: ClassVar[str | None] = None
    # The feature that is the label, unless the spec says otherwise.
    label: ClassVar[str | None] = None
    # Caveats about the Arrow types in its tables, for type inference. See `Evidence.traits`.
    traits: ClassVar[frozenset[str]] = frozenset()

    def is_implied(self, options: FormatOptions) -> bool:
        """Whether these options ask for this format without giving its name."""
        return False

    def resolve(self, options: FormatOptions, finder: CodeFinder, where: str) -> Any:
        """Reads what the options name on the caller's machine, for `SourceFile.resolved`."""
        return None

    def recognises(self, start: bytes) -> bool:
        """Whether a file that begins with these bytes is certainly in this format."""
        return False

    def recognises_layout(self, files: Sequence[SourceFile]) -> Note | None:
        """A note if the paths of a split's files, of unknown format, suggest this format."""
        return None

    def owns_folder(self, folder: str) -> bool:
        """Whether a folder is one source in this format, and not a collection of files."""
        return False

    def file_for(self, path: str) -> str | None:
        """The file to read in place of a folder or of a path that doesn't exist, if any."""
        return None

    def files_in(self, folder: str, names: Collection[str]) -> list[str] | None:
        """A folder's data files, if an index among the folder's file `names` lists them."""
        return None

    def divide(self, file: SourceFile, split: str | None) -> list[SourceFile]:
        """Returns a SourceFile for each split that a listed file holds.

        `split` is the split that the spec gives the file, or None if the spec names no splits.
        """
        return [replace(file, split=split or file.split)]

    def take_snapshot(
        self, tables: Sequence[SourceFile], workspace: Workspace, rows: int | None
    ) -> list[list[SourceFile]]:
        """For each of a build's live tables, the files that hold at least its first `rows`.

        It runs once, in the process that starts the build. A table's `detail` has the `name` and
        the `version` that `divide` gave it, and in an append the version to read the rows `since`.
        """
        raise NotImplementedError

    def companions(self, file: SourceFile) -> list[str]:
        """Glob patterns for other files whose changes would change this file's rows."""
        return []

    def column_names(self, file: SourceFile, scratch: str) -> Collection[str] | None:
        """The names of a file's features, or None unless its header or schema tells them.

        It must not read any row.
        """
        return None

    def known_features(self, file: SourceFile) -> list[Feature]:
        """The features whose types follow from the format alone."""
        return []

    def claims(self, file: SourceFile, folder: str) -> dict[str, Claim]:
        """What a separate schema file says of a file's features, by feature name.

        `file.name` is relative to `folder`.
        """
        return {}

    def class_names(self, file: SourceFile) -> dict[str, list[str]]:
        """For each feature of class numbers, the names that the file's writer recorded."""
        return {}

    def arrange(self, files: Sequence[SourceFile]) -> Sequence[SourceFile]:
        """Adjusts a split's files as a whole, before an append drops those already read."""
        return files

    def combine(self, files: Sequence[SourceFile]) -> list[SourceFile]:
        """Merges the files of a split that hold different columns of the same rows."""
        return list(files)

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        """Cuts a file into provisional pieces, for `scan` to examine in parallel."""
        raise NotImplementedError

    def scan(self, piece: Piece, workspace: Workspace) -> Iterator[Piece]:
        """Examines or spools one piece, independently of the others. It may yield several."""
        yield piece

    def settle(self, pieces: Sequence[Piece]) -> list[Piece]:
        """The final pieces of one file, given its scanned pieces in order.

        A preview gives only the leading ones, and doesn't read the last piece that it gets back.
        """
        return list(pieces)

    def read(self, piece: Piece) -> Chunk:
        """Parses a settled piece. A build may call this several times for the same piece."""
        raise NotImplementedError


def whole(table: pa.Table) -> list[tuple[pa.Table, np.ndarray]]:
    """`Chunk.tables` for rows that are all in one table."""
    return [(table, np.arange(table.num_rows))]
