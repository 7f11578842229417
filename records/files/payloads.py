"""Bytes that one task hands to another: inside the Beam element if small, and else in a file."""

import collections
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple, TypeAlias

import pyarrow as pa

from shardmill.records.files import storage
from shardmill.records.files.store import REQUESTS_AT_ONCE

# Larger payloads go in a file: they are worth a request, and would burden the runner's shuffle.
INLINE_BYTES = 512 << 10
# How far reading from a store runs ahead of the reader.
_AHEAD_BYTES = 32 << 20


class Spilled(NamedTuple):
    """A range of a scratch file."""

    path: str
    offset: int
    length: int


# On the local engine a buffer may arrive as a `Spilled`.
Payload: TypeAlias = pa.Buffer | Spilled


def save_payloads(
    buffers: Sequence[pa.Buffer], scratch: str, *, by_file: bool = False
) -> list[Payload]:
    """Makes payloads of buffers, writing them to one new file in `scratch` if they are large.

    Buffers of up to `INLINE_BYTES` in all are returned as they are, unless `by_file` is set.
    """
    if not by_file and sum(map(len, buffers)) <= INLINE_BYTES:
        return list(buffers)
    path, offset, ranges = storage.unique(scratch, "payloads"), 0, []
    with storage.create(path) as file:
        for buffer in buffers:
            file.write(buffer)
            ranges.append(Spilled(path, offset, len(buffer)))
            offset += len(buffer)
    return ranges


def part_of(payload: Payload, offset: int, length: int) -> Payload:
    if isinstance(payload, Spilled):
        return Spilled(payload.path, payload.offset + offset, length)
    return payload.slice(offset, length)


def read_payload(payload: Payload) -> bytes | pa.Buffer:
    return storage.read_exactly(*payload) if isinstance(payload, Spilled) else payload


def read_payloads(payloads: Iterable[Payload]) -> Iterator[bytes | pa.Buffer]:
    """Yields the payloads' bytes in order. Remote ones are fetched ahead, many at once."""
    waiting: collections.deque[tuple[int, Future[bytes | pa.Buffer]]] = collections.deque()
    ahead = 0
    with ThreadPoolExecutor(REQUESTS_AT_ONCE) as pool:
        for payload in payloads:
            if not waiting and not (isinstance(payload, Spilled) and storage.is_remote(payload[0])):
                yield read_payload(payload)
                continue
            size = payload.length if isinstance(payload, Spilled) else 0
            waiting.append((size, pool.submit(read_payload, payload)))
            ahead += size
            while ahead > _AHEAD_BYTES:
                size, first = waiting.popleft()
                ahead -= size
                yield first.result()
        while waiting:
            yield waiting.popleft()[1].result()
