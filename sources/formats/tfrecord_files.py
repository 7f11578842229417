"""Other tools' TFRecord files of Example or SequenceExample messages, or of bare tensors."""

import glob
import os
from collections.abc import Iterable, Iterator
from typing import Annotated, Any

from pydantic import Field

from shardmill.records.example.foreign import decode_foreign
from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.records.shards.framing import is_frame, read_records
from shardmill.schemas.columns.sizes import group_by_size
from shardmill.schemas.convert.tensor_bytes import is_serialized, serialized_values
from shardmill.schemas.faults import Fault
from shardmill.schemas.nests import BARE_NAME
from shardmill.schemas.spec.model import FormatOptions, PathName, Section
from shardmill.sources.format import Piece, SourceFile, Workspace
from shardmill.sources.inference.claims import Claim, read_claims, schema_beside
from shardmill.sources.parsed_rows import parsed_rows
from shardmill.sources.spooling import Batches, SpooledFormat, Tables
from shardmill.user_code.references import CodeFinder


class TFRecordOptions(Section):
    schema_file: Annotated[PathName | None, Field(alias="schema")] = None


class TFRecord(SpooledFormat):
    name = "tfrecord"
    extensions = (".tfrecord", ".tfrecords", ".tfrec", ".tfr", ".record")
    options = TFRecordOptions
    may_be_empty = True
    has_header = False
    traits = frozenset({"flat_lists"})
    unit = "record"

    def recognises(self, start: bytes) -> bool:
        return is_frame(start)

    def resolve(self, options: FormatOptions, finder: CodeFinder, where: str) -> Any:
        name = options.own(TFRecordOptions).schema_file
        if name is None:
            return None
        claims = read_claims(path := storage.locate(name, finder.spec_file.folder))
        finder.hashes[path] = storage.sha256(path)
        return Shared(claims)

    def companions(self, file: SourceFile) -> list[str]:
        return [storage.join(glob.escape(os.path.dirname(file.path)), "*.pbtxt")]

    def claims(self, file: SourceFile, folder: str) -> dict[str, Claim]:
        """The claims of the schema that the spec names, or else of a schema beside the file."""
        if named := file.resolved.get(self.name):
            return dict(named.value)
        path = schema_beside(storage.locate(file.name, folder))
        return read_claims(path) if path else {}

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        return [Piece(file, 0, 0, storage.size(file.path))]

    def decode(self, piece: Piece, workspace: Workspace) -> Batches:
        with storage.open_read(piece.file.path) as stream:
            decode = None
            for records in in_batches(read_records(stream, piece.file.name), workspace.piece_bytes):
                decode = decode or (_tensors if is_serialized(records[0]) else decode_foreign)
                yield decode(records)


def _tensors(records: list[bytes]) -> tuple[Tables, list[Fault]]:
    """Records that `tf.io.serialize_tensor` wrote, as one feature."""
    return parsed_rows(records, _tensor_row, "remove it")


def _tensor_row(record: bytes) -> dict[str, Any]:
    if (tensor := serialized_values(record)) is None:
        raise ValueError("this is not a serialized tensor, as the file's first record is")
    return {BARE_NAME: tensor}


def in_batches(records: Iterable[bytes], size: int) -> Iterator[list[bytes]]:
    """Runs of records that each hold about `size` bytes."""
    return group_by_size(records, lambda record: len(record) + 16, size)
