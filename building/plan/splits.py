"""Which splits a build must end up with, and the rule that divides `train` among them."""

from collections.abc import Iterable, Sequence

from shardmill.building.inputs.context import BuildContext
from shardmill.rows.splitting import SplitRule
from shardmill.rows.units import Unit
from shardmill.schemas import nests
from shardmill.schemas.errors import listed, quoted, suggestion
from shardmill.schemas.features import RowSchema
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.model import TRAIN, Spec
from shardmill.transforms.program import Folds, Program


def named_splits(context: BuildContext) -> list[str]:
    """The splits that the spec and the source name. Raises if they contradict each other."""
    spec_file, spec = context.spec_file, context.spec
    # In an append, a split of the source may have no new file.
    old = spec.source.path if context.previous.is_append and spec.source else ()
    sources = list(dict.fromkeys([*old, *(file.split for file in context.inputs.files)]))
    made = spec.splits.names if spec.splits else [TRAIN]
    if spec.splits and TRAIN not in sources:
        raise spec_file.error(
            ("splits",), f"this divides `train`, but the source has only {listed(sources)}."
        )
    if spec.windows and spec.splits and spec.splits.ratios:
        keeps_series = spec.splits.key or spec.windows.entity
        if spec.splits.stratify or not keeps_series:
            raise spec_file.error(
                ("splits",),
                "this would scatter neighbouring rows over the splits, and leave no windows. "
                "Split by `time`, or by `ratios` of the series that `windows.entity` names.",
            )
    if spec.group and spec.splits and spec.splits.stratify:
        raise spec_file.error(
            ("splits", "stratify"),
            "this would scatter each group's rows over the splits. Leave it out, and `ratios` "
            "divides whole groups.",
        )
    if both := [name for name in made if name in sources and name != TRAIN]:
        message = f"{quoted(both[0])} already has files of its own. Leave it out here."
        raise spec_file.error(("splits",), message)
    names = [name for source in sources for name in (made if source == TRAIN else [source])]
    if not made:
        return names
    if len({name.casefold() for name in names}) < len(names):
        raise spec_file.error(
            (), f"the splits {listed(names)} must differ in more than letter case."
        )
    if (spec.transforms or spec.preprocessing_fn) and not spec.fitted_from and TRAIN not in names:
        raise spec_file.error(
            ("transforms",), f"these are fitted on `train`, but the splits are {listed(names)}."
        )
    for name in spec.output.shuffle if isinstance(spec.output.shuffle, list) else ():
        if name not in names:
            raise spec_file.error(
                ("output", "shuffle"),
                f"there is no split {quoted(name)}. {suggestion(name, names)}",
            )
    if not context.previous.is_append:
        check_sampled_splits(context, names)
    return names


def sampled_splits(context: BuildContext) -> list[str] | None:
    """The splits that `sample` thins, or None for all.

    A `where` changes the rates of what it tests, so by default it leaves all but `train` whole. An
    append thins those that the dataset's old rows were thinned in.
    """
    sample, previous = context.spec.sample, context.previous
    if sample is None or sample.splits or not sample.where:
        return sample.splits if sample else None
    if previous.is_append and previous.current:
        before: list[str] | None = previous.current.manifest.origin.get("sampled_splits")
        return before
    return [TRAIN]


def check_sampled_splits(context: BuildContext, names: Sequence[str]) -> None:
    if wrong := [name for name in sampled_splits(context) or () if name not in names]:
        message = f"there is no split {quoted(wrong[0])}. {suggestion(wrong[0], names)}"
        if context.spec.sample and not context.spec.sample.splits:
            message = f"there is no `train` to sample. Name some of {listed(names)} here."
        raise context.spec_file.error(("sample", "splits"), message)


def splits_after_operations(named: list[str], units: Sequence[Unit]) -> list[str]:
    """The splits that only the data names, `train` first, and then the `named` ones."""
    unnamed = {unit.split for unit in units} - set(named)
    return [*sorted(unnamed, key=lambda name: (name != TRAIN, name)), *named]


def split_rule(schema: RowSchema, source: RowSchema, spec_file: SpecFile) -> SplitRule:
    """The rule that divides `train` by a hash, with the features that it hashes.

    `schema` has the rows' features now, and `source` those before any join or map.
    """
    spec = spec_file.spec
    if spec.splits is None:
        return SplitRule({})
    if spec.splits.key:
        key = schema.resolve(spec.splits.key, spec_file.where("splits", "key"))
    elif spec.windows and spec.windows.entity:
        key = schema.resolve(spec.windows.entity, spec_file.where("windows", "entity"))
    elif spec.group:
        key = schema.resolve(spec.group.by, spec_file.where("group", "by"))
    else:
        key = row_key(schema, source, spec, spec.drop)
    return SplitRule(spec.splits.ratios, tuple(key))


def folds_of(program: Program, source: RowSchema, spec_file: SpecFile) -> Folds:
    """What chooses a row's fold: the splits' `key`, or else what tells rows apart.

    Targets and labels are left out. A fold that depended on them would give them away.
    """
    spec, raw, chains = spec_file.spec, program.raw, program.by_name
    named = spec.splits.key if spec.splits else None
    targets = [step.taught_by for chain in program.chains for step in chain.steps if step.taught_by]
    hidden = {
        own
        for name in (*targets, *spec.label)
        for own in (chains[name].sources if name in chains else _under([name], raw))
    }
    if key := tuple(name for name in _under(named or (), raw) if name not in hidden):
        return Folds(key, is_named=True)
    whole = row_key(raw, source, spec, spec.drop)
    return Folds(tuple(n for n in whole if n in raw and n not in hidden), is_named=False)


def _under(names: Iterable[str], within: RowSchema) -> list[str]:
    return [leaf for name in names for leaf in nests.leaves(nests.find(within.structure, name))]


def row_key(schema: RowSchema, source: RowSchema, spec: Spec, drop: Sequence[str]) -> list[str]:
    """The features that tell rows apart: those of `source` that aren't in `drop`.

    A dropped column may be all that tells rows apart, if a map makes something of it. So it counts
    if a map names it. If a map names no features, its results count in the column's place.
    """
    read = _under((name for entry in spec.map for name in entry.features or ()), source)
    dropped = set(_under(drop, source)) - set(read)
    key = [name for name in source.names if name not in dropped] or source.names
    own = [n for n in schema.names if not any(n in each.features for each in spec.history)]
    if spec.map:  # It may have replaced a feature by a group, or a group by a feature.
        key = _under(key, schema) or own
    if dropped and not all(entry.features for entry in spec.map):
        key = [name for name in own if name not in _under(drop, schema)] or key
    return key
