"""What `shardmill preview` prints."""

import itertools
from collections.abc import Iterator
from typing import Any

import pyarrow as pa

from shardmill.beam_pipelines.preview import Preview
from shardmill.cli import display
from shardmill.cli.row_display import cell_text, json_value, with_clocks
from shardmill.reader.row_values import natural_rows
from shardmill.schemas.columns.parts import take_apart
from shardmill.schemas.errors import printable
from shardmill.schemas.features import RowSchema

_ROWS_SHOWN = 3
Row = dict[str, Any]


def facts(found: Preview) -> dict[str, Any]:
    return {
        "fitted_on_sample": found.is_fitted,
        "features": display.feature_facts(found.after),
        "features_before": display.feature_facts(found.before),
        "label": found.label,
        "rows": found.ledger.totals,
        "filtered_by": found.ledger.filtered_by,
        "sample": [
            {"split": split, "before": json_value(before), "after": json_value(after)}
            for split, before, after in _rows(found, None)
        ],
    }


def text(found: Preview) -> str:
    names = list(dict.fromkeys([*found.before.names, *found.after.names]))
    table = [["feature", "before", "after", ""]]
    for name in names:
        before, after = found.before.by_name.get(name), found.after.by_name.get(name)
        types = [feature.describe() if feature else "-" for feature in (before, after)]
        table.append(
            [name, *types, ", ".join(display.remarks(after, found.label) if after else [])]
        )
    lines = display.aligned(table)
    rows = itertools.islice(_rows(found, _ROWS_SHOWN), _ROWS_SHOWN)
    for number, (split, *sides) in enumerate(rows, 1):
        cells = [[n, *(cell_text(row[n]) if n in row else "-" for row in sides)] for n in names]
        lines += ["", *display.aligned([[f"row {number} ({split})", "before", "after"], *cells])]
    lines += ["", display.ledger_line(found.ledger, "kept")]
    lines += [f"  {printable(str(reject))}" for reject in found.rejects]
    learned = "The types and the fitted transforms" if found.is_fitted else "The types"
    lines.append(f"{learned} come from these rows alone, so a build's may differ.")
    return "\n".join([*lines, "Nothing was written."])


def _rows(found: Preview, most: int | None) -> Iterator[tuple[str, Row, Row]]:
    for some in found.rows:
        before = _values(found.before, some.before.slice(0, most))
        after = _values(found.after, some.after.slice(0, most))
        for at, split in enumerate(some.splits[:most]):
            yield split, {n: v[at] for n, v in before.items()}, {n: v[at] for n, v in after.items()}


def _values(schema: RowSchema, table: pa.Table) -> dict[str, list[Any]]:
    present = [schema[name] for name in schema.names if name in table.column_names]
    return {
        feature.name: [
            with_clocks(feature.name, value, schema)
            for value in natural_rows(feature, take_apart(feature, table[feature.name]))
        ]
        for feature in present
    }
