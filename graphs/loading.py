"""Loads a stored SavedModel, with the libraries whose operations it uses."""

import importlib
import importlib.util
import os
import re
from collections.abc import Callable
from typing import Any

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.records.files import storage
from shardmill.schemas.errors import DamagedError, UsageError, quoted

# Importing one of these adds its operations to TensorFlow. A SavedModel names only the operation,
# so they are tried in turn. A module name is never taken from a dataset, which may be anyone's.
OP_LIBRARIES = ("tensorflow_text", "struct2tensor", "tensorflow_decision_forests", "tensorflow_io")
_UNREGISTERED = re.compile(r"Op type not registered '(\w+)'")


def load_graph(directory: str) -> Any:
    """The SavedModel in a folder or at a URL. Op libraries are imported only if it needs one.

    A forked process can't run it, but may free it.
    """
    tf = tensorflow()
    libraries = (name for name in OP_LIBRARIES if importlib.util.find_spec(name))
    while True:
        try:
            return _safe_to_inherit(tf.saved_model.load(storage.local_copy(directory)))
        except (OSError, RuntimeError, ValueError, tf.errors.OpError) as error:
            unregistered = _UNREGISTERED.search(str(error))
            if not unregistered:
                raise DamagedError(
                    f"The transform graph in {storage.shown(directory)} can't be loaded: "
                    f"{str(error).splitlines()[0]}\nRun `shardmill verify` on the dataset."
                ) from error
        if library := next(libraries, None):
            _import_library(library, unregistered[1])
        else:
            raise UsageError(
                f"{_lacking(unregistered[1])} Install the library that the preprocessing_fn takes "
                "it from, such as tensorflow-text. If that is none of "
                f"{', '.join(OP_LIBRARIES)}, call Shardmill from Python after importing it."
            )


def _safe_to_inherit(loaded: Any) -> Any:
    """Makes a loaded model destroy its resources, such as lookup tables, in this process only.

    A restored resource runs a TensorFlow function when it is freed. In a forked process, such as a
    worker of PyTorch's DataLoader, that would wait for ever for threads that the fork left behind.
    """
    tf = tensorflow()
    for part in tf.train.TrackableView(loaded).descendants():
        if isinstance(part, tf.saved_model.experimental.TrackableResource):
            # The underscore marks a method for subclasses, which TrackableResource documents.
            part._destroy_resource = _in_this_process_only(part._destroy_resource)
    return loaded


def _in_this_process_only(function: Callable[[], Any]) -> Callable[[], None]:
    process = os.getpid()

    def guarded() -> None:
        if os.getpid() == process:
            function()

    return guarded


def _import_library(name: str, operation: str) -> None:
    try:
        importlib.import_module(name)
    except (ImportError, tensorflow().errors.OpError) as error:
        raise UsageError(
            f"{_lacking(operation)} It may come from {name}, which can't be imported: {error}\n"
            f"Install the release of {name} that is made for TensorFlow {tensorflow().__version__}."
        ) from error


def _lacking(operation: str) -> str:
    return f"The transform graph uses the operation {quoted(operation)}, which TensorFlow lacks."
