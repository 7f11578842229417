"""Reads the spec's `transforms` into chains of steps."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from shardmill.schemas.errors import UsageError, listed, quoted, suggestion
from shardmill.schemas.spec.file import SpecFile, explain
from shardmill.schemas.spec.model import Names, Section, Spec, as_list
from shardmill.transforms.step import Step, StepError
from shardmill.transforms.steps import SPELLINGS, STEPS
from shardmill.transforms.user_steps.adapter import UserStep
from shardmill.user_code.references import CodeFinder, is_reference

_Inputs = Annotated[Names, Field(min_length=1)]


class _Transform(Section):
    """How one output feature is made."""

    source: Annotated[_Inputs | None, Field(alias="from")] = None
    from_transformed: _Inputs | None = None
    compute: Any = None
    steps: Annotated[list[Any], BeforeValidator(as_list)] = Field(default_factory=list)

    @classmethod
    def expand(cls, data: Any) -> Any:
        long_form = isinstance(data, dict) and data.keys() & cls.spec_keys()
        return data if long_form else {"steps": data}

    @model_validator(mode="after")
    def _one_kind_of_input(self) -> Self:
        if self.source and self.from_transformed:
            raise ValueError(
                "give `from` or `from_transformed`, not both. `from_transformed` also takes "
                "features that have no transform."
            )
        return self


@dataclass(frozen=True)
class Chain:
    """One entry of the spec's `transforms`: the steps that make the feature `name` from `inputs`.

    Attributes:
      upstream: The inputs that are other chains' results, and not raw features.
      sources: Every raw feature that the chain reads, itself or through other chains.
      teachers: The entries whose results its steps are `taught_by`.
      fitted_on: The raw features that fitting it needs besides its `sources`.
      where: Its place in the spec, for error messages.
    """

    name: str
    inputs: tuple[str, ...]
    upstream: tuple[str, ...]
    sources: tuple[str, ...]
    steps: tuple[Step, ...]
    is_label: bool
    where: str
    teachers: tuple[str, ...] = ()
    fitted_on: tuple[str, ...] = ()

    @property
    def files(self) -> tuple[str, ...]:
        """The paths of the files that the steps' arguments name."""
        return tuple(path for step in self.steps for path in step.files)


def read_chains(finder: CodeFinder) -> tuple[Chain, ...]:
    """The spec's chains, in its order. Raises UsageError if one depends on its own result."""
    chains = {name: _chain(name, finder) for name in finder.spec_file.spec.transforms}
    found = []
    for chain in chains.values():
        sources = _sources(chain, chains, (), is_fitting=False)
        more = (n for n in _sources(chain, chains, (), is_fitting=True) if n not in sources)
        found.append(replace(chain, sources=sources, fitted_on=tuple(more)))
    _check_transform_fn(found, finder.spec_file)
    return tuple(found)


def step_names(entry: Any) -> list[str]:
    """The steps of a valid entry of `transforms`, if they work on one raw feature; else none."""
    transform = _Transform.model_validate(entry or [])
    if transform.from_transformed or transform.compute is not None:
        return []
    return _names_of(transform)


def is_hashed(name: str, transforms: Mapping[str, Any]) -> bool:
    """Whether a valid spec's feature has been through a step that hashes, in any entry."""
    transform = _Transform.model_validate(transforms.get(name) or [])
    hashes = any(STEPS[step].hashes for step in _names_of(transform) if step in STEPS)
    return hashes or any(is_hashed(n, transforms) for n in transform.from_transformed or ())


def _check_transform_fn(chains: Sequence[Chain], spec_file: SpecFile) -> None:
    """Raises UsageError if the spec leaves out the SavedModel, and has what only that can hold."""
    spec = spec_file.spec
    names = [step.name for chain in chains for step in chain.steps if step.needs_tensorflow()]
    names += ["preprocessing_fn"] if spec.preprocessing_fn else []
    if names and not spec.output.transform_fn:
        raise spec_file.error(
            ("output", "transform_fn"),
            f"`{names[0]}` runs only in TensorFlow, so it is stored in the `transform_fn`. "
            f"Remove `transform_fn: false`, or do without `{names[0]}`.",
        )


def _names_of(transform: _Transform) -> list[str]:
    names = (next(iter(step)) if isinstance(step, dict) else step for step in transform.steps)
    return [SPELLINGS.get(name) or name for name in names]


def _chain(name: str, finder: CodeFinder) -> Chain:
    spec, where = finder.spec_file.spec, finder.spec_file.where("transforms", name)
    try:
        transform = _Transform.model_validate(spec.transforms[name])
    except ValidationError as error:
        raise UsageError(f"{where}: {explain(error)[1]}") from None
    first = [] if transform.compute is None else [{"compute": transform.compute}]
    steps = tuple(_step(entry, where, finder) for entry in [*first, *(transform.steps or ())])
    given = transform.source or transform.from_transformed
    for step in steps if given else steps[1:]:
        if step.inputs:
            raise UsageError(
                f"{where}: `{step.name}` names its own raw features. Put it first, with no `from` "
                "or `from_transformed`."
            )
    if taught := next((step.name for step in steps if step.taught_by), None):
        _check_unleaked(taught, spec, where)
    inputs = tuple(given or (steps and steps[0].inputs) or [name])
    if any(step.follows for step in steps):
        steps, inputs = _following(name, steps, inputs, transform, finder)
    elif len(inputs) > 1 and not (steps and steps[0].combines):
        combining = " or ".join(f"`{n}`" for n, s in STEPS.items() if s.combines and n != "compute")
        raise UsageError(
            f"{where}: it reads {len(inputs)} features, so its first step must be {combining}. "
            "To transform them first, give each an entry and use `from_transformed`."
        )
    upstream = tuple(n for n in transform.from_transformed or () if n in spec.transforms)
    teachers = tuple(s.taught_by for s in steps if s.taught_by and s.taught_by in spec.transforms)
    return Chain(name, inputs, upstream, (), steps, name in spec.label, where, teachers)


