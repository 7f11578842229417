"""What a task tells the driver, beside its results. A task yields these like any other output."""

from dataclasses import dataclass
from typing import Any

from shardmill.records.versions.publish import explain_os_error
from shardmill.schemas.errors import ShardmillError
from shardmill.sources.format import Note


@dataclass(frozen=True)
class Began:
    """A pass over the rows has begun. It is to add `rows`, if that is known, to `counter`."""

    title: str
    counter: str
    rows: int | None = None


@dataclass(frozen=True)
class Count:
    """Adds to the Beam counter of this name. Work that is retried counts again."""

    counter: str
    amount: int


@dataclass(frozen=True)
class Ended:
    """The pass that adds to `counter` is over, and went through exactly `rows` rows."""

    counter: str
    rows: int


@dataclass(frozen=True)
class Failed:
    """A mistake that the driver raises as it is, in place of the runner's own error."""

    kind: type[ShardmillError]
    message: str

    @staticmethod
    def of(error: ShardmillError | OSError, folder: str) -> "Failed":
        """The event for an error. Its message names `folder` if an OSError names no file."""
        told = error if isinstance(error, ShardmillError) else explain_os_error(error, folder)
        return Failed(type(told), str(told))

    def error(self) -> ShardmillError:
        return self.kind(self.message)


@dataclass(frozen=True)
class Delivered:
    """The result of a job, for the driver to go on with."""

    value: Any


Event = Began | Count | Ended | Note | Failed | Delivered
