"""The manifest: everything that a reader needs to know about a dataset without scanning it."""

import hashlib
import json
import posixpath
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from shardmill.records.files import storage
from shardmill.records.manifest_types import check_types
from shardmill.records.names import BUILD_ID, BUILD_MANIFEST, MANIFEST
from shardmill.records.upgrade import upgraded
from shardmill.schemas.errors import DamagedError, ShardmillError, quoted
from shardmill.schemas.features import Feature, RowSchema
from shardmill.schemas.ordering import natural_order

FORMAT = "shardmill"
# The version that builds are written in. `upgrade.py` reads the earlier ones.
FORMAT_VERSION = 3

Compression = Literal["gzip", "none"]
# A partition's value in its physical form, such as a date's day number.
Value = Any


def order_of(value: Value) -> Any:
    """The key that partitions are sorted by. Text is in natural order, as files are."""
    return natural_order(value) if isinstance(value, str) else value


@dataclass(frozen=True)
class ListedFile:
    """A file that isn't a shard or an index. Its path is relative to the dataset's folder."""

    path: str
    bytes: int
    sha256: str

    @staticmethod
    def of(data: dict[str, Any]) -> "ListedFile":
        _check_path(data["path"])
        return ListedFile(data["path"], data["bytes"], data["sha256"])


@dataclass(frozen=True)
class Shard:
    """One TFRecord file. Paths are relative to the dataset's folder.

    Attributes:
      packing: `members` is one gzip member a block, `plain` is uncompressed, and `stream` is
        another tool's gzip file.
    """

    path: str
    rows: int
    bytes: int
    sha256: str
    index: str
    index_sha256: str
    packing: Literal["members", "plain", "stream"] = "members"


@dataclass(frozen=True)
class Split:
    """One split's shards, and what its records lack.

    Attributes:
      absent: The features that this split's records lack altogether.
      missing: For each feature that misses anything here, how many rows do.
    """

    shards: tuple[Shard, ...]
    shuffled: bool = False
    absent: tuple[str, ...] = ()
    missing: dict[str, int] = field(default_factory=dict)

    @property
    def rows(self) -> int:
        return sum(shard.rows for shard in self.shards)

    @property
    def bytes(self) -> int:
        return sum(shard.bytes for shard in self.shards)

    def to_json(self) -> dict[str, Any]:
        return {"rows": self.rows, **vars(self), "shards": list(map(vars, self.shards))}


@dataclass(frozen=True)
class Segment:
    """The rows that one build added to one partition. No shard is in two segments.

    Attributes:
      partition: Its `value` as text.
      number: Orders the segments of a partition.
      features: How many features the dataset had when it was added. Its rows lack later ones.
      deleted: How many of its rows `delete` has removed since.
      is_kept: --keep added it to stored rows, whose files may be gone.
    """

    partition: str
    value: Value
    number: int
    build: str
    features: int
    splits: dict[str, Split]
    statistics: ListedFile | None
    deleted: int = 0
    is_kept: bool = False

    @property
    def rows(self) -> int:
        return sum(split.rows for split in self.splits.values())

    def to_json(self) -> dict[str, Any]:
        splits = {name: split.to_json() for name, split in self.splits.items()}
        return vars(self) | {
            "splits": splits,
            "statistics": self.statistics and vars(self.statistics),
        }

    @staticmethod
    def from_json(data: dict[str, Any]) -> "Segment":
        splits = {name: _split(split) for name, split in data["splits"].items()}
        statistics = data["statistics"] and ListedFile.of(data["statistics"])
        return replace(Segment(**data), splits=splits, statistics=statistics)


@dataclass(frozen=True)
class Partitioning:
    """What a manifest says of a dataset's partitions. It doesn't grow with their number.

    Attributes:
      feature: The source's column, which needn't be stored.
      rows: Each split's number of rows, over all partitions.
      expired: The greatest value that has expired. No row up to it is taken in again.
      segments, inputs: The links to the pages that list the segments, and the input files.
      is_natural: Segments are read in the `order_of` their values, and not by code points.
    """

    feature: Feature
    rows: dict[str, int] = field(default_factory=dict)
    expired: Value = None
    segments: tuple[dict[str, Any], ...] = ()
    inputs: tuple[dict[str, Any], ...] = ()
    is_natural: bool = True

    def has_expired(self, value: Value) -> bool:
        return self.expired is not None and order_of(value) <= order_of(self.expired)

    def to_json(self) -> dict[str, Any]:
        kept = {key: value for key, value in vars(self).items() if key != "rows"}
        return kept | {"feature": self.feature.to_json()}


def absent_from(splits: Iterable[Split]) -> set[str]:
    """The features that any of the splits lacks."""
    return {name for split in splits for name in split.absent}


