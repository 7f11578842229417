"""Every use of Beam's private parts. Each has a contract test, and setup.py bounds Beam."""

import argparse
import contextlib
import functools
import importlib
import logging
import queue
import shutil
import threading
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any

import apache_beam as beam
from apache_beam.coders import typecoders
from apache_beam.internal import pickler
from apache_beam.internal.cloudpickle import cloudpickle
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import (
    DirectOptions,
    PipelineOptions,
    _BeamArgumentParser,
)
from apache_beam.options.value_provider import RuntimeValueProvider
from apache_beam.portability.api import beam_provision_api_pb2
from apache_beam.runners.portability.fn_api_runner import fn_runner
from apache_beam.runners.portability.portable_runner import JobServiceHandle
from apache_beam.typehints.decorators import IOTypeHints
from apache_beam.utils import interactive_utils, thread_pool_executor


class Stateless(beam.DoFn):
    """A DoFn with no state or timers, which is much quicker to set up."""

    def __dir__(self) -> list[str]:
        """Lists only `process`.

        Beam looks for state in the signature of every listed method, many times over.
        """
        return ["process"]

    def default_type_hints(self) -> IOTypeHints:
        """Gives no hints, since the ParDo is told its types.

        Beam would otherwise read the method's annotations three times.
        """
        return IOTypeHints.empty()


class _Options(PipelineOptions):
    """Pipeline options that cache their views.

    Beam asks for a view hundreds of times a job, and would parse the flags again for each.
    """

    def view_as(self, cls: Any) -> Any:
        views = self.__dict__.setdefault("_views", {})
        if cls not in views:
            views[cls] = super().view_as(cls)
        return views[cls]


def in_process_pipeline(args: Sequence[str], threads: int) -> beam.Pipeline:
    """A pipeline for Beam's Python engine. DirectRunner would first try to download another."""
    options = _Options(list(args))
    direct = options.view_as(DirectOptions)
    direct.direct_num_workers = threads
    if direct.direct_running_mode != "multi_processing":
        # With no mode, the workers are threads that open no port, as in the mode `in_memory`.
        # But that one logs a warning for more than one worker.
        direct.direct_running_mode = None
    encoded = JobServiceHandle.encode_pipeline_options(options.get_all_options())
    info = fn_runner.ExtendedProvisionInfo(
        beam_provision_api_pb2.ProvisionInfo(pipeline_options=encoded)
    )
    return beam.Pipeline(fn_runner.FnApiRunner(provision_info=info), options)


def remove_temporary_folder(pipeline: beam.Pipeline) -> None:
    """Removes the folder that each pipeline makes. Under IPython, Beam leaves it."""
    shutil.rmtree(pipeline.local_tempdir, ignore_errors=True)


def forget_dead_threads() -> None:
    """Empties Beam's shared pool of idle threads, if any of them is dead.

    A forked process inherits the pool but not its threads, and would wait for them forever.
    """
    pool = thread_pool_executor.shared_unbounded_instance()
    if not all(worker.is_alive() for worker in list(pool._idle_worker_queue.queue)):
        pool._idle_worker_queue, pool._lock = queue.Queue(), threading.Lock()


def flag_parser() -> tuple[argparse.ArgumentParser, list[str]]:
    """A parser of all of Beam's options that raises rather than exits, and their flags."""
    parser = _BeamArgumentParser(
        add_help=False, allow_abbrev=False, exit_on_error=False, conflict_handler="resolve"
    )
    for options in PipelineOptions.__subclasses__():
        if "_add_argparse_args" in vars(options):
            options._add_argparse_args(parser)
    return parser, list(parser._option_string_actions)


def pickle_by_value(module: ModuleType) -> None:
    """From now on, Beam pickles this module's functions and classes whole, not by their names."""
    cloudpickle.register_pickle_by_value(module)


# What making or running a pipeline overwrites for the whole process.
_SETTINGS = (
    (FileSystems, "_pipeline_options"),
    (RuntimeValueProvider, "runtime_options"),
    (RuntimeValueProvider, "experiments"),
    (typecoders.registry, "update_compatibility_version"),
)
_keeping, _keepers, _undo = threading.Lock(), [], contextlib.ExitStack()  # type: ignore[var-annotated]


@contextlib.contextmanager
def settings_kept() -> Iterator[None]:
    """Puts back the process-wide settings that a pipeline changes, once no such block is open."""
    with _keeping:
        if not _keepers:
            for owner, name in _SETTINGS:
                _undo.callback(setattr, owner, name, getattr(owner, name, None))
            _undo.callback(
                pickler.set_library, "dill_unsafe" if pickler.is_currently_dill() else "cloudpickle"
            )
            if not (root := logging.getLogger()).handlers and logging.lastResort:
                # Beam gives a root logger without handlers a lasting one. This is the handler
                # that Python uses for such a logger anyway.
                root.addHandler(logging.lastResort)
                _undo.callback(root.removeHandler, logging.lastResort)
        _keepers.append(None)
    try:
        yield
    finally:
        with _keeping:
            _keepers.pop()
            if not _keepers:
                _undo.close()


def _label_by_cell(transform: beam.PTransform, given: Any) -> None:
    """Takes the place of Beam's hook for notebooks, which puts a cell's number into a label.

    The hook imports Interactive Beam, which fails on pandas 3, and warns on pandas 2. Shardmill's
    own jobs go without it, and so does a user's pipeline where it could only raise.
    """
    if not _keepers and interactive_utils.is_in_ipython() and _has_interactive_beam():
        interactive_utils.alter_label_if_ipython(transform, given)


@functools.cache
def _has_interactive_beam() -> bool:
    try:
        importlib.import_module("apache_beam.runners.interactive.interactive_environment")
    except (AttributeError, ImportError):
        return False
    return True


beam.pipeline.alter_label_if_ipython = _label_by_cell
