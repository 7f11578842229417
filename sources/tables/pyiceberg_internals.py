"""The private parts of pyiceberg that Shardmill uses."""

from collections.abc import Iterator
from typing import Any

import pyarrow as pa


def batches_of(metadata: Any, io: Any, schema: Any, task: Any) -> Iterator[pa.RecordBatch]:
    """The live rows of one data file. The public `to_record_batches` would hold them all."""
    from pyiceberg.expressions import AlwaysTrue
    from pyiceberg.io.pyarrow import ArrowScan, _read_all_delete_files

    scan = ArrowScan(metadata, io, schema, AlwaysTrue())
    return scan._record_batches_from_scan_tasks_and_deletes(
        [task], _read_all_delete_files(io, [task])
    )