@dataclass(frozen=True)
class Ledger:
    """The account of where every row went: read + added = written + rejected + filtered.

    Only `explode` and `pack` add rows. `filtered_by` counts the filtered rows by the stage that
    left them out, or merged them into others.
    """

    read: int
    written: int
    rejected: int = 0
    filtered: int = 0
    added: int = 0
    filtered_by: dict[str, int] = field(default_factory=dict)

    @property
    def totals(self) -> dict[str, int]:
        return {key: value for key, value in vars(self).items() if key != "filtered_by"}


@dataclass(frozen=True)
class Manifest:
    """The description of one build, which is stored as JSON.

    Attributes:
      files: The size and hash of the build's other files, by path.
      transform: How to call the stored transform graph, if there is one.
      adopted: For other tools' files, the message that they hold. Only then may shards lie outside
        the dataset's folder.
      origin: What the build was made from, and by which versions.
      previous: The build that was current before this one.
      partitioning: If set, the splits have no shards until `partitions.with_shards` reads them.
      events: The links to the pages that list what `history` keeps for appends.
      format_version: The version that it was read in.
    """

    build: str
    created: str
    schema: RowSchema
    splits: dict[str, Split]
    ledger: Ledger
    label: tuple[str, ...] = ()
    files: dict[str, dict[str, Any]] = field(default_factory=dict)
    transform: dict[str, Any] | None = None
    adopted: dict[str, Any] | None = None
    origin: dict[str, Any] = field(default_factory=dict)
    previous: str | None = None
    partitioning: Partitioning | None = None
    events: tuple[dict[str, Any], ...] = ()
    format_version: int = field(default=FORMAT_VERSION, compare=False)

    @property
    def counts(self) -> dict[str, int]:
        """Each split's number of rows."""
        if self.partitioning:
            return dict(self.partitioning.rows)
        return {name: split.rows for name, split in self.splits.items()}

    @property
    def shards(self) -> list[Shard]:
        shards = [shard for split in self.splits.values() for shard in split.shards]
        assert shards or not any(self.counts.values()), "the partitions have not been read"
        return shards

    @property
    def vocabularies(self) -> dict[str, dict[str, Any]]:
        """The entry of each vocabulary that the transform graph has saved, by name."""
        found: dict[str, dict[str, Any]] = (self.transform or {}).get("vocabularies", {})
        return found

    @property
    def number(self) -> int:
        """The build's serial number in its dataset. It is 0 if the build has none."""
        return int(self.origin.get("number", 0))

    @property
    def last_delete(self) -> int:
        """The number of the newest build, up to this one, that deleted rows; else 0."""
        return self.number if self.action == "delete" else int(self.origin.get("last_delete", 0))

    @property
    def action(self) -> str:
        """The command that made the build, such as `build`, `append` or `rollback`."""
        implied = (
            "adopt" if self.adopted else "append" if self.origin.get("appended_to") else "build"
        )
        return str(self.origin.get("action", implied))

    def to_bytes(self) -> bytes:
        data: dict[str, Any] = {
            "format": FORMAT,
            **vars(self),
            "format_version": FORMAT_VERSION,
            "schema": self.schema.to_json(),
            "splits": {name: split.to_json() for name, split in self.splits.items()},
            "ledger": vars(self.ledger),
        }
        data.pop("partitioning", None)
        if self.partitioning:
            data["partitioning"] = self.partitioning.to_json()
            for name, split in data["splits"].items():
                split["rows"] = self.partitioning.rows[name]
                del split["shards"]
        return json.dumps(data, indent=1, allow_nan=False).encode() + b"\n"

    @staticmethod
    def from_bytes(content: bytes, name: str) -> "Manifest":
        try:
            data = json.loads(content)
            if not isinstance(data, dict) or data.pop("format", None) != FORMAT:
                raise ShardmillError(
                    f"{name} is not a Shardmill manifest. Choose another folder, or move the file."
                )
            if (version := data["format_version"]) > FORMAT_VERSION:
                raise ShardmillError(
                    f"{name} has format version {version}, and this Shardmill reads versions up to "
                    f"{FORMAT_VERSION}. Upgrade Shardmill."
                )
            data = upgraded(data, version)
            data["schema"] = RowSchema.from_json(data["schema"])
            if "partitioning" in data:
                data["partitioning"] = _partitioning(data["partitioning"], data["splits"])
                data["splits"] = {
                    k: s | {"rows": 0, "shards": []} for k, s in data["splits"].items()
                }
            data["splits"] = {key: _split(item) for key, item in data["splits"].items()}
            data["ledger"] = Ledger(**data["ledger"])
            data["events"] = tuple(data["events"])
            data["label"] = tuple(data["label"])
            manifest = Manifest(**data)
            manifest.check()
        except (ValueError, TypeError, KeyError, AttributeError, RecursionError) as error:
            problem = f"{error} is missing" if isinstance(error, KeyError) else error
            raise DamagedError(
                f"{name} is damaged: {problem}.\n"
                f"Copy the newest build's {BUILD_MANIFEST} over it, or remove it and build again."
            ) from error
        return manifest

    def own_paths(self) -> list[str]:
        """The files that Shardmill wrote, among the splits' shards and the build's `files`."""
        shards = [shard for split in self.splits.values() for shard in split.shards]
        written = [] if self.adopted else [shard.path for shard in shards]
        return [*written, *(shard.index for shard in shards), *self.files]

    def check(self) -> None:
        """Raises ValueError, TypeError, KeyError or AttributeError if it is damaged."""
        check_types(self)
        if not BUILD_ID.fullmatch(self.build):
            raise ValueError(f"{quoted(self.build)} is not a build id")
        for path in self.own_paths():
            _check_path(path)


