"""`file` features: replaces a column's paths, or its embedded files, by what the files hold."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import pyarrow as pa

from shardmill.records.files import storage
from shardmill.rows.operations.tracked_rows import FILE
from shardmill.schemas.dtypes import BYTES, STRING
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import RowSchema
from shardmill.schemas.language.expression import Expression
from shardmill.schemas.spec.file import SpecFile
from shardmill.sources.media import Loader


def loaders_of(
    spec_file: SpecFile, schema: RowSchema, names: Collection[str], decoded: Collection[str] = ()
) -> dict[str, Loader]:
    """A loader for each of `names` that is declared as a `file`.

    `decoded` names the images that a step will check anyway, so that their loaders needn't.
    """
    spec, loaders = spec_file.spec, {}
    rate, channels = (spec.source.sample_rate, spec.source.channels) if spec.source else (None, 1)
    for name, declared in spec.features.items():
        if declared.file and name in names:
            if (
                schema[name].dtype not in (STRING, BYTES)
                or not schema[name].is_scalar
                or spec.windows
                or spec.group
            ):
                without = "group" if spec.group else "windows"
                message = f"must hold one path or file a row, in a build without `{without}`."
                raise spec_file.error(("features", name, "file"), f"{quoted(name)} {message}")
            if declared.file == "audio" and rate is None:
                raise spec_file.error(("features", name, "file"), "set `source.sample_rate` too.")
            root = declared.root and storage.locate(declared.root, spec_file.folder)
            loader = Loader(declared.file, name not in decoded, rate, True, channels)
            loaders[name] = replace(loader, root=root, suffix=declared.suffix or "")
    return loaders


def check_not_measured(
    expression: Expression, loaders: Mapping[str, Loader], schema: RowSchema
) -> None:
    """Raises if a condition seems to be about files' content, where it would see their paths."""
    searched = expression.arguments_of("contains", "matches")
    for name, loader in loaders.items():
        is_as_loaded = schema[name].dtype == loader.feature(name).dtype == BYTES
        is_measured = name in expression.arguments_of("len") and not is_as_loaded
        if is_measured or (name in searched and loader.kind == "text"):
            raise UsageError(
                f"{expression.where}: {quoted(name)} is not loaded yet, so in "
                f"{quoted(expression.text)} it would not be the file's content.\nHave a `map` with "
                f"`features: [{name}]` return a new column, such as the length, and test that."
            )


def load_files(
    table: pa.Table, name: str, loader: Loader, folder: str
) -> tuple[pa.Array, list[Fault]]:
    """Loads the files that the column `name` of tracked rows names or holds.

    Returns their contents, and faults for the unreadable ones. `folder` is what the source's file
    names are relative to.
    """
    if table[name].type == BYTES.physical:
        return loader.column(name, table[name].to_pylist())
    paths, faults = [], []
    cells = zip(table[name].to_pylist(), table[FILE].to_pylist(), strict=True)
    for row, (cell, file) in enumerate(cells):
        # A relative path starts at the folder of the table that gives it.
        base = loader.root or storage.locate(file, folder).rpartition("/")[0] or "/"
        try:
            paths.append(None if cell is None else storage.locate(cell + loader.suffix, base))
        except UsageError:
            paths.append(None)
            reason = f"{quoted(cell)} is not a path, nor an s3:// or gs:// URL"
            faults.append(Fault(row, name, reason, "fix it"))
    column, unreadable = loader.column(name, paths)
    return column, faults + unreadable
