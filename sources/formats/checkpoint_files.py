"""TensorFlow checkpoints, whose variables are the features."""

import contextlib
import glob
import math
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.records.files import storage
from shardmill.schemas.errors import listed
from shardmill.sources.format import (
    Note,
    Piece,
    SourceFile,
    Workspace,
    whole,
)
from shardmill.sources.formats.named_arrays import (
    ArrayOptions,
    array_table,
    chosen_arrays,
    rows_and_stride,
    wanted_arrays,
)
from shardmill.sources.spooling import Batches, SpooledFormat

_VARIABLE_SUFFIX = "/.ATTRIBUTES/VARIABLE_VALUE"


class Checkpoint(SpooledFormat):
    """A checkpoint, named by its .index file. TensorFlow can only load each variable whole."""

    name = "checkpoint"
    extensions = (".index",)
    opens_itself = True
    options = ArrayOptions
    expansion = math.inf  # The index says nothing of the variables' size.

    def file_for(self, path: str) -> str | None:
        """The .index file for a checkpoint's prefix, or for the latest checkpoint in a folder."""
        if not storage.is_folder(path):
            return f"{path}.index" if storage.is_file(f"{path}.index") else None
        state = storage.join(path, "checkpoint")
        text = storage.read(state) if storage.is_file(state) else b""
        latest = re.search(rb'^model_checkpoint_path: "(.*)"', text, re.MULTILINE)
        name = os.path.basename(latest[1].decode()) if latest else None
        return name and storage.join(path, f"{name}.index")

    def companions(self, file: SourceFile) -> list[str]:
        return [f"{glob.escape(file.path.removesuffix('.index'))}.data-*"]

    def open(self, file: SourceFile, workspace: Workspace) -> list[Piece]:
        with _checkpoint(file) as reader:
            shapes = reader.get_variable_to_shape_map()
        keys = {key.removesuffix(_VARIABLE_SUFFIX): key for key in sorted(shapes)}
        if wanted_arrays(file):
            chosen = chosen_arrays(keys | {key: key for key in shapes}, file)
            return [Piece(replace(file, detail=chosen), 0, 0, 0)]
        scalars = [name for name, key in keys.items() if not shapes[key]]
        notes = (Note(f"passed over the scalars {listed(scalars)}"),) if scalars else ()
        keys = {name: key for name, key in keys.items() if shapes[key]}
        return [Piece(replace(file, detail=keys, notes=notes), 0, 0, 0)]

    def decode(self, piece: Piece, workspace: Workspace) -> Batches:
        with _checkpoint(piece.file) as reader:
            arrays = {
                name: np.asarray(reader.get_tensor(key)) for name, key in piece.file.detail.items()
            }
        rows, stride = rows_and_stride(arrays, piece.file, workspace)
        for start in range(0, rows, stride):
            some = {name: array[start : start + stride] for name, array in arrays.items()}
            yield whole(array_table(some, piece.file)), []


@contextlib.contextmanager
def _download_if_remote(prefix: str) -> Iterator[str]:
    """A local prefix for a checkpoint. A remote one is first copied to this machine."""
    if not storage.is_remote(prefix):
        yield prefix
        return
    folder, stem = os.path.split(prefix)
    with tempfile.TemporaryDirectory(prefix="shardmill-") as links:
        for name in storage.store_of(folder).names_in(folder):
            if name == f"{stem}.index" or name.startswith(f"{stem}.data-"):
                os.symlink(storage.local_copy(storage.join(folder, name)), f"{links}/{name}")
        yield f"{links}/{stem}"


@contextlib.contextmanager
def _checkpoint(file: SourceFile) -> Iterator[Any]:
    tf = tensorflow()
    try:
        with _download_if_remote(file.path.removesuffix(".index")) as prefix:
            yield tf.train.load_checkpoint(prefix)
    except (tf.errors.OpError, ValueError, RuntimeError) as error:
        reason = str(getattr(error, "message", error)).split("\n")[0]
        raise file.error(f"this checkpoint can't be read: {reason}") from None