def _check_path(path: str) -> None:
    if posixpath.normpath(path) != path or not BUILD_ID.fullmatch(path.split("/")[0]):
        raise ValueError(f"the path {quoted(path)} leaves the dataset's builds")


@dataclass(frozen=True)
class Stored:
    """A manifest and where its files are: the dataset's folder, and this build's.

    A partitioned build has its `segments`, in order, once they have been read.
    """

    manifest: Manifest
    root: str
    directory: str
    segments: tuple[Segment, ...] | None = None

    @staticmethod
    def under(root: str, manifest: Manifest) -> "Stored":
        return Stored(manifest, root, storage.join(root, manifest.build))

    def path(self, listed: str) -> str:
        """The location of a path from the manifest, even if the build's folder was copied alone."""
        build, _, rest = listed.partition("/")
        if build == self.manifest.build:
            return storage.join(self.directory, rest)
        return storage.locate(listed, self.root)

    def read(self, name: str) -> bytes | None:
        """One of this build's `files`, checked against its hash; None if it has no such file."""
        listed = f"{self.manifest.build}/{name}"
        entry = self.manifest.files.get(listed)
        return None if entry is None else self.read_listed(ListedFile.of(entry | {"path": listed}))

    def checked(self, name: str) -> str:
        """The path of one of this build's files or folders, once all in it matches its hashes."""
        listed = f"{self.manifest.build}/{name}"
        own = (path for path in self.manifest.files if f"{path}/".startswith(f"{listed}/"))
        names = {self.path(path): path.partition("/")[2] for path in own}
        storage.for_each(lambda path: bool(self.read(names[path])), names)
        return self.path(listed)

    def read_listed(self, file: ListedFile) -> bytes:
        """Reads a listed file. Raises DamagedError unless it matches its hash."""
        path = self.path(file.path)
        try:
            content = storage.read(path)
            if hashlib.sha256(content).hexdigest() == file.sha256:
                return content
            problem = "doesn't match its hash"
        except OSError as error:
            problem = f"can't be read ({error.strerror})"
            if (now := read_current(self.root)) and now.build != self.manifest.build:
                self.check_kept()
        raise DamagedError(
            f"{storage.shown(path)} {problem}.\nRestore it from a good copy, or build with --force."
        )

    def check_kept(self) -> None:
        """Raises if `gc` has removed the build's manifest, which goes before its other files."""
        if not storage.is_file(storage.join(self.directory, BUILD_MANIFEST)):
            raise ShardmillError(
                f"The build {storage.shown(self.directory)} has been replaced, and `gc` has "
                "removed it meanwhile. Run it again. A tag keeps a build from `gc`."
            )


def read_current(root: str) -> Manifest | None:
    """The manifest of the dataset in a folder; None if nothing is published there."""
    return read_manifest(storage.join(root, MANIFEST))


def read_build(directory: str) -> Manifest | None:
    """A build's own copy of its manifest; None if the folder holds no finished build."""
    return read_manifest(storage.join(directory, BUILD_MANIFEST))


def build_folders(root: str) -> dict[str, str]:
    """The path of each build's folder under `root`, finished or not, by the build's id."""
    names = filter(BUILD_ID.fullmatch, storage.store_of(root).names_in(root))
    return {name: storage.join(root, name) for name in names}


def read_manifest(path: str) -> Manifest | None:
    try:
        return Manifest.from_bytes(storage.read(path), storage.shown(path))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except OSError as error:
        raise ShardmillError(f"{storage.shown(path)} can't be read: {error.strerror}.") from error


def _partitioning(data: dict[str, Any], splits: dict[str, Any]) -> Partitioning:
    rows = {name: split["rows"] for name, split in splits.items()}
    segments, inputs = tuple(data["segments"]), tuple(data["inputs"])
    feature = Feature.from_json(data["feature"])
    return Partitioning(feature, rows, data["expired"], segments, inputs, data["is_natural"])


def _split(data: dict[str, Any]) -> Split:
    shards = tuple(Shard(**shard) for shard in data["shards"])
    split = Split(shards, data["shuffled"], tuple(data["absent"]), data["missing"])
    if split.rows != data["rows"]:
        raise ValueError("a split's row count is not the sum of its shards'")
    return split
