"""The options that `load`, `batches` and the PyTorch dataset share."""

import inspect
import numbers
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Literal, TypeAlias, TypedDict

import numpy as np

from shardmill.reader.order.plan import Remainder
from shardmill.records.files import storage
from shardmill.schemas.errors import UsageError, quoted, suggestion

Names: TypeAlias = str | Sequence[str]
Padding: TypeAlias = Literal["longest"] | Mapping[str, int | Sequence[int | None]]


class ReadOptions(TypedDict, total=False):
    """What a caller may pass; docs/reader.md gives each option's meaning."""

    batch_size: int | None
    global_batch_size: int | None
    steps: int | None
    remainder: Remainder
    pad: Padding | None
    pad_value: Mapping[str, Any] | None
    bucket_by: str | None
    bucket_boundaries: Sequence[int] | None
    shuffle: bool
    seed: int
    epochs: int | None
    features: Names | None
    label: Names | bool | None
    weight: str | None
    masks: bool
    shard: Any
    start_step: int
    start_epoch: int
    cache: bool | str | os.PathLike[str] | None
    map: Callable[[Any, Any], Any] | None


@dataclass(kw_only=True)
class CheckedOptions:
    """`ReadOptions` with their defaults, checked as far as they can be without the dataset.

    With a `global_batch_size`, `batch_size` is this worker's part of it.
    """

    batch_size: int | None = None
    global_batch_size: int | None = None
    steps: int | None = None
    remainder: Remainder = "keep"
    pad: Padding | None = None
    pad_value: Mapping[str, Any] | None = None
    bucket_by: str | None = None
    bucket_boundaries: Sequence[int] | None = None
    shuffle: bool = False
    seed: int = 0
    epochs: int | None = 1
    features: Names | None = None
    label: Names | bool | None = None
    weight: str | None = None
    masks: bool = False
    shard: tuple[int, int] = (0, 1)
    start_step: int = 0
    start_epoch: int = 0
    cache: bool | str = False
    map: Callable[[Any, Any], Any] | None = None

    @staticmethod
    def of(given: Mapping[str, Any]) -> "CheckedOptions":
        known = [item.name for item in fields(CheckedOptions)]
        for name in given:
            if name not in known:
                hint = _ELSEWHERE.get(name) or suggestion(name, known)
                raise UsageError(f"There is no reader option {quoted(name)}. {hint}")
        return CheckedOptions(**given)

    def __post_init__(self) -> None:
        if self.batch_size is not None:
            self.batch_size = whole_number(
                "batch_size", self.batch_size, 1, ", or None for single rows"
            )
        if self.epochs is not None:
            self.epochs = whole_number("epochs", self.epochs, 1, ", or None to repeat for ever")
        self.seed = whole_number("seed", self.seed, None)
        self.start_step = whole_number("start_step", self.start_step, 0)
        self.start_epoch = whole_number("start_epoch", self.start_epoch, 0)
        self.shuffle = _flag("shuffle", self.shuffle)
        self.masks = _flag("masks", self.masks)
        self.shard = _shard(self.shard)
        self.cache = _cache(self.cache)
        self.steps = None if self.steps is None else whole_number("steps", self.steps, 0)
        self._check_padding()
        if self.global_batch_size is not None:
            self._divide_global_batch()
        if self.remainder not in ("keep", "drop", "pad"):
            raise option_error("remainder", '"keep", "drop" or "pad"', self.remainder)
        if self.map is not None:
            _check_map(self.map)
            # Our augmentations also work with tf.data's `map`, so their seeded form is separate.
            self.map = getattr(self.map, "_seeded", self.map)
        if not isinstance(self.bucket_by, str | None):
            raise option_error(
                "bucket_by", "the name of a feature whose length varies", self.bucket_by
            )
        if not isinstance(self.weight, str | None):
            raise option_error("weight", "the name of a feature", self.weight)
        if self.batch_size is None and (self.bucket_by or self.pad == "longest"):
            option = "bucket_boundaries" if self.bucket_boundaries else 'pad="longest"'
            option = "bucket_by" if self.bucket_by else option
            raise UsageError(f"{option} works on batches. Give a batch_size too.")

    def _check_padding(self) -> None:
        if (given := self.bucket_boundaries) is not None:
            if isinstance(given, str) or not hasattr(given, "__len__") or not len(given):
                raise option_error("bucket_boundaries", "a list of lengths", given)
            self.bucket_boundaries = sorted(
                {whole_number("bucket_boundaries", n, 1) for n in given}
            )
            self.pad = self.pad or "longest"
        if not isinstance(self.pad_value, Mapping | None):
            raise option_error("pad_value", "{feature: value}", self.pad_value)

    def _divide_global_batch(self) -> None:
        """Sets `batch_size` to this worker's part of the `global_batch_size`."""
        if self.batch_size is not None:
            raise UsageError("Give batch_size or global_batch_size, not both.")
        index, count = self.shard
        rows = whole_number(
            "global_batch_size", self.global_batch_size, count, f", for {count} worker(s)"
        )
        self.global_batch_size = rows
        self.batch_size = (index + 1) * rows // count - index * rows // count


