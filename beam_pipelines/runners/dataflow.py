"""What Dataflow needs of a build, checked before its job is launched."""

import contextlib
import logging
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import apache_beam as beam
from apache_beam.options.pipeline_options import (
    GoogleCloudOptions,
    PipelineOptions,
    SetupOptions,
    WorkerOptions,
)

from shardmill.graphs.lean_imports import owns_process
from shardmill.records.files import storage
from shardmill.schemas.errors import UsageError
from shardmill.sources.format import Note

_LOCATIONS = ("temp_location", "staging_location")
# Given a location that it takes for invalid, Beam makes a bucket of its own.
_LOCATION = re.compile(r"gs://[a-z0-9][-\w.]+[a-z0-9](/.*)?")
_BEAMS_IMAGE = re.compile(r"beam_python(\d+\.\d+)_sdk:(\d+\.\d+\.\d+)$")


def check(options: PipelineOptions, output: str, inputs: Iterable[str]) -> None:
    """Raises if Dataflow's options are incomplete, or its workers couldn't reach a path."""
    cloud = options.view_as(GoogleCloudOptions)
    if lacking := [f"--{name}" for name in ("project", "region") if not getattr(cloud, name)]:
        raise UsageError(
            f"Dataflow needs {' and '.join(lacking)}, as in "
            "`--runner=DataflowRunner --project=my-project --region=europe-west1`."
        )
    paths = [output, *inputs]
    if path := next((path for path in paths if not storage.is_remote(path)), None):
        raise UsageError(
            f"{storage.shown(path)} is on this machine, which Dataflow's workers can't reach. "
            "Put the source and the output on gs://."
        )
    for name in _LOCATIONS:
        if (location := getattr(cloud, name)) and not _LOCATION.fullmatch(location):
            raise UsageError(
                f"--{name} must be on gs:// for Dataflow, as in gs://my-bucket/temp. "
                "Change it, or leave it out."
            )
    if not cloud.temp_location and not output.startswith("gs://"):
        raise UsageError("Dataflow keeps its own files on gs://. Pass --temp_location=gs://....")
    image = options.view_as(WorkerOptions).sdk_container_image
    is_set_up = image or options.view_as(SetupOptions).setup_file
    if not is_set_up and (path := next((p for p in paths if p.startswith("s3://")), None)):
        raise UsageError(
            f"{path}: Dataflow's workers have no credentials for S3. Use gs://, or pass "
            "--sdk_container_image with an image that has them."
        )
    own = f"{sys.version_info.major}.{sys.version_info.minor}", beam.__version__
    if (named := _BEAMS_IMAGE.search(image or "")) and named.groups() != own:
        raise UsageError(
            f"--sdk_container_image has Python {named[1]} and Beam {named[2]}, but this machine "
            f"has {own[0]} and {own[1]}. They must be the same."
        )


def defaults(options: PipelineOptions, scratch: str) -> dict[str, Any]:
    """The `temp_location` and `staging_location` to launch the job with.

    Without a temporary folder Beam would make a bucket of its own. It takes a bare bucket for no
    folder, so such a URL gets a slash.
    """
    cloud = options.view_as(GoogleCloudOptions)
    given = {name: url for name in _LOCATIONS if (url := getattr(cloud, name))}
    return {"temp_location": storage.join(scratch, "dataflow")} | {
        name: url if "/" in url.removeprefix("gs://") else f"{url}/" for name, url in given.items()
    }


class _NoteHandler(logging.Handler):
    def __init__(self, tell: Callable[[Note], None]) -> None:
        super().__init__(logging.WARNING)
        self._tell = tell

    def emit(self, record: logging.LogRecord) -> None:
        text = re.sub(r"^.*?JOB_MESSAGE_\w+: ", "", record.getMessage(), count=1)
        lines = text.strip().splitlines() or [""]
        # A traceback has its cause in the last line.
        self._tell(Note(f"Dataflow: {lines[-1] if 'Traceback' in text else ' '.join(lines)}", True))


@contextlib.contextmanager
def warnings_told(tell: Callable[[Note], None]) -> Iterator[None]:
    """Passes the Dataflow service's warnings to `tell` during the block.

    They arrive in Beam's log, which the command otherwise silences.
    """
    if not owns_process():
        yield
        return
    logger, handler = logging.getLogger("apache_beam.runners.dataflow"), _NoteHandler(tell)
    logger.setLevel(logging.WARNING)
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)


def announcement(options: PipelineOptions, job_id: str) -> str:
    cloud = options.view_as(GoogleCloudOptions)
    page = f"https://console.cloud.google.com/dataflow/jobs/{cloud.region}/{job_id}"
    return f"Dataflow job {job_id}: {page}?project={cloud.project}"
