"""Batches of features as the values of a plan, and the steps that stay in TensorFlow."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from shardmill.graphs.description import FOLD_HASH
from shardmill.graphs.plan import Builder, Value
from shardmill.graphs.values import Tensor, Tensors, dtypes_of
from shardmill.schemas.dtypes import BOOL
from shardmill.schemas.features import Feature

Refusal = tuple[str, str]


@dataclass(frozen=True)
class Kernel:
    """A step as TensorFlow operations.

    Attributes:
      resources: The tables that a saved graph must keep for it.
      refusals: Each (reason, fix) for which it may refuse a row.
    """

    apply: Callable[..., Tensors]
    resources: tuple[Any, ...] = ()
    refusals: Sequence[Refusal] = ()


def batch_input(g: Builder, prefix: str, feature: Feature) -> Tensors:
    """A batch of a feature, from the plan's inputs whose names begin with `prefix`."""
    flat = {name: g.input(name, dtype) for name, dtype in dtypes_of(feature).flat(prefix).items()}
    return Tensors.from_flat(flat, prefix, feature)


def opaque(
    g: Builder,
    kernel: Kernel,
    batches: Sequence[Tensors],
    features: Sequence[Feature],
    result: Feature,
) -> Tensors:
    """Adds one operation that runs a kernel on batches of `features`, and gives `result`."""
    operands = _flat(batches)
    names, dtypes = list(operands), dtypes_of(result).flat("")

    def function(*tensors: Tensor) -> list[Tensor]:
        flat = dict(zip(names, tensors, strict=True))
        made = kernel.apply(
            *(Tensors.from_flat(flat, f"in{at}", f) for at, f in enumerate(features))
        )
        assert made.faults.keys() == set(kernel.refusals)
        parts = replace(made, valid={n: made.is_valid(n) for n in result.nullable}).flat("")
        return [*(parts[name] for name in dtypes), *(made.faults[why] for why in kernel.refusals)]

    given = [*dtypes.values(), *(BOOL for _ in kernel.refusals)]
    values = g.several(
        "opaque", given, *operands.values(), function=function, resources=kernel.resources
    )
    batch = Tensors.from_flat(dict(zip(dtypes, values, strict=False)), "", result)
    batch = replace(batch, faults=batches[0].faults)
    for why, rows in zip(kernel.refusals, values[len(dtypes) :], strict=True):
        batch = batch.refusing_rows(rows, *why)
    return batch


class Lowered:
    """A function from batches of `features` to a batch of `result`, as a plan on a backend."""

    def __init__(
        self,
        lower: Callable[[Builder, list[Tensors]], Tensors],
        features: Sequence[Feature],
        result: Feature,
        backend: Any,
    ) -> None:
        g = Builder()
        made = lower(g, [batch_input(g, f"in{at}", f) for at, f in enumerate(features)])
        self._result, self._faults = (
            result,
            {f"fault{at}": why for at, why in enumerate(made.faults)},
        )
        outputs: dict[str, Value] = dict(zip(self._faults, made.faults.values(), strict=True))
        self._run = backend.function(g.plan(made.flat("out") | outputs))

    def __call__(self, *batches: Tensors, fold_hashes: Tensor | None = None) -> Tensors:
        flat = self._run(_flat(batches) | {FOLD_HASH: fold_hashes})
        faults = {why: flat[name] for name, why in self._faults.items()}
        return replace(Tensors.from_flat(flat, "out", self._result), faults=faults)


def _flat(batches: Sequence[Tensors]) -> dict[str, Any]:
    return {k: v for at, batch in enumerate(batches) for k, v in batch.flat(f"in{at}").items()}
