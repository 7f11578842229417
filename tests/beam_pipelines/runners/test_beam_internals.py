"""What Shardmill assumes of Beam's private parts. After an upgrade, these say what broke."""

import logging
import multiprocessing
import socket
import subprocess
import sys
import threading
import types

import apache_beam as beam
import pytest
from apache_beam.internal import pickler
from apache_beam.internal.cloudpickle import cloudpickle
from apache_beam.io.filesystems import FileSystems
from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions
from apache_beam.transforms import userstate
from apache_beam.utils import thread_pool_executor

from shardmill.beam_pipelines.runners import beam_internals

MET = threading.Barrier(3)


def meet(group):
    MET.wait(60)


def test_the_workers_are_threads_that_run_at_once_and_open_no_port_and_log_nothing(
    monkeypatch, caplog
):
    monkeypatch.setattr("grpc.server", None)
    monkeypatch.setattr(socket.socket, "bind", None)
    with caplog.at_level(logging.WARNING), beam_internals.in_process_pipeline([], 3) as pipeline:
        keyed = pipeline | beam.Impulse() | beam.FlatMap(lambda _: [(n, n) for n in range(3)])
        _ = keyed | beam.GroupByKey() | beam.Map(meet)
    assert not MET.broken
    assert not caplog.records


def test_a_view_of_the_options_is_made_once():
    options = beam_internals.in_process_pipeline(["--job_name=a"], 2).options
    assert options.view_as(DirectOptions) is options.view_as(DirectOptions)
    assert options.view_as(DirectOptions).direct_num_workers == 2


def test_beam_looks_for_state_only_in_the_methods_that_a_dofn_lists():
    spec = userstate.BagStateSpec("seen", beam.coders.BytesCoder())

    class WithState:
        def process(self, element): ...

        def other(self, state=beam.DoFn.StateParam(spec)): ...  # noqa: B008

    for base, found in ((beam.DoFn, {spec}), (beam_internals.Stateless, set())):
        assert userstate.get_dofn_specs(type("Fn", (WithState, base), {})())[0] == found


def test_a_pardo_keeps_the_types_that_it_is_given():
    class Annotated(beam_internals.Stateless):
        def process(self, element: int) -> list[int]: ...

    begin = beam_internals.in_process_pipeline([], 1) | beam.Impulse()
    assert (begin | beam.ParDo(Annotated()).with_output_types(str)).element_type is str


def use_the_pool():
    beam_internals.forget_dead_threads()
    assert thread_pool_executor.shared_unbounded_instance().submit(int).result(30) == 0


def test_a_forked_process_can_use_the_pool_of_threads():
    use_the_pool()
    (child := multiprocessing.get_context("fork").Process(target=use_the_pool)).start()
    child.join()
    assert child.exitcode == 0


def test_the_parser_knows_the_flags_of_every_runner():
    parser, flags = beam_internals.flag_parser()
    assert {"--runner", "--flink_master", "--region", "--dry_run"} <= set(flags)
    given, unknown = parser.parse_known_args(["--runner=X", "--run=Y"])
    assert (given.runner, unknown) == ("X", ["--run=Y"])


def test_a_module_that_is_pickled_by_value_need_not_be_there_to_be_loaded(monkeypatch):
    module = types.ModuleType("only_here")
    exec("def answer():\n    return 42", vars(module))
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, module.__name__, module)
        beam_internals.pickle_by_value(module)
        pickled = pickler.dumps(module.answer)
        cloudpickle.unregister_pickle_by_value(module)
    assert pickler.loads(pickled)() == 42


def test_the_settings_that_a_pipeline_overwrites_come_back_after_the_last_block():
    users = beam.Pipeline("FnApiRunner", PipelineOptions(["--update_compatibility_version=2.50.0"]))

    def settings():
        registry = beam.coders.typecoders.registry
        return FileSystems._pipeline_options, registry.update_compatibility_version

    try:
        with beam_internals.settings_kept():
            with beam_internals.settings_kept():
                beam_internals.in_process_pipeline([], 1)
            assert settings()[0] is not users.options and settings()[1] is None
        assert settings() == (users.options, "2.50.0")
    finally:
        beam.Pipeline("FnApiRunner")


@pytest.mark.slow
def test_a_pipeline_sets_up_the_root_logger_unless_settings_are_kept():
    script = (
        "import logging, apache_beam as beam\n"
        "from shardmill.beam_pipelines.runners.beam_internals import settings_kept\n"
        "with settings_kept(): beam.Pipeline('FnApiRunner')\n"
        "assert not logging.root.handlers\n"
        "beam.Pipeline('FnApiRunner')\n"
        "assert logging.root.handlers\n"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
