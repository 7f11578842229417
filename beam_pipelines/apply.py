"""`ApplyTransforms`: a build's fitted transforms, applied to the elements of a PCollection."""

import functools
import os
from collections.abc import Iterator, Mapping
from typing import Any

import apache_beam as beam
import pyarrow as pa
from apache_beam.metrics import Metrics
from apache_beam.transforms.display import DisplayDataItem
from apache_beam.utils.windowed_value import WindowedValue

from shardmill.beam_pipelines.beam_rows import plain_row
from shardmill.beam_pipelines.runtime.tasks import NAMESPACE
from shardmill.reader.numpy.tables import arrow_table, data_frame
from shardmill.reader.row_values import natural_rows
from shardmill.reader.serving.transforming import RefusedRowError, Transformer
from shardmill.records.files.sharing import Shared
from shardmill.records.manifest import Stored
from shardmill.records.versions.opening import open_stored
from shardmill.schemas import nests
from shardmill.schemas.columns.parts import Parts, take_apart
from shardmill.schemas.errors import DataError, UsageError, quoted
from shardmill.schemas.features import Feature, RowSchema
from shardmill.sources.format import PIECE_BYTES
from shardmill.sources.memory.rows import size_of

# Single rows are transformed together, up to this many or `PIECE_BYTES` of them.
_BATCH_ROWS = 2048


class ApplyTransforms(beam.PTransform):
    """Gives each element as a build of the dataset would have stored it.

    A dict (or `beam.Row`, or namedtuple) of raw values gives a dict like those of `Dataset.rows`.
    An Arrow table or batch gives a table, and a DataFrame a DataFrame. The label may be left out.
    Elements keep their timestamps and windows, so the PCollection may be unbounded.

    The build that is current when the transform is made is the one applied.
    """

    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__()
        self._stored = open_stored(path)

    def display_data(self) -> dict[str, Any]:
        return {"build": DisplayDataItem(self._stored.directory, label="Build")}

    def expand(self, elements: Any) -> Any:
        return elements | "Transform" >> beam.ParDo(
            _Apply(Shared(_Build(self._stored)), self.display_data())
        )


class _Build:
    """Loads the stored graph on first use, once for all threads of a process."""

    def __init__(self, stored: Stored) -> None:
        self._stored = stored

    @functools.cached_property
    def transformer(self) -> Transformer:
        return Transformer(self._stored)


class _Apply(beam.DoFn):
    """Transforms tables as they come, and single rows in batches."""

    def __init__(self, build: Shared[_Build], shown: dict[str, Any]) -> None:
        self._build, self._shown = build, shown

    def display_data(self) -> dict[str, Any]:
        return self._shown

    def start_bundle(self) -> None:
        # Rows are batched by their set of keys, since a row without the label gives no label.
        self._waiting: dict[frozenset[Any], list[WindowedValue]] = {}
        self._rows = self._bytes = 0

    def process(
        self,
        element: Any,
        whole: Any = beam.DoFn.WindowedValueParam,
        _: Any = beam.DoFn.WindowParam,
    ) -> Iterator[Any]:
        """Transforms a table at once, or holds a row until its batch is full.

        The unused window parameter makes Beam call this once for each window. For an element in
        several windows, Beam would otherwise repeat every row that the call flushes.
        """
        if isinstance(element, pa.Table | pa.RecordBatch) or hasattr(element, "iloc"):
            yield from [self._of_table(element)] if len(element) else ()
            return
        row = plain_row(element)
        if not isinstance(row, Mapping):
            raise UsageError(
                f"ApplyTransforms got a {type(element).__name__}. Give it dicts of raw values, "
                "Arrow batches or DataFrames."
            )
        self._waiting.setdefault(frozenset(row), []).append(whole.with_value(row))
        self._rows, self._bytes = self._rows + 1, self._bytes + size_of(row)
        if self._rows >= _BATCH_ROWS or self._bytes >= PIECE_BYTES:
            yield from self.finish_bundle()

    def finish_bundle(self) -> Iterator[WindowedValue]:
        batches = self._waiting.values()
        self.start_bundle()
        for batch in batches:
            rows = self._of_rows([waiting.value for waiting in batch])
            yield from (waiting.with_value(row) for waiting, row in zip(batch, rows, strict=True))

    def _of_table(self, raw: Any) -> Any:
        _, columns = self._transformed(raw)
        if not hasattr(raw, "iloc"):
            return arrow_table(columns)
        return data_frame(columns).set_axis(raw.index)

    def _of_rows(self, rows: list[Mapping[str, Any]]) -> Iterator[Any]:
        try:
            schema, columns = self._transformed({k: [row[k] for row in rows] for k in rows[0]})
        except RefusedRowError as error:
            fault = error.fault
            named = f", feature {quoted(fault.column)}" if fault.column else ""
            raise DataError(
                f"ApplyTransforms, the row {quoted(dict(rows[fault.row]), 300)}{named}: "
                f"{fault.reason}.\nMend such rows, or filter them out before this transform."
            ) from None
        names = [feature.name for feature, _ in columns]
        groups = {
            node.marker: path
            for path, node in nests.walk(schema.structure)
            if isinstance(node, nests.Group) and node.marker
        }
        for row, *values in zip(rows, *(natural_rows(*column) for column in columns), strict=True):
            present = {marker: _has(row, path) for marker, path in groups.items()}
            yield nests.pack(schema.structure, dict(zip(names, values, strict=True)) | present)

    def _transformed(self, raw: Any) -> tuple[RowSchema, list[tuple[Feature, Parts]]]:
        schema, table = self._build.value.transformer.to_table(raw, fills_in=True)
        Metrics.counter(NAMESPACE, "rows_transformed").inc(table.num_rows)
        features = [f for f in schema.features if f.name in table.column_names]
        return schema, [(f, take_apart(f, table[f.name])) for f in features]


def _has(row: Mapping[str, Any], path: nests.Path) -> bool:
    """Whether a raw row has the group at `path`, nested or as keys such as "user/city"."""
    key, *below = path
    if (member := row.get(key)) is None:
        return any(str(name).startswith("/".join([*map(str, path), ""])) for name in row)
    return not below or not isinstance(member, Mapping) or _has(member, tuple(below))
