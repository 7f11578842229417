"""Checks Beam's own options, since Beam ignores those that it doesn't know or can't honour."""

import argparse
import difflib
from collections.abc import Sequence
from typing import NamedTuple

from shardmill.beam_pipelines.runners.beam_internals import flag_parser
from shardmill.schemas.errors import ShardmillError, UsageError, quoted, suggestion

_OWN = ["--output", "--workers", "--var", "--force", "--append", "--json", "--quiet"]
NO_DRY_RUN = "To try a spec without writing anything, use `shardmill preview SPEC`."
# Each of these has a runner save the job for later, and other runners run it all the same.
_SAVING_THE_JOB = ("template_location", "dataflow_job_file", "output_executable_path")


class RunnerOption(NamedTuple):
    """An option that a job server takes, and Beam for Python doesn't know."""

    flag: str
    is_switch: bool
    is_integer: bool


def check_flags(args: Sequence[str], runners_own: Sequence[RunnerOption] | None = None) -> None:
    """Raises for a flag that Beam doesn't know, or that a build can't honour.

    `runners_own` are a job server's options. Until they are given, unknown flags pass if such a
    server may know them.
    """
    if isinstance(args, str):
        raise UsageError('`beam_args` is a list, such as ["--runner=DirectRunner"].')
    if not args:
        return
    parser, flags = flag_parser()
    for own in (own for own in runners_own or () if own.flag not in flags):
        if own.is_switch:
            parser.add_argument(own.flag, action="store_true")
        else:
            parser.add_argument(own.flag, type=int if own.is_integer else str)
        flags.append(own.flag)
    try:
        given, unknown = parser.parse_known_args(list(args))
    except argparse.ArgumentError as error:
        if error.argument_name == "--dry_run":
            raise _dry_run_refused("--dry_run") from None
        raise UsageError(f"Beam's {error}.") from None
    if unknown and not unknown[0].startswith("-"):
        raise UsageError(f"{quoted(unknown[0])} was not expected here. Options begin with `--`.")
    has_server = given.job_endpoint or "flink" in (given.runner or "").lower()
    for flag in (arg.partition("=")[0] for arg in unknown if arg.startswith("-")):
        is_slip = difflib.get_close_matches(flag, [*_OWN, "--dry_run"], cutoff=0.8)
        if is_slip or runners_own is not None or not has_server:
            near = suggestion(flag, [*_OWN, *flags])
            if '"--dry_run"' in near and near.startswith("Did"):
                raise _dry_run_refused(flag)
            advice = near if near.startswith("Did") else "See `shardmill build --help`."
            raise UsageError(f"Neither Shardmill nor Beam has the option {quoted(flag)}. {advice}")
    # Dataflow's runner honours it: it translates the job, and stops there.
    if given.dry_run and "dataflow" not in (given.runner or "").lower():
        raise _dry_run_refused("--dry_run")
    if saving := [name for name in _SAVING_THE_JOB if getattr(given, name, None)]:
        raise UsageError(
            f"--{saving[0]} can't hold a build that this process is to publish. Leave it out, or "
            "save a pipeline of your own that has `BuildDataset` in it."
        )


def options_at(job_endpoint: str, seconds: float) -> list[RunnerOption]:
    """Asks a job server for its runner's options."""
    import grpc
    from apache_beam.portability.api import beam_job_api_pb2 as api
    from apache_beam.portability.api import beam_job_api_pb2_grpc as service

    with grpc.insecure_channel(job_endpoint) as channel:
        try:
            described = service.JobServiceStub(channel).DescribePipelineOptions(
                api.DescribePipelineOptionsRequest(), timeout=seconds, wait_for_ready=True
            )
        except grpc.RpcError as error:
            raise ShardmillError(
                f"The job server at {job_endpoint} doesn't answer. Check that it is running."
            ) from error
    kinds = api.PipelineOptionType
    return [
        RunnerOption(f"--{own.name}", own.type == kinds.BOOLEAN, own.type == kinds.INTEGER)
        for own in described.options
    ]


def _dry_run_refused(flag: str) -> UsageError:
    return UsageError(f"{flag}: a build has no dry run. {NO_DRY_RUN}")
