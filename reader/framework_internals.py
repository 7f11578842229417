"""Tells when Accelerate or Keras divides a dataset's elements among ranks by itself.

Neither tells the dataset, and rows that `shard` has divided already would then be skipped. These
uses of their private parts are held by tests in test_framework_internals.py.
"""

import sys
from collections.abc import Callable
from types import FrameType

# The classes that wrap a PyTorch dataset. The last two are used only where there are several ranks.
_DISPATCHER = ("accelerate", "DataLoaderDispatcher")
_SKIPPERS = {("accelerate", "IterableDatasetShard"), ("keras", "ShardedIterableDataset")}


def dividing_library() -> str | None:
    """The library that is calling a PyTorch dataset now, if it divides what it gets among ranks."""
    frame: FrameType | None = sys._getframe()
    while frame:
        library = frame.f_globals.get("__name__", "").partition(".")[0]
        caller = library, frame.f_code.co_qualname.split(".")[-2:][0]
        if caller in _SKIPPERS or (
            caller == _DISPATCHER and sys.modules[library].PartialState().num_processes > 1
        ):
            return library.title()
        frame = frame.f_back
    return None


def keras_divides() -> Callable[[], bool]:
    """A function that says whether Keras' distribution divides datasets among processes.

    Keras keeps its distribution for each thread. The function answers for the thread that made it.
    """
    module = sys.modules.get("keras.src.backend.common.global_state")
    state = vars(module.GLOBAL_STATE_TRACKER) if module else {}

    def divides() -> bool:
        distribution = state.get("distribution")
        if distribution is None or not distribution.auto_shard_dataset:
            return False
        return bool(getattr(distribution, "num_data_shards", 1) > 1)

    return divides