# What other libraries call our options.
_ELSEWHERE = {
    "drop_remainder": 'Use remainder="drop".',
    "drop_last": 'Use remainder="drop".',
    "as_supervised": "Use label=True.",
    "sample_weight": "Use weight=NAME.",
    "columns": "Use features=[...].",
    "repeat": "Use epochs=N, or epochs=None to repeat for ever.",
}


def option_error(option: str, expected: str, value: object) -> UsageError:
    return UsageError(f"{option} must be {expected}, but got {quoted(value)}.")


def whole_number(option: str, value: Any, least: int | None, otherwise: str = "") -> int:
    """Checks that an option is a whole number of at least `least`, and returns it as an int.

    Scalar tensors and variables are accepted, since step counters often are one.
    """
    number = value.numpy() if hasattr(value, "numpy") else value
    if getattr(number, "shape", None) == ():
        number = number.item()
    is_whole = isinstance(number, numbers.Integral) and not isinstance(number, bool)
    if is_whole and (least is None or least <= int(number) < 1 << 62):
        return int(number)
    expected = "a whole number" if least is None else f"a whole number from {least} up"
    raise option_error(option, expected + otherwise, value)


def _flag(option: str, value: Any) -> bool:
    if not isinstance(value, bool | np.bool_):
        raise option_error(option, "True or False", value)
    return bool(value)


def _check_map(function: Any) -> None:
    if not callable(function):
        raise option_error("map", "a function of (element, seed)", function)
    try:
        signature = inspect.signature(function, follow_wrapped=False)
    except (TypeError, ValueError):
        return  # Compiled functions need not have one.
    try:
        signature.bind("element", "seed")
    except TypeError:
        names = ", ".join(signature.parameters)
        raise UsageError(
            f"map is called with (element, seed), but this one takes ({names}).\n"
            "With a label, the element is one (features, label) tuple."
        ) from None


def _shard(shard: Any) -> tuple[int, int]:
    if shard is None:
        return 0, 1
    if hasattr(shard, "input_pipeline_id"):
        shard = shard.input_pipeline_id, shard.num_input_pipelines
    if not isinstance(shard, tuple | list) or len(shard) != 2:
        raise option_error("shard", "(index, count) or a tf.distribute.InputContext", shard)
    index, count = (
        whole_number("shard's index", shard[0], 0),
        whole_number("shard's count", shard[1], 1),
    )
    if index >= count:
        raise option_error("shard", "(index, count) with an index from 0 to count - 1", shard)
    return index, count


def _cache(cache: Any) -> bool | str:
    if cache is None or isinstance(cache, bool):
        return bool(cache)
    if not isinstance(cache, str | os.PathLike):
        raise option_error("cache", "True for memory, or the path of a folder", cache)
    # tf.data spells a cache in memory as the empty path.
    return storage.locate(cache) if cache else True
