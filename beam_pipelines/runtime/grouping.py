"""Groups elements by key. Nothing else in a build depends on the runner.

What goes through Beam's shuffle is always a string and bytes. Some of Beam's runners flush their
buffers on a timer, which corrupts an element that is being pickled just then.
"""

import functools
import io
import itertools
import pickle
import secrets
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, Protocol, Self

import apache_beam as beam
from apache_beam.transforms.window import GlobalWindows

from shardmill.beam_pipelines.runners.beam_internals import Stateless
from shardmill.beam_pipelines.runners.spill import Spill
from shardmill.beam_pipelines.runtime.job import Job

# A key, and all that was sent to it.
Group = tuple[str, Iterable[bytes]]


class Mergeable(Protocol):
    """A total that starts empty, and is the same in whatever order it takes its parts."""

    def absorb(self, other: Self) -> None: ...


def grouped(
    senders: Sequence[tuple[beam.PCollection, beam.DoFn]], label: str = "Send"
) -> beam.PCollection:
    """The `Group`s of some collections, each of which has its own `Send` or `SendTotal`."""
    sent = [
        elements | f"{label}{number}" >> beam.ParDo(sender).with_output_types(tuple[str, bytes])
        for number, (elements, sender) in enumerate(senders)
    ]
    every = sent[0] if len(sent) == 1 else sent | f"{label}Flatten" >> beam.Flatten()
    return every | f"{label}GroupByKey" >> beam.GroupByKey()


def received(group: Group) -> Iterator[Any]:
    """The elements that were sent to one key, in no order."""
    for pickles in group[1]:
        stream = io.BytesIO(pickles)
        while stream.tell() < len(pickles):
            yield pickle.load(stream)


class Send(Stateless):
    """Sends each element to its key, or with no `key` to a key of its own.

    A cluster's shuffle carries whole elements. The local engine holds its shuffle in memory, so
    there the buffers in them go to a scratch file, and a bundle sends to each key once.
    """

    def __init__(self, job: Job, key: Callable[[Any], Hashable] | None) -> None:
        self._job, self._key = job, key

    def start_bundle(self) -> None:
        self._link, self._spill = self._job.link(), Spill(self._job.scratch)
        self._numbers = itertools.count(secrets.randbits(48))
        self._held: dict[str, bytearray] = {}

    def process(self, element: Any) -> Iterator[tuple[str, bytes]]:
        key = repr(self._key(element) if self._key else next(self._numbers))
        if not self._job.is_local:
            yield key, pickle.dumps(element, pickle.HIGHEST_PROTOCOL)
        elif pickled := self._link.attempt(functools.partial(self._spill.dumps, element)):
            self._held.setdefault(key, bytearray()).extend(pickled)

    def finish_bundle(self) -> Iterator[Any]:
        self._link.attempt(self._spill.close)
        held, self._held = self._held, {}
        for key, pickles in held.items():
            yield GlobalWindows.windowed_value((key, bytes(pickles)))


class SendTotal(Stateless):
    """Merges a bundle's elements, and sends their total to any of the keys from 0 below `keys`."""

    def __init__(self, job: Job, keys: int = 1) -> None:
        self._job, self._keys = job, keys

    def start_bundle(self) -> None:
        self._link = self._job.link()
        self._total: Mergeable | None = None

    def process(self, part: Any) -> None:
        if self._total is None:
            self._total = type(part)()
        self._link.attempt(functools.partial(self._total.absorb, part))

    def finish_bundle(self) -> Iterator[Any]:
        total, self._total = self._total, None
        if total is not None:
            key = repr(secrets.randbelow(self._keys))
            yield GlobalWindows.windowed_value((key, pickle.dumps(total)))


def to_one_key(_: Any) -> int:
    return 0
