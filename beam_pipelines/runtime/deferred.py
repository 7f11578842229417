"""Lets a driver run the expression in `wire_build`, in as few jobs as it can."""

from dataclasses import dataclass, replace
from typing import Any

from shardmill.beam_pipelines.runtime.background import Background
from shardmill.beam_pipelines.runtime.driver import Driver
from shardmill.beam_pipelines.runtime.stage import DriverStage, Stage


@dataclass(frozen=True)
class Deferred:
    """Stands for a PCollection of one state: `state`, once the `pending` stages have run on it.

    Stages pile up into one job. It is run when a `DriverStage` needs its result, or when local
    worker processes are about to be replaced by ones that have TensorFlow.
    """

    driver: Driver
    background: Background
    state: Any
    pending: tuple[Stage, ...] = ()

    def __or__(self, stage: Stage) -> "Deferred":
        if isinstance(stage, DriverStage):
            state = self.result()
            self.background.await_import()  # It may fork.
            return replace(self, state=stage.run(state, self.driver), pending=())
        if stage.uses_tensorflow and self.background.awaits_tensorflow:
            state = self.result()
            self.background.share_tensorflow()
            return replace(self, state=state, pending=(stage,))
        return replace(self, pending=(*self.pending, stage))

    def result(self) -> Any:
        return self.driver.apply(self.state, *self.pending) if self.pending else self.state
