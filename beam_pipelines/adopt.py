"""`shardmill adopt`: one parallel scan that types, counts and indexes other tools' TFRecords."""

import functools
import hashlib
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import apache_beam as beam
import numpy as np
from crc32c import crc32c

from shardmill.beam_pipelines.runners.engine import Engine
from shardmill.beam_pipelines.runners.progress import Reporter
from shardmill.beam_pipelines.runtime.driver import Driver
from shardmill.beam_pipelines.runtime.stage import Conclude, Deal, Stage
from shardmill.beam_pipelines.runtime.tasks import InParallel
from shardmill.building.inputs.context import make_context
from shardmill.building.inputs.request import make_request, read_spec
from shardmill.building.plan.source_types import source_table, typed_reader
from shardmill.building.plan.states import Started
from shardmill.building.publish.origin import origin_of, save_spec_and_inputs
from shardmill.building.tasks.events import Began, Count, Ended
from shardmill.building.tasks.start import start_build
from shardmill.building.tasks.work import Skip, Work
from shardmill.records import schema_proto
from shardmill.records.example import foreign
from shardmill.records.files import storage
from shardmill.records.manifest import Ledger, Manifest, Shard, Split, Stored
from shardmill.records.names import SCHEMA_FILE, index_path
from shardmill.records.shards.framing import FRAME_BYTES, frame, read_records
from shardmill.records.shards.index import BlockIndex
from shardmill.records.versions.publish import Draft, drafting, publish
from shardmill.rows.survey import Survey, survey_of
from shardmill.schemas.columns.parts import offsets_of, text_buffers
from shardmill.schemas.columns.tensor_columns import flat_values
from shardmill.schemas.dtypes import BYTES
from shardmill.schemas.errors import DataError
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.escaping import escaped
from shardmill.schemas.spec.model import TRAIN
from shardmill.sources import unpacking
from shardmill.sources.format import Chunk, Piece, Place, SourceFile
from shardmill.sources.formats.tfrecord_files import TFRecord, in_batches
from shardmill.sources.inference.evidence import Hints
from shardmill.sources.inference.source_plan import SourcePlan

# Reading at random keeps about 40 KB of the inflater's state for each block that it has passed.
_BLOCK_BYTES = 4 << 20
_NUMBERED = re.compile(r"(.*)-(\d+)-of-(\d+)(.*)")


_ROWS_SCANNED = "rows_scanned"


@dataclass(frozen=True)
class _ScanPlan:
    hints: Hints
    draft: Draft


@dataclass
class _Scanned:
    """What the scan of some files found.

    `shards` has, for each file, its position in the source, its split and its manifest entry.
    """

    survey: Survey = field(default_factory=Survey)
    shards: list[tuple[tuple[int, ...], str, Shard]] = field(default_factory=list)

    def absorb(self, other: "_Scanned") -> None:
        self.survey.absorb(other.survey)
        self.shards += other.shards


def adopt(
    paths: Sequence[str], output: str, schema: str | None, workers: int | None, reporter: Reporter
) -> Stored:
    """Publishes a manifest for the files, which stay where they are and are never changed."""
    by_split: dict[str, list[str]] = {}
    for path in paths:
        named = re.fullmatch(r"([\w.-]+)=(.+)", path) if not storage.exists(path) else None
        split, pattern = named.groups() if named else (TRAIN, path)
        by_split.setdefault(split, []).append(escaped(pattern))
    spec_file = read_spec(
        {"source": {"path": by_split, "format": TFRecord.name, "schema": schema}}, None
    )
    context = make_context(*make_request(spec_file, output))
    _check_complete(context.inputs.files, [path for own in by_split.values() for path in own])
    with drafting(context.request.output) as draft:
        with Driver(Engine(workers, None), draft.scratch, reporter) as driver:
            scanned: _Scanned = driver.apply(start_build(context, draft), _ScanFiles(driver.job))
        found = scanned.survey.finished()
        if found.first_unparsed:
            raise DataError(f"{found.first_unparsed[0]}\nLeave this file out, or write it again.")
        reader, notes = typed_reader(found, source_table(context), context)
        if mixed := next(
            (item for item in found.evidence if len({f for f, n in item.typed if n}) > 1), None
        ):
            raise DataError(
                f'The feature "{mixed.route[0]}" has different kinds in different records. '
                "Use `shardmill build`, which can convert or reject them."
            )
        notes = [*context.inputs.notes, *notes]
        for note in notes:
            reporter.note(note)
        manifest = _manifest(draft, reader.source, found, sorted(scanned.shards))
        manifest = replace(manifest, origin=origin_of(context, {}, notes))
        save_spec_and_inputs(context, draft.directory)
        proto = foreign.schema_of(manifest.schema, manifest.adopted or {})
        storage.write(storage.join(draft.directory, SCHEMA_FILE), schema_proto.to_text(proto))
        context.inputs.check_unchanged()
        return publish(draft, manifest)


class _ScanFiles(Stage):
    def expand(
        self, started: beam.PCollection[Started | Skip]
    ) -> beam.PCollection[_Scanned | Skip]:
        dealt = started | Deal(self.job, _plan_scan)
        scanned = dealt.items | InParallel(self.job, _scan_file, plan=dealt.plan)
        return (dealt.state, scanned) | Conclude(self.job, _finish, _Scanned)


