"""A streaming PyTorch dataset on the same read plan as `load` and `batches`."""

import dataclasses
import os
from collections.abc import Iterator, Mapping
from typing import Any, Unpack

from shardmill.reader.dataset import Dataset, open
from shardmill.reader.framework_internals import dividing_library
from shardmill.reader.mixture import Mixture
from shardmill.reader.numpy.batches import Fetches, length_of, read_elements
from shardmill.reader.numpy.torch_values import DTYPES_TO_CONVERT, for_torch
from shardmill.reader.options import ReadOptions, whole_number
from shardmill.reader.order.plan import Schedule
from shardmill.reader.projection import warn
from shardmill.schemas.errors import UsageError

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "shardmill.torch needs PyTorch. Install it with `pip install torch`.", name="torch"
    ) from error

_MOST_READERS = 4096


@dataclasses.dataclass
class _Place:
    """How far one loader worker has read, as `state_dict` saves it.

    Worker number `reader`, of a rank's `readers`, began at `step` of `epoch`, and has yielded
    `taken` elements since.
    """

    epoch: int
    step: int
    reader: int
    readers: int
    taken: int = 0


class StreamingDataset(torch.utils.data.IterableDataset):
    """The elements of `Dataset.batches`, shared among ranks and among a DataLoader's workers.

    With a `batch_size` here, give the DataLoader `batch_size=None`. Every rank then takes `len()`
    steps, and the batches are the same for any number of loader workers. `shard` defaults to this
    process's rank, if torch.distributed is initialised. Behind Accelerate or Keras, which divide
    the elements themselves, it defaults to all rows.

    As with a DistributedSampler, call `set_epoch` before each epoch to get a new order.
    `start_step` applies to the epoch `start_epoch` alone; the others are whole.
    """

    def __init__(
        self,
        dataset: Dataset | Mixture | str | os.PathLike[str],
        split: str = "train",
        **options: Unpack[ReadOptions],
    ) -> None:
        self._finds_rank = options.get("shard") is None
        if self._finds_rank:
            options["shard"] = _rank()
        self._dataset = dataset if isinstance(dataset, Dataset | Mixture) else open(dataset)
        self._split, self._options = split, options
        self._step_reader = self._dataset._step_reader(split, options)
        checked = self._step_reader.options
        # Where steps may be resumed on other workers, their order must not depend on the loader's.
        is_elastic = bool(checked.global_batch_size) or isinstance(dataset, Mixture)
        self._in_runs = checked.shuffle and not is_elastic
        self._has_told_length = False
        # The first epoch, whether it has been read, and whether by loader workers. Persistent
        # workers share this memory.
        self._shared = torch.tensor([checked.start_epoch, 0, 0]).share_memory_()
        # How far this process's iterator has come, and where its next one is to begin.
        self._reached: _Place | None = None
        self._loaded: _Place | None = None
        self._has_stale_state = False
        # Which workers have resumed from `_loaded`, of which each epoch's workers get a new copy.
        self._has_resumed = torch.zeros(_MOST_READERS, dtype=torch.bool).share_memory_()

    def __getstate__(self) -> dict[str, Any]:
        self._divide_once()  # A spawned loader worker can't see who has started it.
        return self.__dict__

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch whose order the next iterator starts with."""
        self._divide_once()
        self._shared[0], self._shared[1:] = whole_number("epoch", epoch, 0), 0
        self._reached = None
        if self._resumed and self._resumed.epoch != epoch:
            self._loaded = None

    def __len__(self) -> int:
        self._divide_once()
        self._has_told_length = True
        return length_of(self._schedule(self._resumed or self._start()))

    def __iter__(self) -> Iterator[Any]:
        self._divide_once()
        step_reader, options = self._step_reader, self._step_reader.options
        if self._finds_rank and _rank() not in (None, options.shard):
            raise UsageError(
                "This StreamingDataset was made before torch.distributed was initialised, so "
                "every rank would read every row. Make it afterwards, or pass shard=(rank, count)."
            )
        place, is_resumed = self._place(), self._resumed is not None
        self._reached, self._has_resumed[place.reader] = place, True
        if not place.reader:
            is_stale, self._has_stale_state = self._has_stale_state, False
            if self._shared[1] and options.shuffle and not is_resumed:
                warn("This epoch repeats the last one's order. Call set_epoch(epoch) before each.")
            # A loader that resumes at an epoch's end makes one iterator that it never reads.
            self._shared[1] = int(not is_stale and place.epoch == int(self._shared[0]))
            self._shared[2] = int(torch.utils.data.get_worker_info() is not None)
        fetches = self._schedule(place).dealt(
            place.epoch, place.reader, place.readers, in_runs=self._in_runs
        )
        elements = read_elements(step_reader, _after(fetches, place.taken))
        dtypes = {form.feature.dtype.name for form in step_reader.projection.forms.values()}
        return _counted(
            map(for_torch, elements) if options.map or dtypes & DTYPES_TO_CONVERT else elements,
            place,
        )

    def state_dict(self) -> dict[str, Any]:
        """How far this process has read. torchdata's StatefulDataLoader asks each worker."""
        if self._shared[2] and torch.utils.data.get_worker_info() is None and not self._resumed:
            raise UsageError(
                "A DataLoader's workers have read this dataset, and only they know how far. Use "
                "torchdata's StatefulDataLoader, or count the steps and resume with start_step."
            )
        place = self._resumed or self._reached or self._start()
        return {"options": self._order_options(place), "place": dataclasses.asdict(place)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Makes the next iterator resume from a state, which must be of the same rows and order."""
        self._divide_once()
        try:
            before, place = state["options"], _Place(**state["place"])
        except (KeyError, TypeError):
            raise UsageError("This is not what StreamingDataset.state_dict gave.") from None
        for name, value in self._order_options(place).items():
            if before.get(name) != value:
                advice = " To change the number of ranks, use global_batch_size." * (
                    name == "shard"
                )
                raise UsageError(
                    f"The state was saved with {name}={before.get(name)}, and this dataset has "
                    f"{name}={value}. Resume with the same.{advice}"
                )
        self._schedule(place)  # Raises if that is past the end.
        worker = torch.utils.data.get_worker_info()
        # A worker gets its state only when it starts, which is after any call of `set_epoch`.
        self._has_stale_state = worker is not None and place.epoch < int(self._shared[0])
        self._loaded = None if self._has_stale_state else place
        self._has_resumed[worker.id if worker else slice(None)] = False

    def _divide_once(self) -> None:
        """Reads all rows from now on if the caller divides them among ranks, or else raises."""
        options = self._step_reader.options
        if (options.shard[1] == 1 and not self._finds_rank) or not (library := dividing_library()):
            return
        if options.shard[1] > 1:
            if not self._finds_rank or options.global_batch_size or self._has_told_length:
                raise UsageError(
                    f"{library} divides a StreamingDataset among the ranks, but this one's "
                    "`shard`, `global_batch_size` or `len` is for a rank's part already.\n"
                    "Pass shard=(0, 1), and one rank's batch_size."
                )
            whole = self._options | {"shard": (0, 1)}
            self._step_reader = self._dataset._step_reader(self._split, whole)
        # Accelerate loses rows of a short batch, unless that comes last.
        self._finds_rank = self._in_runs = False

    @property
    def _resumed(self) -> _Place | None:
        """The place that `load_state_dict` gave, until this worker has begun to read from it."""
        return None if self._has_resumed[self._start().reader] else self._loaded

    def _order_options(self, place: _Place) -> dict[str, Any]:
        """The options that decide which rows a step has, and so must not change on resuming."""
        options = self._step_reader.options
        names = ("global_batch_size", "remainder", "shuffle", "seed", "bucket_by")
        found = {name: getattr(options, name) for name in names}
        if not options.global_batch_size:
            found |= {"shard": "{}/{}".format(*options.shard), "batch_size": options.batch_size}
        if place.epoch or options.bucket_by:  # Otherwise `steps` doesn't affect a mixture's order.
            found["steps"] = options.steps
        return found | {"rows": self._step_reader.identity}

    def _start(self) -> _Place:
        """Where this worker begins the current epoch, if no state has been loaded."""
        worker, epoch = torch.utils.data.get_worker_info(), int(self._shared[0])
        options = self._step_reader.options
        step = options.start_step if epoch == options.start_epoch else 0
        return _Place(epoch, step, *((worker.id, worker.num_workers) if worker else (0, 1)))

    def _place(self) -> _Place:
        """Where this process's next iterator begins."""
        start, resumed = self._start(), self._resumed
        if resumed is None or (resumed.reader, resumed.readers) == (start.reader, start.readers):
            return dataclasses.replace(resumed or start)
        if resumed.readers > 1 or (self._in_runs and resumed.step + resumed.taken):
            raise UsageError(
                f"The state is that of loader worker {resumed.reader} of {resumed.readers}, and "
                f"this is {start.reader} of {start.readers}. Resume with the same num_workers."
            )
        return dataclasses.replace(start, epoch=resumed.epoch, step=resumed.step + resumed.taken)

    def _schedule(self, place: _Place) -> Schedule:
        schedule = self._step_reader.schedule
        return dataclasses.replace(schedule, start_epoch=place.epoch, start_step=place.step)


def _after(fetches: Fetches, taken: int) -> Fetches:
    """The fetches without their first `taken` steps."""
    for epoch, steps in fetches:
        if taken < len(steps):
            yield epoch, steps[taken:]
        taken = max(0, taken - len(steps))


def _counted(elements: Iterator[Any], place: _Place) -> Iterator[Any]:
    for element in elements:
        place.taken += 1
        yield element


def _rank() -> tuple[int, int] | None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None
