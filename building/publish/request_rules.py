"""Settles how a request's raw values are cleaned, which is as the source's cells were."""

from collections.abc import Collection
from dataclasses import replace

from shardmill.building.plan.states import Prepared
from shardmill.rows.batches import cell_rules
from shardmill.rows.traits import Traits
from shardmill.schemas.convert.casts import CellRules
from shardmill.schemas.features import Feature
from shardmill.sources.format import SourceFile
from shardmill.sources.registry import format_of
from shardmill.sources.text.options import TableOptions


def request_rules(rows: Prepared, traits: Traits, mapped: Collection[str]) -> dict[str, CellRules]:
    """The rules of each raw feature that hasn't the default ones. Maps have made the `mapped`.

    A build that takes over another's transforms takes its rules too, and cleans as it did.
    """
    if fitted := rows.context.previous.fitted:
        rules = fitted.description.rules
        names = dict.fromkeys([*fitted.description.raw.names, *rows.program.raw.names])
    else:
        rules = {name: own for name, own in _source_rules(rows).items() if name not in mapped}
        names = dict.fromkeys(rows.program.raw.names)
    found = {name: traits.applied(name, rules.get(name, CellRules())) for name in names}
    for name in found.keys() & rules.keys() if fitted else ():
        kept = rules[name]
        found[name] = replace(found[name], missing=kept.missing, strip_spaces=kept.strip_spaces)
    return {name: own for name, own in found.items() if own != CellRules()}


def _source_rules(rows: Prepared) -> dict[str, CellRules]:
    """How the source and its side tables spell each raw feature that they give."""
    source, spec, inputs = rows.reader.source, rows.context.spec, rows.context.inputs
    file = inputs.files[0]
    spelled = {c.feature.name: (cell_rules(c, source, file.options), file) for c in source.columns}
    for join, types, files in zip(spec.join, rows.types[1:], inputs.sides, strict=True):
        added = join.added(types.schema.names)
        for column in (column for column in types.columns if column.feature.name in added):
            declared = types.declared[column.feature.name]
            missing = None if declared.missing is None else tuple(declared.missing)
            rules = CellRules(missing, column.decimal, column.dates, declared.encoding)
            spelled[added[column.feature.name]] = rules, files[0]
    for history in spec.history:
        for name, made in history.features.items():
            if made.take == "list" and made.of in spelled:
                spelled[name] = spelled[made.of]
    raw = rows.program.raw
    return {name: _as_cells(raw[name], *own) for name, own in spelled.items() if name in raw}


def _as_cells(feature: Feature, rules: CellRules, file: SourceFile) -> CellRules:
    """Adds what reading a table of text does: it strips spaces, and a blank cell is missing."""
    if not issubclass(format_of(file).options, TableOptions):
        return rules
    is_string = feature.dtype.family == "string"
    if feature.is_scalar and feature.optional and (is_string or rules.missing is not None):
        rules = replace(rules, missing=tuple(dict.fromkeys([*(rules.missing or ()), ""])))
    return replace(rules, strip_spaces=is_string and file.options.own(TableOptions).strip_spaces)
