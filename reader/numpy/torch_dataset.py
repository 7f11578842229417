"""A streaming PyTorch dataset on the same read plan as `load` and `batches`."""

import dataclasses
import os
from collections.abc import Iterator
from typing import Any, Unpack

from shardmill.reader.dataset import Dataset, open
from shardmill.reader.numpy.batches import length_of, read_elements
from shardmill.reader.numpy.torch_values import AWKWARD, for_torch
from shardmill.reader.options import CheckedOptions, ReadOptions, whole
from shardmill.reader.order.plan import Schedule
from shardmill.reader.projection import warn
from shardmill.reader.step_reader import StepReader
from shardmill.schemas.errors import UsageError

try:
    import torch
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "shardmill.torch needs PyTorch. Install it with `pip install torch`.", name="torch"
    ) from error


class StreamingDataset(torch.utils.data.IterableDataset):
    """The elements of `Dataset.batches`, shared among ranks and among a DataLoader's workers.

    With a `batch_size` here, give the DataLoader `batch_size=None`. Every rank then takes `len()`
    steps, and the batches are the same for any number of loader workers. `shard` defaults to this
    process's rank, if torch.distributed is initialised.

    As with a DistributedSampler, call `set_epoch` before each epoch to get a new order.
    `start_step` applies to the epoch `start_epoch` alone; the others are whole.
    """

    def __init__(
        self,
        dataset: Dataset | str | os.PathLike[str],
        split: str = "train",
        **options: Unpack[ReadOptions],
    ) -> None:
        stored = (dataset if isinstance(dataset, Dataset) else open(dataset))._stored
        self._finds_rank = options.get("shard") is None
        if self._finds_rank:
            options["shard"] = _rank()
        self._step_reader = StepReader(stored, split, CheckedOptions.of(options))
        # The first epoch, and whether it has been read. Persistent workers share this memory.
        self._state = torch.tensor([self._step_reader.options.start_epoch, 0]).share_memory_()

    def set_epoch(self, epoch: int) -> None:
        """Chooses the epoch whose order the next iterator starts with."""
        self._state[0], self._state[1] = whole("epoch", epoch, 0), 0

    def __len__(self) -> int:
        return length_of(self._schedule())

    def __iter__(self) -> Iterator[Any]:
        step_reader, options = self._step_reader, self._step_reader.options
        if self._finds_rank and _rank() not in (None, options.shard):
            raise UsageError(
                "This StreamingDataset was made before torch.distributed was initialised, so "
                "every rank would read every row. Make it afterwards, or pass shard=(rank, count)."
            )
        worker = torch.utils.data.get_worker_info()
        reader, readers = (0, 1) if worker is None else (worker.id, worker.num_workers)
        if not reader:
            if self._state[1] and options.shuffle:
                warn("This epoch repeats the last one's order. Call set_epoch(epoch) before each.")
            self._state[1] = 1
        schedule = self._schedule()
        fetches = schedule.dealt(schedule.start_epoch, reader, readers, in_runs=options.shuffle)
        elements = read_elements(step_reader, fetches)
        dtypes = {form.feature.dtype.name for form in step_reader.projection.forms.values()}
        return map(for_torch, elements) if options.map or dtypes & AWKWARD else elements

    def _schedule(self) -> Schedule:
        schedule, epoch = self._step_reader.schedule, int(self._state[0])
        if epoch == schedule.start_epoch:
            return schedule
        return dataclasses.replace(schedule, start_epoch=epoch, start_step=0)


def _rank() -> tuple[int, int] | None:
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        return distributed.get_rank(), distributed.get_world_size()
    return None
