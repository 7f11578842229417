"""Reads the files in which tensorflow-transform and Shardmill keep a vocabulary's tokens."""

import gzip
import io
import zlib

from shardmill.records.files import storage
from shardmill.records.shards.framing import read_records
from shardmill.schemas.errors import DamagedError

SUFFIX = ".tfrecord.gz"


def tokens_in(path: str) -> list[bytes]:
    """Reads a vocabulary file in either of tensorflow-transform's formats."""
    try:
        content = storage.read(path)
        if not path.endswith(SUFFIX):
            return content.split(b"\n")[:-1]
        return list(read_records(io.BytesIO(gzip.decompress(content)), storage.shown(path)))
    except (OSError, EOFError, zlib.error) as error:
        raise DamagedError(f"{storage.shown(path)} can't be read: {error}. Build again.") from error
