"""Applies plain functions to a PCollection. Such a function is called a task.

A task is a generator. It takes an element and then its stage's plan, and yields results and
`Event`s. Its return annotation names the results' types; with several, each type is an output of
its own, as in `encoded.Run`. On the local engine a task may run in a worker process, so it shares
nothing with the driver but its arguments, its results and the scratch folder.
"""

import functools
import operator
import pickle
import typing
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import apache_beam as beam
from apache_beam.metrics import Metrics

from shardmill.beam_pipelines.runners.beam_internals import Stateless
from shardmill.beam_pipelines.runtime import grouping
from shardmill.beam_pipelines.runtime.job import Job
from shardmill.building.tasks.events import Count, Event
from shardmill.records.files.sharing import Shared

Task = Callable[..., Iterable[Any]]
# A pickled `Shared` of a stage's plan, as a PCollection of one element or as a constant.
Plan: TypeAlias = beam.PCollection | bytes
NAMESPACE = "shardmill"


class _RunTask(Stateless):
    """The DoFn that calls a task, tags its results by type, and reports its events.

    `unpack` turns what Beam delivers into the elements that the task is called on.
    """

    def __init__(
        self,
        job: Job,
        task: Task,
        unpack: Callable[[Any], Iterable[Any]] | None,
        tags: Sequence[str],
        in_driver: bool,
        shown: dict[str, Any],
    ) -> None:
        self._job, self._task, self._unpack = job, task, unpack
        self._tags, self._in_driver, self._shown = tags, in_driver, shown
        self._plan: tuple[bytes, Shared[Any]] | None = None

    def display_data(self) -> dict[str, Any]:
        return self._shown

    def start_bundle(self) -> None:
        self._link = self._job.link()

    def process(self, element: Any, *args: Any, plan: bytes | None = None) -> Iterator[Any]:
        if plan and (self._plan is None or self._plan[0] != plan):
            self._plan = plan, pickle.loads(plan)  # Held, so that the next bundle finds it loaded.
        results = self._results(element, self._plan[1] if self._plan else None, args)
        while (result := self._link.attempt(lambda: next(results, None))) is not None:
            if isinstance(result, Event):
                self._tell(result)
            elif (tag := type(result).__name__) in self._tags:
                yield beam.pvalue.TaggedOutput(tag, result)
            else:
                yield result

    def _results(
        self, delivered: Any, plan: Shared[Any] | None, args: tuple[Any, ...]
    ) -> Iterator[Any]:
        pool = None if self._in_driver else self._link.pool
        for element in self._unpack(delivered) if self._unpack else [delivered]:
            call = self._task, element, plan, args
            yield from pool.call(self._tell, _call, *call) if pool else _call(*call)

    def _tell(self, event: Event) -> None:
        if isinstance(event, Count):
            Metrics.counter(NAMESPACE, event.counter).inc(event.amount)
        self._link.tell(event)


def _call(task: Task, element: Any, plan: Shared[Any] | None, args: Sequence[Any]) -> Any:
    return task(element, *([plan.value] if plan else []), *args)


@functools.cache
def result_types(task: Task) -> tuple[Any, ...]:
    """The types that a task's annotation says it yields, less the events."""
    (yielded,) = typing.get_args(typing.get_type_hints(task)["return"])
    return tuple(
        kind for kind in typing.get_args(yielded) or [yielded] if kind not in typing.get_args(Event)
    )


def label_of(task: Callable[..., Any]) -> str:
    return task.__name__.strip("_").title().replace("_", "")


class ForEach(beam.PTransform):
    """Runs a task on each element, on the worker that made the element.

    Args:
      args: Constants, which the task gets after the plan.
      plan: The stage's plan, as `Deal` gives it. A PCollection becomes a side input.
      in_driver: On the local engine the task runs in the driver's thread, since its input costs
        more to send to a worker process than to work on.
      shown: Display data. On Dataflow, Beam keeps only that of DoFns.
    """

    def __init__(
        self,
        job: Job,
        task: Task,
        *args: Any,
        plan: Plan | None = None,
        in_driver: bool = False,
        shown: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(label_of(task))
        self._job, self._task, self._args = job, task, args
        self._plan, self._in_driver, self._shown = plan, in_driver, shown or {}

    def expand(self, elements: Any) -> Any:
        return self._run(elements, None)

    def _run(self, delivered: Any, unpack: Callable[[Any], Iterable[Any]] | None) -> Any:
        first, *others = result_types(self._task) or [Any]
        tags = [kind.__name__ for kind in others]
        is_side = isinstance(self._plan, beam.PCollection)
        plan = beam.pvalue.AsSingleton(self._plan) if is_side else self._plan
        run = _RunTask(self._job, self._task, unpack, tags, self._in_driver, self._shown)
        pardo = beam.ParDo(run, *self._args, plan=plan).with_output_types(first)
        if not tags:
            return delivered | "Run" >> pardo
        outputs = delivered | "Run" >> pardo.with_outputs(*tags, main=first.__name__)
        for kind in others:
            outputs[kind.__name__].element_type = kind
        return outputs


class InParallel(ForEach):
    """Spreads the elements over all workers, and runs a task on each."""

    def expand(self, elements: Any) -> Any:
        if self._job.is_alone:
            return self._run(elements, None)
        groups = grouping.grouped([(elements, grouping.Send(self._job, None))])
        return self._run(groups, grouping.received)


class PerKey(ForEach):
    """Runs a task on each list of the elements, of one collection or several, that share a key.

    `key` names the attributes that they share, and `order` the one that sorts the list. So the
    list is the same on every runner.
    """

    def __init__(
        self, job: Job, task: Task, *args: Any, key: str | Sequence[str], order: str, **options: Any
    ) -> None:
        super().__init__(job, task, *args, **options)
        self._key, self._order = [key] if isinstance(key, str) else key, order

    def expand(self, given: Any) -> Any:
        collections = given if isinstance(given, tuple) else [given]
        key = operator.attrgetter(*self._key)
        groups = grouping.grouped([(c, grouping.Send(self._job, key)) for c in collections])
        return self._run(groups, functools.partial(_in_order, self._order))


def _in_order(order: str, group: grouping.Group) -> list[list[Any]]:
    return [sorted(grouping.received(group), key=operator.attrgetter(order))]
