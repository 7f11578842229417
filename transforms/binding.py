"""Follows the features' types through the chains, and finds which steps can be fitted next."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace

import pyarrow as pa

from shardmill.reader.vocabularies import growing_file
from shardmill.schemas.convert.fills import physical_values
from shardmill.schemas.errors import UsageError, listed, quoted, suggestion
from shardmill.schemas.features import Feature, RowSchema
from shardmill.transforms.accumulators import Accumulator
from shardmill.transforms.chains import Chain
from shardmill.transforms.step import StepError, StepInput

# Identifies one step: its chain, and its position in that chain.
Site = tuple[Chain, int]
# By chain name, the input of each step, and then one more whose feature is the chain's result.
StepInputs = dict[str, list[StepInput]]


@dataclass(frozen=True)
class FitRequest:
    """A summary that can be computed now, from the values that reach the steps at `sites`."""

    key: str
    sites: tuple[Site, ...]
    accumulator: Accumulator

    @property
    def sources(self) -> set[str]:
        return {name for chain, _ in self.sites for name in chain.sources}


def summary_keys(chains: Sequence[Chain]) -> dict[tuple[str, int], str]:
    """A key for each step's summary, by chain and position. Steps of one `group` share a key."""
    keys: dict[tuple[str, int], str] = {}
    shared: dict[str, str] = {}
    for number, chain in enumerate(chains):
        for position, step in enumerate(chain.steps):
            key = f"{number}-{position}"
            keys[chain.name, position] = shared.setdefault(step.group, key) if step.group else key
    return keys


def bind(
    raw: RowSchema,
    chains: Sequence[Chain],
    summary: Callable[[str], pa.Table | None],
    assets: str | None = None,
) -> StepInputs:
    """Works out the input of every step. `summary` returns a fitted summary by its key, or None.

    `assets` is a folder for the files of a graph that is being saved.
    Raises UsageError for a step that doesn't suit the feature that reaches it.
    """
    by_name, keys = {chain.name: chain for chain in chains}, summary_keys(chains)
    found: StepInputs = {}

    def given(chain: Chain, name: str, made: Collection[str]) -> StepInput:
        if name in made:
            return follow(by_name[name])[-1]
        if name not in raw:
            raise no_column(name, chain, by_name, raw.names)
        return StepInput(raw[name])

    def follow(chain: Chain) -> list[StepInput]:
        if chain.name in found:
            return found[chain.name]
        inputs = [given(chain, name, chain.upstream) for name in chain.inputs]
        feature, facts, step_inputs = inputs[0].feature, inputs[0].facts, []
        others = tuple(step_input.feature for step_input in inputs[1:])
        is_known = all(step_input.is_known for step_input in inputs)
        for position, step in enumerate(chain.steps):
            fitted = summary(key := keys[chain.name, position])
            asset = assets and f"{assets}/{growing_file(key)}"
            step_input = StepInput(feature, chain.is_label, fitted, others, facts, is_known, asset)
            if step.taught_by:
                target = given(chain, step.taught_by, chain.teachers)
                is_known = is_known and target.is_known
                step_input = replace(step_input, target=target.feature, is_known=is_known)
            step_inputs.append(step_input)
            if not (is_known := is_known and step.knows_output(step_input)):
                continue
            try:
                if fitted is not None:
                    step.check_fitted(step_input)
                feature, facts, others = step.output(step_input), step.facts(step_input), ()
            except StepError as error:
                raise UsageError(f"{chain.where}: `{step.name}` {error}") from None
        feature = _with_fill(replace(feature, name=chain.name), inputs[0].feature)
        found[chain.name] = [*step_inputs, StepInput(feature, facts=facts, is_known=is_known)]
        return found[chain.name]

    step_inputs = {chain.name: follow(chain) for chain in chains}
    _check_shared(chains, step_inputs)
    return step_inputs


