"""Rows that Python has to parse one by one, as tables."""

import decimal
import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from shardmill.schemas.columns.python_rows import MIXED_LIST, tables_of
from shardmill.schemas.faults import Fault
from shardmill.sources.format import Needs
from shardmill.sources.spooling import Tables

T = TypeVar("T")
AS_TEXT_OR_DROPPED = "declare it as string under `features`, or name it in `drop`"


def parsed_rows(
    items: Iterable[T],
    parse: Callable[[T], Mapping[Any, Any]],
    fix: str,
    needs: Needs | None = None,
) -> tuple[Tables, list[Fault]]:
    """Parses each item to a row, and returns the rows as tables, with the faults.

    An item for which `parse` raises ValueError is a fault, with the error as its reason. With
    `needs`, a column that no tensor holds is no fault if it is unused or declared as text.
    """
    rows, positions, faults = [], [], []
    for at, item in enumerate(items):
        try:
            rows.append(parse(item))
            positions.append(at)
        except ValueError as error:
            faults.append(Fault(at, None, str(error), fix))
    tables, more = tables_of(rows)
    mended: set[tuple[int, str | None]] = set()
    while needs and (odd := [f for f in more if (f.row, f.column) not in mended]):
        mended |= {(fault.row, fault.column) for fault in odd}
        changes = [(f, change) for f in odd if (change := stand_in(f.column or "", needs))]
        for fault, change in changes:
            rows[fault.row] = with_feature_changed(rows[fault.row], fault.column or "", change)
        tables, more = tables_of(rows) if changes else (tables, more)
    for fault in more:
        is_mixed = needs and fault.reason == MIXED_LIST
        own = f"{AS_TEXT_OR_DROPPED}, or {fault.fix}" if is_mixed else fault.fix
        faults.append(replace(fault, row=positions[fault.row], fix=own))
    return [(table, np.array(positions)[at]) for table, at in tables], faults


def stand_in(name: str, needs: Needs) -> Callable[[Any], Any] | None:
    """A function that makes a feature's values storable, where no tensor holds them as they are.

    It gives None for an unused feature, and text for one declared as text. Any other feature has no
    such function.
    """
    if any(f"{name}/".startswith(f"{unused}/") for unused in needs.unused):
        return lambda _: None
    return as_text if name in needs.texts else None


def as_text(value: Any) -> Any:
    """Converts a value to text, or a list to a list of text. Objects become JSON.

    Nested lists stay lists down to the first level at which some entry is not a list.
    """
    if not isinstance(value, list):
        return spelled(value)
    are_lists = all(isinstance(entry, list | None) for entry in value)
    return list(map(as_text if are_lists else spelled, value))


def with_feature_changed(value: Any, name: str, change: Callable[[Any], Any]) -> Any:
    """A row, or a part of one, with `change` applied to whatever lies at a feature's name."""
    if isinstance(value, list):
        return [with_feature_changed(entry, name, change) for entry in value]
    if not isinstance(value, Mapping):
        return value
    changed = dict(value)
    for key, member in value.items():
        if key == name:
            changed[key] = change(member)
        elif name.startswith(f"{key}/"):
            changed[key] = with_feature_changed(member, name.removeprefix(f"{key}/"), change)
    return changed


def spelled(value: Any) -> str | None:
    """Any value as a single string: JSON for a list, dict or bool. None stays None."""
    if isinstance(value, list | dict | bool):
        return json.dumps(value, ensure_ascii=False, default=str)
    if isinstance(value, decimal.Decimal):
        return re.sub(r"(\.\d*?[1-9])0+$|\.0*$", r"\1", f"{value:f}")
    return None if value is None else str(value)