def _following(
    name: str,
    steps: tuple[Step, ...],
    inputs: tuple[str, ...],
    transform: _Transform,
    finder: CodeFinder,
) -> tuple[tuple[Step, ...], tuple[str, ...]]:
    """The steps and inputs of a chain whose first step `follows` another entry.

    Such a step, as for an image's boxes or mask, gets the other entry's raw feature as a second
    input, and is told that entry's first step.
    """
    spec_file, (first, *rest) = finder.spec_file, steps
    where = spec_file.where("transforms", name)
    if late := [step for step in rest if step.follows]:
        raise UsageError(f"{where}: `{late[0].name}` works on raw values, so put it first.")
    if transform.from_transformed or inputs[1:]:
        raise UsageError(f"{where}: `{first.name}` takes one raw feature. Name it in `from`.")
    entry = spec_file.spec.transforms.get(followed := str(first.follows), [])
    try:
        theirs = _Transform.model_validate(entry)
        step = _step(theirs.steps[0], where, finder) if theirs.steps else None
        first = first.after(None if theirs.from_transformed else step)
    except ValidationError as error:
        raise UsageError(
            f"{spec_file.where('transforms', followed)}: {explain(error)[1]}"
        ) from None
    except StepError as error:
        raise UsageError(f"{where}: `{first.name}` {error}") from None
    return (first, *rest), (*inputs, *(theirs.source or [followed])[:1])


def _check_unleaked(step: str, spec: Spec, where: str) -> None:
    """Raises UsageError if the spec would let a row see its own target through `step`."""
    if spec.preprocessing_fn:
        raise UsageError(
            f"{where}: a `preprocessing_fn` would let rows see their own target through `{step}`. "
            "Use the two in separate builds, the second with the first as its source."
        )
    if spec.windows or spec.explode:
        raise UsageError(
            f"{where}: the rows that `{'windows' if spec.windows else 'explode'}` makes of one row "
            f"would see their own target in each other through `{step}`. Encode it in a first "
            "build, and make that the source of this one."
        )


def _sources(
    chain: Chain, chains: Mapping[str, Chain], path: tuple[str, ...], *, is_fitting: bool
) -> tuple[str, ...]:
    """The raw features that a chain reads, itself or through other chains.

    With `is_fitting`, they include the targets that its steps are fitted on. `path` has the chains
    that led here, to detect a cycle.
    """
    if chain.name in path:
        raise UsageError(
            f"{chain.where}: `{'target' if is_fitting else 'from_transformed'}` goes in a circle: "
            f"{listed([*path, chain.name])}. "
            "Give the result a new name, or read raw values with `from`."
        )
    found: list[str] = []
    named = [(name, name in chain.upstream) for name in chain.inputs]
    if is_fitting:
        named += [(s.taught_by, s.taught_by in chain.teachers) for s in chain.steps if s.taught_by]
    for name, is_made in named:
        if is_made:
            found += _sources(chains[name], chains, (*path, chain.name), is_fitting=is_fitting)
        else:
            found.append(name)
    return tuple(dict.fromkeys(found))


def _step(entry: Any, where: str, finder: CodeFinder) -> Step:
    if isinstance(entry, dict) and len(entry) == 1:
        ((name, arguments),) = entry.items()
    elif isinstance(entry, str) or is_reference(entry):
        name, arguments = entry, None
    else:
        raise UsageError(
            f"{where}: {quoted(entry)} is not a step. Write a list of steps, each a name or one "
            "name with its arguments: `[{impute: 0}, z_score]`."
        )
    if is_reference(name):
        return UserStep.named(name, arguments, where, finder)
    kind = STEPS.get(SPELLINGS.get(name) or name)
    if kind is None:
        near = suggestion(name, STEPS)
        raise UsageError(
            f"{where}: there is no step {quoted(name)}. {near if near.startswith('Did') else ''}"
            f"\nThe steps are {', '.join(STEPS)}; and `FILE.py:NAME` is one of your own."
        )
    if arguments not in (None, {}) and not kind.model_fields:
        raise UsageError(f"{where}: `{name}` takes no arguments. Write just its name.")
    try:
        return kind.model_validate(arguments).completed(finder.spec_file)
    except ValidationError as error:
        location, message = explain(error)
        keys = ".".join([name, *(str(key) for key in location[:1] if key in kind.model_fields)])
        raise UsageError(f"{where}: in `{keys}`, {message}") from None
    except StepError as error:
        raise UsageError(f"{where}: `{name}` {error}") from None
