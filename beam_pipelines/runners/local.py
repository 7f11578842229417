"""The options of the local engine, which is Beam's own Python runner in the driver's process."""

from collections.abc import Sequence

from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions

from shardmill.reader.cores import usable_cores

NAMES = {"direct", "switchingdirect", "fnapi"}


def workers(args: Sequence[str], asked: int | None) -> int:
    if not asked and any(arg.startswith("--direct_num_workers") for arg in args):
        asked = PipelineOptions(list(args)).view_as(DirectOptions).direct_num_workers
    return asked or usable_cores()


def has_own_processes(args: Sequence[str]) -> bool:
    """Whether Beam is told to start interpreters for its workers, which otherwise are threads."""
    mode = args and PipelineOptions(list(args)).view_as(DirectOptions).direct_running_mode
    return mode == "multi_processing"
