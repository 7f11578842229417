"""Reads a source as a build does, but without Beam, which makes it quick enough to do thousands."""

from shardmill.building.inputs.context import make_context
from shardmill.building.inputs.request import make_request, read_spec
from shardmill.building.plan.source_types import source_table, typed_reader
from shardmill.reader.row_values import natural_rows
from shardmill.rows.survey import Survey, pieces_of, survey_piece
from shardmill.rows.units import units_of
from shardmill.schemas import nests
from shardmill.schemas.columns.parts import take_apart
from shardmill.sources.format import PIECE_BYTES, Workspace
from tests.building import plain


def context_of(spec, output):
    """What a build settles before it reads a row."""
    return make_context(*make_request(read_spec(spec, None), output))


class Read:
    """The `rows`, `types`, `notes` and `rejects` of a source."""

    def __init__(self, folder, path, piece_bytes=PIECE_BYTES, source=None, **spec):
        context = context_of({"source": {"path": path, **(source or {})}, **spec}, folder / "out")
        workspace = Workspace(str(folder / ".scratch"), piece_bytes)
        pieces, found = list(pieces_of(source_table(context).files, workspace)), Survey()
        for piece in reversed(pieces):
            found.absorb(survey_piece(piece, context.hints))
        found = found.finished()
        reader, notes = typed_reader(found, source_table(context), context)
        notes, schema = [*context.inputs.notes, *notes], reader.source.schema
        self.pieces, self.notes = len(pieces), "\n".join(note.text for note in notes)
        self.warnings = [note.text for note in notes if note.warning]
        self.types = {n: schema[n].describe() + "?" * schema[n].optional for n in schema.names}
        self.rows, self.rejects = [], []
        for unit in units_of(found.pieces, piece_bytes):
            batch, _ = reader.read(unit)
            self.rejects += batch.describe(batch.faults, None)
            columns = {
                f.name: natural_rows(f, take_apart(f, batch.table[f.name])) for f in schema.features
            }
            for values in zip(*columns.values(), strict=True):
                self.rows.append(
                    plain(nests.pack(schema.structure, dict(zip(columns, values, strict=True))))
                )

    def column(self, name):
        return [row[name] for row in self.rows]


def read(folder, content, name="data.csv", **options):
    path = folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return Read(folder, str(path), **options)
