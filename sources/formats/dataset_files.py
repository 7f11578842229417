"""A Shardmill dataset as the source of another, with its features exactly as they are stored."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from shardmill.reader.blocks import BlockSource
from shardmill.reader.selection import select
from shardmill.records.example.decode import Decoder
from shardmill.records.example.layout import layout_of
from shardmill.records.files import storage
from shardmill.records.names import BUILD_MANIFEST, MANIFEST
from shardmill.records.versions.opening import open_stored
from shardmill.schemas import nests
from shardmill.schemas.columns.parts import put_together
from shardmill.schemas.columns.tensor_columns import field_for
from shardmill.sources.format import (
    Chunk,
    Format,
    Piece,
    Place,
    SourceFile,
    Workspace,
    whole,
)
from shardmill.sources.spooling import row_text


class StoredDataset(Format):
    """A stored dataset. A SourceFile is one split of one build, and a piece a range of its rows."""

    name = "dataset"
    has_header = False
    opens_itself = True
    is_immutable = True
    stores_features = True

    def owns_folder(self, folder: str) -> bool:
        marks = (storage.join(folder, name) for name in (MANIFEST, BUILD_MANIFEST))
        return any(
            storage.is_file(m) and b'"format": "shardmill"' in storage.read_range(m, 0, 64)
            for m in marks
        )

    def divide(self, file: SourceFile, split: str | None) -> list[SourceFile]:
        """Returns a SourceFile for each split to read, pinned to the dataset's current build."""
        stored = open_stored(file.path)
        counts = stored.manifest.counts  # `retain` or `delete` may have emptied a split.
        names = [name for name in counts if counts[name] or split] or list(counts)
        if split is not None and len(names) > 1:
            select(stored.manifest, split)  # Says so if there is no such split.
            names = [split]
        path = stored.directory
        return [
            replace(file, path=path, split=split or name, detail={"split": name}) for name in names
        ]

    def column_names(self, file: SourceFile, scratch: str) -> list[str]:
        return list(open_stored(file.path).manifest.schema.by_name)

    def class_names(self, file: SourceFile) -> dict[str, list[str]]:
        return dict(open_stored(file.path).manifest.origin.get("class_names", {}))

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        stored = open_stored(file.path)
        selection = select(stored.manifest, file.detail["split"])
        row_bytes = BlockSource(stored).row_bytes(selection)
        stride = max(1, workspace.piece_bytes // row_bytes)
        file = replace(
            file,
            detail=file.detail | {"structure": nests.to_json(stored.manifest.schema.structure)},
        )
        ranges = [
            (start, min(start + stride, selection.rows))
            for start in range(0, selection.rows, stride)
        ]
        return [
            Piece(file, start, stop, (stop - start) * row_bytes, start) for start, stop in ranges
        ]

    def read(self, piece: Piece) -> Chunk:
        stored, split = open_stored(piece.file.path), piece.file.detail["split"]
        schema, absent = stored.manifest.schema, stored.manifest.splits[split].absent
        features = [feature for feature in schema.features if feature.name not in absent]
        records = BlockSource(stored).gather(
            select(stored.manifest, split), np.arange(piece.start, piece.stop)
        )
        decoder = Decoder(schema, layout_of(schema), [f.name for f in features], piece.file.name)
        parts = decoder.decode(records)
        columns = [put_together(feature, parts[feature.name]) for feature in features]
        fields = pa.schema([field_for(feature, feature.name) for feature in features])
        tables = whole(pa.Table.from_arrays(columns, schema=fields))
        return Chunk(
            len(records), tables, lambda row: Place("row", piece.line + row, row_text(tables, row))
        )
