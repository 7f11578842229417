"""Vocabularies with `grow`, to which an append adds tokens without lowering the steps again.

The stored plan fills such a vocabulary's table from a file among the assets, so growing it means
writing that file anew. The plan also gives the values that reach the table, to be counted.
"""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.graphs.description import GraphDescription, Growing
from shardmill.graphs.plan import Builder, Value
from shardmill.graphs.running import StoredGraph
from shardmill.graphs.slices import in_slices
from shardmill.graphs.values import Tensors, to_parts
from shardmill.reader import vocabularies
from shardmill.records.files import storage
from shardmill.records.names import TRANSFORM_FN
from shardmill.records.shards.token_files import tokens_in
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.dtypes import parse_dtype
from shardmill.schemas.features import Feature
from shardmill.transforms.accumulators import Counts
from shardmill.transforms.binding import FitRequest, summary_keys
from shardmill.transforms.program import Program, counted_rows


def lowered_tokens(
    g: Builder, program: Program, stepped: Mapping[str, list[Tensors]]
) -> tuple[dict[str, Value], dict[str, Growing]]:
    """Adds outputs for the values that reach each growing vocabulary.

    `stepped` has the batches along each chain. Returns the outputs by name, and each vocabulary's
    description by its key.
    """
    keys = summary_keys(program.chains)
    outputs, found = dict[str, Value](), dict[str, Growing]()
    for chain in (program.by_name[name] for name in stepped):
        for at, (step, given) in enumerate(
            zip(chain.steps, program.step_inputs[chain.name], strict=False)
        ):
            if (listing := step.listing(given)) is None or not listing.room:
                continue
            batch = stepped[chain.name][at]
            before = [stepped[name][-1] for name in sorted(program.behind(chain.upstream))]
            wanted = batch.is_valid(len(batch.offsets))
            for rows in (r for made in (batch, *before) for r in made.faults.values()):
                wanted &= ~g.gather(rows, g.owners(batch.row_offsets))
            outputs[output := f"tokens{len(outputs)}"] = g.gather(batch.values, g.nonzero(wanted))
            size, dtype = len(listing.reserved) + len(listing.tokens), given.feature.dtype.name
            new = Growing(chain.name, dtype, size, listing.room, listing.unused, listing.min_count)
            found.setdefault(keys[chain.name, at], new).outputs[output] = list(chain.sources)
    return outputs, found


@dataclass(frozen=True)
class _Request(FitRequest):
    outputs: dict[str, list[str]]

    @property
    def sources(self) -> set[str]:
        return {name for names in self.outputs.values() for name in names}


@dataclass(frozen=True)
class Grown:
    """One vocabulary after an append. `is_short` is true if some new tokens found no room."""

    name: str
    size: int
    added: int
    room: int
    is_short: bool


@dataclass(frozen=True)
class Growth:
    """Counts an append's tokens, and works out the grown vocabularies.

    It takes the place of a `Program` in the pass over `train`. `directory` is the folder of the
    build that has the graph.
    """

    directory: str
    description: GraphDescription

    def __reduce__(self) -> tuple[Any, ...]:
        return Growth, (self.directory, self.description)

    def requests(self) -> list[FitRequest]:
        """A request to count the most frequent tokens of each growing vocabulary.

        It asks for one token more than the vocabulary can hold. That is enough to fill all the room
        with new tokens, and to tell whether some were left out.
        """
        return [
            _Request(key, (), Counts(parse_dtype(g.dtype), g.most + 1, g.min_count), g.outputs)
            for key, g in self.description.growing.items()
        ]

    def summarize(self, request: FitRequest, table: pa.Table) -> pa.Table:
        assert isinstance(request, _Request) and isinstance(request.accumulator, Counts)
        counts, feature = request.accumulator, Feature("", request.accumulator.dtype)
        total = pa.table({"value": pa.array([], counts.value_type), "count": np.empty(0, np.int64)})
        for output, sources in request.outputs.items():
            if len(table) and set(sources) <= set(table.column_names):
                run = functools.partial(self._graph.array, output, sources)
                rows = counted_rows(table, sources, self.description.slice_rows)
                for _, values in in_slices(run, table, rows, ()):
                    own = counts.of_rows(to_parts(feature, Tensors(values)))
                    total = counts.combine(pa.concat_tables([total, own]))
        return total

    def grow(self, counts: Mapping[str, pa.Table]) -> Iterator[tuple[str, Grown, bytes]]:
        """Yields each vocabulary's key, its new sizes, and the new content of its files."""
        for key, growing in self.description.growing.items():
            path = storage.join(
                self.directory, TRANSFORM_FN, "assets", vocabularies.growing_file(key)
            )
            old = pa.array(tokens_in(path), pa.large_binary())
            seen = (
                vocabularies.as_stored(contiguous(counts[key]["value"]))
                if key in counts
                else old[:0]
            )
            new = seen.filter(pc.invert(pc.is_in(seen, old[growing.unused :])))
            tokens = pa.concat_arrays([old, new])[: growing.most]
            added, room = len(tokens) - len(old), growing.most - len(tokens)
            grown = Grown(growing.name, len(tokens), added, room, added < len(new))
            yield key, grown, vocabularies.file_content(tokens)

    def files(self, key: str) -> set[str]:
        """The files in a build's folder that hold this vocabulary."""
        listed = (
            v["file"] for v in self.description.vocabularies.values() if v.get("grows") == key
        )
        return {
            f"{TRANSFORM_FN}/assets/{file}" for file in (vocabularies.growing_file(key), *listed)
        }

    @functools.cached_property
    def _graph(self) -> StoredGraph:
        return StoredGraph(storage.join(self.directory, TRANSFORM_FN), self.description)


def with_sizes(description: GraphDescription, sizes: Mapping[str, int]) -> GraphDescription:
    """The description, once the vocabularies with these keys have grown."""
    entries = {
        name: entry | {"size": sizes.get(entry.get("grows", ""), entry["size"])}
        for name, entry in description.vocabularies.items()
    }
    return replace(description, vocabularies=entries)
