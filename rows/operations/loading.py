"""`file` features: replaces the paths in a column by their files' contents."""

from collections.abc import Collection

import pyarrow as pa

from shardmill.records.files import storage
from shardmill.rows.operations.tracked_rows import FILE
from shardmill.schemas.dtypes import STRING
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.file import SpecFile
from shardmill.sources.media import Loader


def loaders_of(
    spec_file: SpecFile, schema: RowSchema, names: Collection[str], decoded: Collection[str] = ()
) -> dict[str, Loader]:
    """For those of `names` that hold paths. `decoded` are images that a step will check anyway."""
    spec, loaders = spec_file.spec, {}
    rate, channels = (spec.source.sample_rate, spec.source.channels) if spec.source else (None, 1)
    for name, declared in spec.features.items():
        if declared.file and name in names:
            if (
                schema[name].dtype != STRING
                or not schema[name].is_scalar
                or spec.windows
                or spec.group
            ):
                without = "group" if spec.group else "windows"
                message = (
                    f"{quoted(name)} must hold one path a row, in a build without `{without}`."
                )
                raise spec_file.error(("features", name, "file"), message)
            if declared.file == "audio" and rate is None:
                raise spec_file.error(("features", name, "file"), "set `source.sample_rate` too.")
            loaders[name] = Loader(declared.file, name not in decoded, rate, True, channels)
    return loaders


def load_files(
    table: pa.Table, name: str, loader: Loader, folder: str
) -> tuple[pa.Array, list[Fault]]:
    """The contents for tracked rows. `folder` is what the source's file names are relative to."""
    paths, faults = [], []
    cells = zip(table[name].to_pylist(), table[FILE].to_pylist(), strict=True)
    for row, (cell, file) in enumerate(cells):
        # A relative path starts at the folder of the table that gives it.
        base = storage.locate(file, folder).rpartition("/")[0] or "/"
        try:
            paths.append(None if cell is None else storage.locate(cell, base))
        except UsageError:
            paths.append(None)
            reason = f"{quoted(cell)} is not a path, nor an s3:// or gs:// URL"
            faults.append(Fault(row, name, reason, "fix it"))
    column, unreadable = loader.column(name, paths)
    return column, faults + unreadable
