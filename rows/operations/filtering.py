"""`filter`: keeps the rows for which an expression, or a user's function, is true."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardmill.reader.row_values import natural_rows
from shardmill.records.files.sharing import Shared
from shardmill.rows.operations.tracked_rows import TrackedRows, features_of
from shardmill.schemas import nests
from shardmill.schemas.columns.parts import take_apart
from shardmill.schemas.errors import UsageError
from shardmill.schemas.faults import Fault
from shardmill.schemas.features import RowSchema
from shardmill.schemas.language.expression import Expression
from shardmill.user_code.code import UserCode
from shardmill.user_code.references import CodeFinder


@dataclass(frozen=True)
class RowFunction:
    """A user's filter, which gets rows as `Dataset.rows` gives them. Raising rejects the row."""

    code: Shared[UserCode]

    @functools.cached_property
    def function(self) -> Callable[..., Any]:
        function: Callable[..., Any] = self.code.value.load_callable()
        return function

    def __reduce__(self) -> tuple[Any, ...]:
        return RowFunction, (self.code,)

    def apply(self, rows: TrackedRows, schema: RowSchema) -> None:
        table = features_of(rows.table)
        structure = schema.select(table.column_names).structure
        columns = {
            n: natural_rows(schema[n], take_apart(schema[n], table[n])) for n in table.column_names
        }
        function, kept, faults = self.function, [], []
        for at, values in enumerate(zip(*columns.values(), strict=True)):
            try:
                kept.append(
                    bool(function(nests.pack(structure, dict(zip(columns, values, strict=True)))))
                )
            except (Exception, SystemExit) as error:
                reason = f"the filter function raised {type(error).__name__}: {error}"
                faults.append(Fault(at, None, reason, "make the function handle such rows"))
        rows.reject(faults)
        rows.keep(np.array(kept, bool), "filter")


Filter = Expression | RowFunction


def is_function(entry: Any) -> bool:
    """Whether an entry of the spec's `filter` is a function, or names one."""
    return not isinstance(entry, str) or bool(re.fullmatch(r"(.+\.py|[\w.]+):\w+", entry))


def filters_of(finder: CodeFinder) -> tuple[Filter, ...]:
    spec_file = finder.spec_file
    found: list[Filter] = []
    for at, entry in enumerate(spec_file.spec.filter):
        where = spec_file.where("filter", at)
        if isinstance(entry, str) and re.fullmatch(r"[\w./-]+\.py", entry):
            raise UsageError(f"{where}: name the function too, as in `{entry}:keep`.")
        if isinstance(entry, str) and not is_function(entry):
            found.append(Expression(entry, where))
        else:
            # A filter sees the calling program's modules as that has set them up.
            code = replace(finder.find(entry, where, "filter function"), is_isolated=False)
            found.append(RowFunction(code.shared(portable=finder.portable)))
    return tuple(found)


def apply_filter(filter_: Filter, rows: TrackedRows, schema: RowSchema) -> None:
    if isinstance(filter_, Expression):
        rows.keep(filter_.evaluate(rows.table, schema), "filter")
    else:
        with filter_.code.value.importable():
            filter_.apply(rows, schema)
