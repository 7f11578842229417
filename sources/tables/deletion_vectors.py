"""Reads Delta's deletion vectors, which list the rows of a data file that have been deleted.

deltalake's own `deletion_vectors` refuses every table with `typeWidening`, and names files by
paths that differ from the log's wherever there is a symbolic link.
"""

import base64
import string
import uuid
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from shardmill.records.files import storage
from shardmill.schemas.extras import import_optional

_MAGIC = (1681511377).to_bytes(4, "little")
_UUID_LETTERS = 20
_Z85_TO_BASE85 = str.maketrans(
    string.digits + string.ascii_lowercase + string.ascii_uppercase + ".-:+=^!/*?&<>()[]{}@%$#",
    string.digits + string.ascii_uppercase + string.ascii_lowercase + "!#$%&()*+-;<=>?@^_`{|}~",
)


def deleted_rows(vector: Mapping[str, Any], locate: Callable[[str], str]) -> np.ndarray:
    """The positions in the vector that an entry of the log describes. Raises ValueError if damaged.

    `locate` turns a path in the log into one that can be read.
    """
    roaring = import_optional("pyroaring", "delta", "A Delta table with deletion vectors")
    content = _content(vector, locate)
    if not content.startswith(_MAGIC):
        raise ValueError("a deletion vector is in an unknown format")
    rows = np.asarray(roaring.BitMap64.deserialize(content[len(_MAGIC) :]).to_array(), np.int64)
    if len(rows) != vector["cardinality"]:
        raise ValueError("a deletion vector has another number of rows than the log says")
    return rows


def _content(vector: Mapping[str, Any], locate: Callable[[str], str]) -> bytes:
    kind, place, size = vector["storageType"], vector["pathOrInlineDv"], vector["sizeInBytes"]
    if kind == "i":
        return _from_z85(place)[:size]
    if kind == "u":
        folder, name = place[:-_UUID_LETTERS], uuid.UUID(bytes=_from_z85(place[-_UUID_LETTERS:]))
        place = storage.join(folder, f"deletion_vector_{name}.bin")
    # A file begins with a version byte. Each vector in it lies between its size and its checksum.
    path = locate(place)
    stored = storage.read_exactly(path, (vector["offset"] or 1) + 4, size + 4)
    if zlib.crc32(stored[:size]) != int.from_bytes(stored[size:], "big"):
        raise ValueError(f"the deletion vector in {storage.shown(path)} is damaged")
    return stored[:size]


def _from_z85(text: str) -> bytes:
    return base64.b85decode(text.translate(_Z85_TO_BASE85))
