"""Runs a `shardmill.extend.Step` as one of the built-in steps."""

import math
from typing import Any

from pydantic import ConfigDict

from shardmill.graphs.lowering import Kernel
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.values import Tensors
from shardmill.records.files.sharing import Shared
from shardmill.schemas.dtypes import STRING
from shardmill.schemas.errors import UsageError
from shardmill.schemas.features import Feature
from shardmill.transforms.accumulators import Accumulator
from shardmill.transforms.step import Step, StepError, StepInput
from shardmill.transforms.user_steps.entries import Entries
from shardmill.transforms.user_steps.instance import StepInstance
from shardmill.transforms.user_steps.summaries import UserAccumulator, summary_in
from shardmill.transforms.user_steps.tracing import Traced, trace
from shardmill.user_code.references import CodeFinder

# A result this many times the size of its input is made a slice of rows at a time.
_WIDE = 8


class UserStep(Step):
    """A user's step, behind the interface of the built-in steps.

    If the step is fitted, the type of its result is known only once it has its summary.
    """

    model_config = ConfigDict(arbitrary_types_allowed=True)

    instance: StepInstance
    class_name: str
    is_fitted: bool

    @staticmethod
    def named(reference: Any, arguments: Any, where: str, finder: CodeFinder) -> "UserStep":
        """Loads and checks the step that a spec names by `reference`."""
        instance = StepInstance(finder.shared(reference, where, "step"), Shared(arguments))
        name, is_fitted = type(instance.step).__name__, instance.defines("summarize")
        if not instance.defines("apply") or is_fitted != instance.defines("merge"):
            raise UsageError(
                f"{where}: `{name}` must define `apply`, and either both or neither of "
                "`summarize` and `merge`."
            )
        return UserStep(instance=instance, class_name=name, is_fitted=is_fitted)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.class_name

    @property
    def may_be_fitted(self) -> bool:
        return self.is_fitted

    def knows_output(self, step_input: StepInput) -> bool:
        return step_input.summary is not None or not self.is_fitted

    def accumulator(self, step_input: StepInput) -> Accumulator | None:
        feature = step_input.feature
        fitter = UserAccumulator(feature.dtype, self.instance, Entries.of(feature))
        return fitter if self.is_fitted else None

    def _nothing_to_fit(self) -> str:
        return "can't be fitted, since every value in `train` is missing."

    def output(self, step_input: StepInput) -> Feature:
        traced = self._traced(step_input)
        return Entries.of(step_input.feature).result(traced.dtype, traced.shape)

    def expansion(self, step_input: StepInput) -> int:
        size = math.prod(self._traced(step_input).shape)
        return size if size > _WIDE * math.prod(Entries.of(step_input.feature).shape) else 0

    def kernel(self, step_input: StepInput) -> Kernel:
        tf, traced, entries = tensorflow(), self._traced(step_input), Entries.of(step_input.feature)
        broken = f"is not valid UTF-8 after `{self.name}`", 'cut text with `unit="UTF8_CHAR"`'

        def apply(batch: Tensors) -> Tensors:
            try:
                results = traced.function(entries.tensor(batch))
            except StepError as error:
                raise UsageError(f"{self.instance.where}: `{self.name}` {error}") from None
            batch = entries.replaced(batch, results, traced.shape)
            if traced.dtype != STRING:
                return batch
            is_broken = tf.strings.unicode_transcode(batch.values, "UTF-8", "UTF-8") != batch.values
            return batch.refusing(is_broken, *broken)

        return Kernel(apply, refusals=[broken] if traced.dtype == STRING else [])

    def _traced(self, step_input: StepInput) -> Traced:
        """The step's traced `apply`. A process traces it once for each feature and summary."""
        summary = summary_in(step_input.fitted, self.instance) if self.is_fitted else None
        known = self.instance.traces
        key = step_input.feature, step_input.fitted[0][0].as_py() if summary is not None else None
        if key not in known:
            known[key] = trace(self.instance, Entries.of(step_input.feature), summary)
        traced: Traced = known[key]
        return traced
