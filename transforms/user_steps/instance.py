"""An instance of a user's step class, which each process makes for itself."""

import contextlib
import functools
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from shardmill.graphs.lean_imports import BESIDE_TENSORFLOW, lean
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.records.files.sealing import Seal
from shardmill.records.files.sharing import Shared
from shardmill.schemas.errors import UsageError, listed
from shardmill.schemas.spec.connections import masked
from shardmill.transforms.user_steps.base import Step, fields_of
from shardmill.user_code.code import UserCode


@dataclass(frozen=True, eq=False)
class StepInstance:
    """A user's step as it is sent to workers: its code, and its arguments from the spec.

    `code` gives a class, or in a dict spec perhaps an instance. The instance is made on first use
    in each process. `seal` is for its summaries, which pass through the scratch folder.
    """

    code: Shared[UserCode]
    arguments: Shared[Any]
    seal: Seal = field(default_factory=Seal)

    def __reduce__(self) -> tuple[Any, ...]:
        return StepInstance, (self.code, self.arguments, self.seal)

    @property
    def where(self) -> str:
        return self.code.value.where

    @functools.cached_property
    def step(self) -> Step:
        with lean(BESIDE_TENSORFLOW):
            tensorflow()  # Imported here, since the user's own import would be slower, and noisy.
        found, arguments = self.code.value.load(), self.arguments.value
        if isinstance(found, Step) and arguments is None:
            return found
        if not (isinstance(found, type) and issubclass(found, Step)):
            raise UsageError(
                f"{self.where}: a step of your own must be a subclass of shardmill.extend.Step. "
                "For a plain Python function, use `map`."
            )
        with self.blamed():
            fields = fields_of(found)
        if not isinstance(arguments, dict | None) and len(fields) != 1:
            raise UsageError(
                f"{self.where}: `{found.__name__}` takes "
                + (f"a map with the keys {listed(fields)}." if fields else "no arguments.")
            )
        if not isinstance(arguments, dict | None):
            arguments = dict.fromkeys(fields, arguments)
        with self.blamed():
            return found(**{str(name): value for name, value in (arguments or {}).items()})

    @functools.cached_property
    def traces(self) -> dict[Any, Any]:
        """This process's cache of the step's traced graphs, by input feature and summary."""
        return {}

    def defines(self, method: str) -> bool:
        return getattr(type(self.step), method) is not getattr(Step, method)

    @contextlib.contextmanager
    def blamed(self) -> Iterator[None]:
        """A block that runs the user's code. An error in it is raised with the user's line."""
        try:
            with self.code.value.importable():
                yield
        except UsageError as error:
            reason = masked(str(error), self.code.value.hidden)
            raise UsageError(f"{self.where}: {reason}") from None
        except (Exception, SystemExit) as error:
            raise self.code.value.failure(error) from None