def next_requests(chains: Sequence[Chain], step_inputs: StepInputs) -> list[FitRequest]:
    """The summaries that depend on no unfitted step. One pass over `train` fits them all."""
    keys = summary_keys(chains)
    waiting: dict[str, list[Site]] = {}
    accumulators: dict[str, Accumulator] = {}
    first: dict[str, int] = {}
    for chain in chains:
        for position, (step, given) in enumerate(
            zip(chain.steps, step_inputs[chain.name], strict=False)
        ):
            key, is_unfitted = keys[chain.name, position], given.summary is None
            if is_unfitted and given.is_known and (accumulator := step.accumulator(given)):
                accumulators[key] = accumulator
            elif given.is_known or not step.may_be_fitted:
                continue
            first.setdefault(chain.name, position)
            waiting.setdefault(key, []).append((chain, position))
    by_name = {chain.name: chain for chain in chains}

    def is_fed(chain: Chain) -> bool:
        before = (*chain.upstream, *chain.teachers)
        return all(name not in first and is_fed(by_name[name]) for name in before)

    ready = [
        FitRequest(key, tuple(sites), accumulators[key])
        for key, sites in waiting.items()
        if all(first[chain.name] == at and is_fed(chain) for chain, at in sites)
    ]
    if waiting and not ready:
        chain, at = next(sites[-1] for sites in waiting.values() if len(sites) > 1)
        raise UsageError(
            f"{chain.where}: the shared vocabulary {quoted(chain.steps[at].group)} would be "
            "fitted on its own ids. Share it only between features that don't depend on it."
        )
    return ready


def fitting_levels(chains: Sequence[Chain]) -> int:
    """The most passes over `train` that fitting can need, whatever the features' types."""
    keys, by_name = summary_keys(chains), {chain.name: chain for chain in chains}
    waits_for: dict[str, set[str]] = {}

    def fitted_in(chain: Chain) -> set[str]:
        before = set().union(*(fitted_in(by_name[n]) for n in (*chain.upstream, *chain.teachers)))
        for position, step in enumerate(chain.steps):
            if step.may_be_fitted:
                waits_for.setdefault(keys[chain.name, position], set()).update(before)
                before.add(keys[chain.name, position])
        return before

    for chain in chains:
        fitted_in(chain)
    levels, done = 0, set[str]()
    while ready := {key for key, earlier in waits_for.items() if earlier <= done} - done:
        levels, done = levels + 1, done | ready
    return levels


def no_column(name: str, chain: Chain, chains: Collection[str], known: Iterable[str]) -> UsageError:
    """The error for a chain that reads a column which the source lacks."""
    known = list(known)
    advice = suggestion(name, known)
    if members := [member for member in known if member.startswith(f"{name}/")]:
        return UsageError(
            f"{chain.where}: {quoted(name)} is a group of features. Name one of {listed(members)}."
        )
    if name in chains and name != chain.name:
        advice = "`from` reads raw values; to read that entry's result, write `from_transformed`."
    return UsageError(f"{chain.where}: the source has no column {quoted(name)}. {advice}")


def _with_fill(feature: Feature, source: Feature) -> Feature:
    """Carries the source's declared fill over to a step's result, if the new dtype holds it."""
    fill, dtype = source.fill, feature.dtype
    # The fill of a date or a decimal is a count of its unit, which means nothing as a number.
    is_number = isinstance(fill, int | float) and source.dtype.is_number
    if feature.fill is not None or not is_number or not dtype.is_number:
        return feature
    if dtype.family != "float" and isinstance(fill, float):
        return feature
    misfit = physical_values([int(fill) if isinstance(fill, bool) else fill], dtype).null_count
    return feature if misfit else replace(feature, fill=fill)


def _check_shared(chains: Sequence[Chain], step_inputs: StepInputs) -> None:
    """Raises UsageError unless the steps that share a vocabulary agree on how to make it."""
    seen: dict[str, tuple[str, list[object]]] = {}
    for chain in chains:
        for step, step_input in zip(chain.steps, step_inputs[chain.name], strict=False):
            if not step.group or not step_input.is_known:
                continue
            traits: list[object] = [
                step.resolved(step_input),
                step_input.feature.dtype,
                step.facts(step_input).padded,
            ]
            other, expected = seen.setdefault(step.group, (chain.name, traits))
            problems = [
                "other arguments. Give both the same step with the same arguments",
                "another dtype. Use `cast` on one of them",
                "another rule for id 0, as only one is a sequence. Give both the same `padding`",
            ]
            for own, theirs, problem in zip(traits, expected, problems, strict=True):
                if own != theirs:
                    raise UsageError(
                        f"{chain.where}: it shares the vocabulary {quoted(step.group)} with "
                        f"{quoted(other)}, which has {problem}."
                    )
