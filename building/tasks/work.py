"""What tasks hand to the stage that runs them."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

from shardmill.building.tasks.events import Began
from shardmill.records.files.payloads import Payload

# How many consecutive parts merge in one place. Fitted floats depend on it in their last bits.
_GROUP_PARTS = 256


@dataclass(frozen=True)
class Skip:
    """The state of a build that has nothing left to do. Every stage hands it on as it is."""

    outcome: Any


@dataclass(frozen=True)
class Work:
    """What a stage is to do. `state` is handed to `Conclude`, and `plan` to every task."""

    state: Any
    plan: Any = None
    items: Iterable[Any] = ()
    began: Began | None = None


@dataclass(frozen=True)
class Part:
    """A share of what is known about `subject`, from the unit or bucket with this `number`."""

    subject: Any
    number: int
    payload: Payload

    @property
    def group(self) -> int:
        return self.number // _GROUP_PARTS
