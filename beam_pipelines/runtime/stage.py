"""The shape that every stage of a build has.

A stage takes a PCollection of one element, the build's state so far, and gives the next state.
`Deal` turns the state into a plan and items of work. Tasks work on the items, with the plan as a
side input. `Conclude` merges what they found, and makes the next state.
"""

import pickle
import secrets
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import apache_beam as beam
import pyarrow as pa

from shardmill.beam_pipelines.runtime import grouping
from shardmill.beam_pipelines.runtime.driver import Driver
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.beam_pipelines.runtime.tasks import ForEach, Plan, Task, label_of, result_types
from shardmill.building.tasks.events import Event
from shardmill.building.tasks.work import Skip, Work
from shardmill.records.files import storage
from shardmill.records.files.payloads import Payload, read_payloads, save_payloads
from shardmill.records.files.sealing import Seal
from shardmill.records.files.sharing import Shared

_SUBTOTALS = 256


class Stage(beam.PTransform):
    """A PTransform from one state of a build to the next."""

    # Whether its tasks may run TensorFlow, which local worker processes then import first.
    uses_tensorflow: ClassVar[bool] = False

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job


class DriverStage(Stage):
    """A stage that a driver runs itself, between jobs. `expand` is for a graph without one."""

    def run(self, state: Any, driver: Driver) -> Any:
        raise NotImplementedError


class Dealt(NamedTuple):
    """A `Work` in the graph. `state` has one element, and `plan` is for the tasks."""

    state: beam.PCollection
    plan: Plan
    items: beam.PCollection


@dataclass(frozen=True)
class _State:
    value: Any


@dataclass(frozen=True)
class _Subtotal:
    sealed: Payload
    seal: Seal


class Deal(beam.PTransform):
    """Calls `decide(state, *args)`, and gives the `Work` that it returns as PCollections.

    Flink 1 plans a job by walking every path through its graph. Each side input that comes from
    the stage before adds paths, and the stages' paths multiply. So on a cluster the plan waits in
    the scratch folder, and tasks get its address, which is known when the build starts. They read
    it when they have an item, and by then it is there.
    """

    def __init__(self, job: Job, decide: Callable[..., Work], *args: Any) -> None:
        super().__init__(label_of(decide))
        self._job, self._decide, self._args = job, decide, args

    def expand(self, state: Any) -> Any:
        """Gives a `Dealt`. As an annotation, Beam would warn that it is no PCollection."""
        job, name = self._job, f"plan.{secrets.token_hex(8)}"
        plan = _known_at_start(job, name)
        arguments = self._decide, self._args, plan and name, job.seal
        deal = ForEach(job, _deal, *arguments, in_driver=True)
        dealt = state | deal
        return Dealt(dealt["_State"], plan or dealt["bytes"], dealt["object"])


def _known_at_start(job: Job, name: str = "") -> Plan | None:
    """A plan that needs no side input from an earlier stage; None on the local engine.

    Its value is the scratch folder's path, or with a `name` the content of that file there.
    """
    if job.start:
        return job.start | ForEach(job, _in_scratch_of, name, job.seal)
    return _in_scratch(job.scratch, name, job.seal) if job.scratch and not job.is_local else None


def _in_scratch_of(state: Any, name: str, seal: Seal) -> Iterator[bytes]:
    state = state.value if isinstance(state, _State) else state
    scratch, name = ("", "") if isinstance(state, Skip) else (state.scratch, name)
    yield _in_scratch(scratch, name, seal)


def _in_scratch(scratch: str, name: str, seal: Seal) -> bytes:
    return pickle.dumps(Shared.at(storage.join(scratch, name), seal) if name else Shared(scratch))


def _deal(
    state: Any, decide: Callable[..., Work], args: tuple[Any, ...], name: str | None, seal: Seal
) -> Iterator[object | _State | bytes | Event]:
    work = Work(state) if isinstance(state, Skip) else decide(state, *args)
    yield _State(work.state)
    if not name:
        yield pickle.dumps(Shared(work.plan))
    elif work.items:
        Shared(work.plan).save(storage.join(work.state.scratch, name), work.state.scratch, seal)
    if work.began:
        yield work.began
    yield from work.items


class Decide(ForEach):
    """Runs the task `decide(state)`, for a next state that needs no pass over the rows."""

    def __init__(self, job: Job, decide: Task) -> None:
        super().__init__(job, _decide, decide, in_driver=True)
        self.label, self._decide = label_of(decide), decide

    def expand(self, state: Any) -> Any:
        return _typed_as_state(self._run(state, None), self._decide)


def _decide(state: Any, decide: Task) -> Iterator[Any]:
    yield from [state] if isinstance(state, Skip) else decide(state)


def _typed_as_state(made: beam.PCollection, task: Task) -> beam.PCollection:
    made.element_type = beam.typehints.Union[tuple({*result_types(task), Skip})]
    return made


class Conclude(ForEach):
    """Takes `(dealt.state, *parts)`, and runs the task `finish(state, total, *args)` once.

    `total` is an empty `kind` that has absorbed every element of the `parts`, which may be none.
    In a large job on a cluster they are first merged into subtotals, which wait in the state's
    `scratch` folder. Flink would otherwise make one record of them all.
    """

    def __init__(self, job: Job, finish: Task, kind: type[grouping.Mergeable], *args: Any) -> None:
        super().__init__(job, _conclude, finish, kind, args, in_driver=True)
        self.label, self._finish, self._kind = label_of(finish), finish, kind

    def expand(self, given: Any) -> Any:
        state, *parts = given
        job = self._job
        to_the_end = grouping.Send(job, grouping.to_one_key)
        if job.is_local or job.levels == 1:
            senders = [(part, grouping.SendTotal(job)) for part in parts]
        else:
            spread = [(part, grouping.SendTotal(job, _SUBTOTALS)) for part in parts]
            scratch = _known_at_start(job) or state | ForEach(job, _in_scratch_of, "", job.seal)
            subtotals = grouping.grouped(spread, "Spread") | ForEach(
                job, _save_subtotal, self._kind, plan=scratch
            )
            senders = [(subtotals, to_the_end)]
        groups = grouping.grouped([(state, to_the_end), *senders])
        return _typed_as_state(self._run(groups, None), self._finish)


def _save_subtotal(
    group: grouping.Group, scratch: str, kind: type[grouping.Mergeable]
) -> Iterator[_Subtotal]:
    total = kind()
    for part in grouping.received(group):
        total.absorb(part)
    seal = Seal()
    yield _Subtotal(save_payloads([pa.py_buffer(seal.dumps(total))], scratch)[0], seal)


def _conclude(
    group: grouping.Group, finish: Task, kind: type[grouping.Mergeable], args: tuple[Any, ...]
) -> Iterator[Any]:
    total, states, subtotals = kind(), [], []
    for element in grouping.received(group):
        if isinstance(element, _State):
            states.append(element.value)
        elif isinstance(element, _Subtotal):
            subtotals.append(element)
        else:
            total.absorb(element)
    contents = read_payloads(subtotal.sealed for subtotal in subtotals)
    for subtotal, sealed in zip(subtotals, contents, strict=True):
        total.absorb(subtotal.seal.loads(sealed))
    (state,) = states
    yield from [state] if isinstance(state, Skip) else finish(state, total, *args)