def _plan_scan(started: Started) -> Work:
    plan = _ScanPlan(started.context.hints, started.draft)
    return Work(started, plan, started.context.inputs.files, Began("Scanning", _ROWS_SCANNED))


def _finish(started: Started, scanned: _Scanned) -> Iterator[_Scanned | Ended]:
    yield Ended(_ROWS_SCANNED, scanned.survey.rows)
    yield scanned


def _scan_file(file: SourceFile, plan: _ScanPlan) -> Iterator[_Scanned | Count]:
    """Surveys one TFRecord file, and writes its block index into the draft."""
    draft = plan.draft
    codec = unpacking.codec_of(storage.read_range(file.path, 0, 4096))
    if codec not in (None, "gzip", "zlib"):
        raise file.error(f"TFRecord readers can't open {codec}. Use `shardmill build` on it.")
    lengths: list[np.ndarray] = []
    checksums, rows = [], 0
    for records in in_batches(_records(file, codec), _BLOCK_BYTES):
        tables, faults = foreign.decode_foreign(records)
        piece = Piece(file, rows, rows + len(records), 0, rows + 1)
        chunk = Chunk(len(records), tables, functools.partial(_place, rows + 1), faults)
        yield _Scanned(survey_of(chunk, piece, plan.hints))
        offsets, framed = text_buffers(frame(flat_values(np.array(records, object), BYTES)))
        lengths.append((np.diff(offsets) - FRAME_BYTES).astype(np.uint32))
        checksums.append(crc32c(framed.data))
        rows += len(records)
        yield Count(_ROWS_SCANNED, len(records))
    if not rows:
        return
    sizes = np.array(
        [int(block.sum(dtype=np.int64)) + FRAME_BYTES * len(block) for block in lengths]
    )
    first_rows = offsets_of(np.array([len(block) for block in lengths]))
    content = BlockIndex(
        offsets_of(sizes), first_rows, np.array(checksums, np.uint32), np.concatenate(lengths)
    ).to_bytes()
    index = index_path(draft.build, f"{file.split}-{file.order[0]:05d}")
    with storage.create_whole(storage.join(draft.root, index), draft.scratch) as written:
        written.write(content)
    shard = Shard(
        file.path,
        rows,
        storage.size(file.path),
        storage.sha256(file.path),
        index,
        hashlib.sha256(content).hexdigest(),
        "stream" if codec else "plain",
    )
    yield _Scanned(shards=[(file.order, file.split, shard)])


def _place(first: int, row: int) -> Place:
    return Place("record", first + row, None)


def _records(file: SourceFile, codec: str | None) -> Iterator[bytes]:
    with storage.open_read(file.path) as stream:
        try:
            yield from read_records(unpacking.CODECS[codec](stream) if codec else stream, file.name)
        except unpacking.DAMAGE as error:
            raise unpacking.damaged(file, error) from None


def _manifest(
    draft: Draft,
    source: SourcePlan,
    found: Survey,
    shards: Iterable[tuple[object, str, Shard]],
) -> Manifest:
    nodes = {item.route: item for item in found.evidence if item.kind == "list"}
    features = []
    for column in source.columns:
        feature, outer = column.feature, nodes.get(column.route[:1])
        if (
            feature.kind == "dense"
            and not feature.is_static
            and outer
            and outer.shortest == outer.longest
        ):
            feature = replace(
                feature,
                stored_shape=tuple(outer.longest if d is None else d for d in feature.shape),
            )
        features.append(feature)
    by_split: dict[str, list[Shard]] = {}
    for _, split, shard in shards:
        by_split.setdefault(split, []).append(shard)
    splits = {}
    for name, own in by_split.items():
        rows = sum(shard.rows for shard in own)
        present = {
            route[0]: item.present.get(name, 0) for route, item in nodes.items() if len(route) == 1
        }
        counted = {
            f.name: rows - present.get(f.name, 0)
            for f in features
            if f.name not in source.absent[name]
        }
        splits[name] = Split(
            tuple(own), False, source.absent[name], {n: c for n, c in counted.items() if c}
        )
    total = sum(split.rows for split in splits.values())
    adopted = {
        "feature_lists": [
            column.feature.name for column in source.columns if len(column.route) == 3
        ]
    }
    return Manifest(
        draft.build,
        draft.created,
        RowSchema(tuple(features)),
        splits,
        Ledger(total, total),
        adopted=adopted,
    )


def _check_complete(files: Sequence[SourceFile], given: Sequence[str]) -> None:
    """Raises where names such as `data-00001-of-00008` announce more files than there are.

    Files that are named one by one, or that a pattern picks from a whole set, were chosen.
    """
    named = {storage.locate(path) for path in given}
    found = (_NUMBERED.fullmatch(file.path) for file in files if escaped(file.path) not in named)
    for stem, total, end in dict.fromkeys(match.group(1, 3, 4) for match in found if match):
        folder = stem.rpartition("/")[0]
        beside = (storage.join(folder, name) for name in storage.store_of(folder).names_in(folder))
        matches = filter(None, map(_NUMBERED.fullmatch, beside))
        count = sum(match.group(1, 3, 4) == (stem, total, end) for match in matches)
        if count < int(total):
            raise DataError(
                f"{storage.shown(stem)}-*: the names announce {int(total):,} shards, but there are "
                f"{count:,}.\nCopy the others too. To adopt only these, name each of them."
            )
