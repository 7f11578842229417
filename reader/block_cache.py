"""Keeps inflated blocks in local files, for the `cache` option."""

import os

from crc32c import crc32c

from shardmill.records.files import storage
from shardmill.records.shards.shard_reader import Block, ShardReader
from shardmill.schemas.errors import ShardmillError


class FileCache:
    """A folder with one file for each shard, in which each block has its own place.

    A block is used only if it matches the shard's checksum. So there are no locks and no state:
    processes may share the folder, and what a killed one left half written is fetched again.
    """

    def __init__(self, folder: str) -> None:
        self._folder = folder
        try:
            os.makedirs(folder, exist_ok=True)
        except OSError as error:
            raise self._unusable(error) from error

    def read_or_save(self, reader: ShardReader, number: int) -> Block:
        """Reads a block from the cache. If it isn't there, reads the shard and saves the block."""
        index = reader.index
        start, stop = index.plain_offsets[number : number + 2].tolist()
        path = os.path.join(self._folder, f"{reader.shard.index_sha256}.blocks")
        try:
            with open(os.open(path, os.O_RDWR | os.O_CREAT, 0o666), "r+b") as file:
                file.seek(start)
                data = file.read(stop - start)
                if len(data) != stop - start or crc32c(data) != index.checksums[number]:
                    block = reader.block(number)
                    file.seek(start)
                    file.write(block.data)
                    return block
        except OSError as error:
            raise self._unusable(error) from error
        return Block.of(data, index, number)

    def _unusable(self, error: OSError) -> ShardmillError:
        return ShardmillError(
            f"cache: the folder {storage.shown(self._folder)} can't be used ({error.strerror}).\n"
            "Give a writable folder with room for the inflated rows, or cache=True for memory."
        )
