"""Language-model batches: one stream of token ids, cut into lanes that each run on contiguously."""

import functools
from collections.abc import Iterator, Mapping
from typing import Any, Literal, Required, TypedDict

import numpy as np

from shardmill.reader.blocks import BlockSource
from shardmill.reader.options import CheckedOptions, option_error, whole_number
from shardmill.reader.order.plan import EpochPlan, Schedule
from shardmill.reader.projection import require_present
from shardmill.reader.selection import Selection, select
from shardmill.records.example.decode import Decoder
from shardmill.records.manifest import Stored
from shardmill.schemas.columns.parts import offsets_of
from shardmill.schemas.errors import DataError, UsageError, quoted, suggestion
from shardmill.schemas.features import Feature

CARRY = "$carry"
_FETCH_TOKENS = 1 << 18


class TokenOptions(TypedDict, total=False):
    """The options of `Dataset.load_tokens`, whose docstring gives their meaning."""

    batch_size: Required[int]
    length: Required[int]
    separator: int | None
    remainder: Literal["pad", "drop"]
    epochs: int | None
    shard: Any
    start_step: int


class TokenLanes:
    """Reads one worker's token batches.

    The stream of tokens is cut into one contiguous lane for each row of each worker's batch. Every
    lane has its own `EpochPlan`, so lanes are disjoint and take the same number of steps. Every
    token but the stream's first is a label exactly once an epoch.
    """

    def __init__(self, stored: Stored, split: str, name: str, given: Mapping[str, Any]) -> None:
        if unknown := [key for key in given if key not in TokenOptions.__annotations__]:
            hint = suggestion(unknown[0], TokenOptions.__annotations__)
            raise UsageError(f"Token batches have no option {quoted(unknown[0])}. {hint}")
        shared = {"remainder": "pad", **given}
        self.batch_size = whole_number("batch_size", shared.pop("batch_size", None), 1)
        self.length = whole_number("length", shared.pop("length", None), 1)
        separator = shared.pop("separator", None)
        if shared["remainder"] not in ("pad", "drop"):
            raise option_error(
                "remainder", '"pad" or "drop" for token batches', shared["remainder"]
            )
        self.options = options = CheckedOptions.of(shared)
        selection = select(stored.manifest, split)
        self.feature = _token_feature(stored, selection, name)
        if separator is not None:
            limits = np.iinfo(self.feature.dtype.numpy)
            separator = whole_number("separator", separator, None)
            if not limits.min <= separator <= limits.max:
                raise option_error("separator", f"an id that fits {self.feature.dtype}", separator)
        self._stream = _Stream(stored, selection, self.feature, separator, 2 * self.batch_size)
        worker, workers = options.shard
        labels, lanes = max(self._stream.tokens - 1, 0), self.batch_size * workers
        self._plans = [
            EpochPlan(
                labels, self.length, options.remainder, worker * self.batch_size + lane, lanes
            )
            for lane in range(self.batch_size)
        ]
        fetch_steps = max(_FETCH_TOKENS // (self.batch_size * self.length), 1)
        steps = self._plans[0].steps
        self.schedule = Schedule(steps, fetch_steps, options.epochs, options.start_step)

    def read(self, epoch: int, steps: np.ndarray) -> tuple[np.ndarray, ...]:
        """The inputs, flags, labels and weights of consecutive steps, each stacked by step."""
        shape = (self.batch_size, len(steps) * self.length)
        inputs, labels = (np.zeros(shape, self.feature.dtype.numpy) for _ in range(2))
        weights = np.zeros(shape, np.float32)
        for lane, plan in enumerate(self._plans):
            start, stop = plan.start + plan.firsts(np.array([steps[0], steps[-1] + 1]))
            tokens, count = self._stream.read(start, stop + 1), stop - start
            inputs[lane, :count], labels[lane, :count] = tokens[:-1], tokens[1:]
            weights[lane, :count] = 1
        inputs, labels, weights = (
            np.ascontiguousarray(flat.reshape(self.batch_size, -1, self.length).swapaxes(0, 1))
            for flat in (inputs, labels, weights)
        )
        return inputs, (steps > 0)[:, None].repeat(self.batch_size, axis=1), labels, weights

    def pack(self, inputs: Any, carry: Any, labels: Any, weights: Any) -> tuple[Any, ...]:
        return {self.feature.name: inputs, CARRY: carry}, labels, weights

    def elements(self, epoch: int, steps: np.ndarray) -> Iterator[Any]:
        return map(self.pack, *self.read(epoch, steps))

    def release(self) -> None:
        self._stream.release()


class _Stream:
    """The tokens of a selection by position. Rows that vary in length are counted in one scan."""

    def __init__(
        self,
        stored: Stored,
        selection: Selection,
        feature: Feature,
        separator: int | None,
        held_blocks: int,
    ) -> None:
        self._feature = feature
        self._separator = separator
        self._decoder = Decoder.of(stored, [feature.name])
        self._source = BlockSource(stored)
        self._source.check_sizes(selection)
        self._block_slices = list(self._source.block_slices(selection))
        self._held = functools.lru_cache(held_blocks)(self._decoded)
        if feature.size is None:
            counts = [len(self._decoded(number)) for number in range(len(self._block_slices))]
        else:
            row = feature.size + (separator is not None)
            counts = [
                (block_slice.stop - block_slice.start) * row for block_slice in self._block_slices
            ]
        self._firsts = offsets_of(np.array(counts, np.int64))
        self.tokens = int(self._firsts[-1])

    def read(self, start: int, stop: int) -> np.ndarray:
        first, last = np.searchsorted(self._firsts, [start, stop - 1], "right") - 1
        held = [(self._held(number), self._firsts[number]) for number in range(first, last + 1)]
        return np.concatenate([tokens[max(start - at, 0) : stop - at] for tokens, at in held])

    def release(self) -> None:
        self._held.cache_clear()
        self._source.release()

    def _decoded(self, number: int) -> np.ndarray:
        parts = self._decoder.decode(self._source.read(self._block_slices[number]))[
            self._feature.name
        ]
        if self._separator is None:
            return parts.values
        return np.insert(parts.values, parts.row_offsets()[1:], self._separator)


def _token_feature(stored: Stored, selection: Selection, name: str) -> Feature:
    schema = stored.manifest.schema
    schema.resolve([str(name)], "feature")
    if name not in schema or schema[name].dtype.family != "int" or schema[name].kind == "sparse":
        found = schema[name].describe() if name in schema else "a group"
        raise UsageError(
            f"Token batches need whole-number ids, but {quoted(name)} is {found}. "
            "Text becomes ids through the `vocabulary` step."
        )
    require_present([name], selection.splits, "feature")
    for split_name, split in selection.splits.items():
        if split.shuffled:
            raise UsageError(
                f"The split {quoted(split_name)} was shuffled when it was written, so its rows no "
                "longer form one text.\nBuild it with `output: {shuffle: false}`."
            )
        if split.missing.get(name):
            raise DataError(
                f"{quoted(name)} is missing in {split.missing[name]:,} of the rows of "
                f"{quoted(split_name)}, which would leave gaps in the stream.\n"
                "Build the dataset without those rows, or with `impute`."
            )
    return schema[name]
