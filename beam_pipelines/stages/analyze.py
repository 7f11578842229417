"""Analyzes a user's `preprocessing_fn`, in a process of its own.

Importing tensorflow-transform switches the importer's `tf.keras` to Keras 2, and processes that
have run its analysis sometimes crash as they exit. A child keeps both from the caller, along with
whatever the user's code does when it is imported.
"""

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from shardmill.beam_pipelines.runners.engine import Engine
from shardmill.beam_pipelines.runners.processes import can_fork, in_child
from shardmill.beam_pipelines.runtime.driver import Driver
from shardmill.beam_pipelines.runtime.stage import DriverStage
from shardmill.building.plan.states import Prepared
from shardmill.building.plan.tally import SavedGraph
from shardmill.building.tasks.events import Event
from shardmill.records.files import storage
from shardmill.schemas.errors import UsageError
from shardmill.sources.format import Note

NOT_IN_ONE_GRAPH = (
    "a preprocessing_fn can't be fitted inside your pipeline. Which passes it needs depends on "
    "the features' types, and those are known only once the source has been read.\n"
    "Build it with `shardmill build` or `shardmill.build`, which run it as a second job. "
    "BuildDataset can then apply it, with `append=True` or `fitted_from`."
)


class AnalyzeFunction(DriverStage):
    """Gives the build with its `graph`: the built-in steps and the user's function, saved."""

    def expand(self, rows: Any) -> Any:
        raise UsageError(f"BuildDataset: {NOT_IN_ONE_GRAPH}")

    def run(self, state: Prepared, driver: Driver) -> Prepared:
        def tell(event: Event) -> None:
            if isinstance(event, Note):  # The child's passes show as one line of progress.
                driver.reporter.note(event)

        scratch = driver.job.scratch
        with (
            driver.reporter.counting("Analyzing the preprocessing_fn"),
            _working_folder(driver.engine, scratch) as folder,
        ):
            arguments = state, driver.engine, driver.job.levels, folder
            forked = driver.job.in_driver_process and can_fork()
            graph = in_child(scratch, tell, _in_the_child, *arguments, forked=forked)
        return replace(state, graph=graph)


def temp_location(engine: Engine, output: str) -> str | None:
    """Where tensorflow-transform must work, if not in the scratch folder. It can't reach S3."""
    if engine.cluster is None or not output.startswith("s3://"):
        return None
    given = engine.cluster.option("temp_location")
    if not given or given.startswith("s3://"):
        raise UsageError(
            "tensorflow-transform can't keep its working files on S3. For a preprocessing_fn on a "
            "cluster, pass --temp_location with a folder that all workers mount, or one on gs://."
        )
    return storage.locate(given)


@contextlib.contextmanager
def _working_folder(engine: Engine, scratch: str) -> Iterator[str]:
    folder = storage.unique(temp_location(engine, scratch) or scratch, "shardmill")
    try:
        yield folder
    finally:
        storage.remove_tree(folder)


def _in_the_child(rows: Prepared, engine: Engine, levels: int, folder: str) -> Iterator[SavedGraph]:
    from shardmill.beam_pipelines.stages.analyze_job import analyze_and_save

    yield analyze_and_save(rows, engine, levels, folder)
