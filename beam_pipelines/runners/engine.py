"""Chooses the runner: the local engine, unless Beam's own options name another."""

import contextlib
import copy
import logging
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from apache_beam.options.pipeline_options import PipelineOptions, StandardOptions

from shardmill.beam_pipelines.runners import local
from shardmill.beam_pipelines.runners.beam_internals import settings_kept
from shardmill.beam_pipelines.runners.flags import check_flags
from shardmill.graphs.lean_imports import owns_process

if TYPE_CHECKING:
    from shardmill.beam_pipelines.runners.cluster import Cluster


def quiet_beam() -> None:
    """Silences Beam's log in the command, which reports errors itself.

    In a user's program, logging stays as they set it up.
    """
    if owns_process():
        logging.getLogger("apache_beam").setLevel(logging.CRITICAL)
        logging.basicConfig(handlers=[logging.NullHandler()])


class Engine:
    """A runner with its checked options. `cluster` is None for the local engine."""

    def __init__(self, workers: int | None, beam_args: Sequence[str] | None) -> None:
        quiet_beam()
        check_flags(beam_args or ())
        self.args, self._workers = list(beam_args or ()), workers
        runner = PipelineOptions(self.args).view_as(StandardOptions).runner or "DirectRunner"
        kind = runner.rpartition(".")[2].lower().removesuffix("runner")
        self.runner = "local" if kind in local.NAMES else runner
        self.cluster: Cluster | None = None
        if kind not in local.NAMES:
            with settings_kept():
                from shardmill.beam_pipelines.runners import cluster

                self.cluster = cluster.Cluster.named(runner, kind, self.args, workers)

    @property
    def local_workers(self) -> int:
        return local.workers(self.args, self._workers)

    def check(self, output: str, inputs: Iterable[str]) -> None:
        """Refuses what the runner's workers couldn't reach, before anything is written."""
        if self.cluster:
            with settings_kept():
                self.cluster.check(output, inputs)

    @contextlib.contextmanager
    def prepared(self, scratch: str) -> Iterator["Engine"]:
        """Yields an engine that is ready for the jobs of one build."""
        engine = copy.copy(self)
        with settings_kept(), contextlib.ExitStack() as held:
            if self.cluster:
                engine.cluster = held.enter_context(self.cluster.prepared(scratch))
            yield engine
