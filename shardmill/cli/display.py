"""What the commands print about a dataset."""

from collections.abc import Collection, Sequence
from typing import TYPE_CHECKING, Any

from rich.cells import cell_len

from shardmill.records.files import storage
from shardmill.records.manifest import Ledger, Stored
from shardmill.records.names import REJECTS_FILE
from shardmill.records.versions.partitions import counts_of
from shardmill.schemas.errors import printable
from shardmill.schemas.features import Feature, RowSchema

if TYPE_CHECKING:
    from shardmill.records.versions.gc import Collected


def facts(stored: Stored) -> dict[str, Any]:
    """What `--json` prints."""
    manifest = stored.manifest
    return {
        "directory": stored.directory,
        "build": manifest.build,
        "created": manifest.created,
        "format_version": manifest.format_version,
        "splits": {
            name: {
                "rows": split.rows,
                "shards": len(split.shards),
                "bytes": split.bytes,
                "shuffled": split.shuffled,
                "absent": split.absent,
                "missing": split.missing,
            }
            for name, split in manifest.splits.items()
        },
        "partitions": counts_of(stored),
        "features": feature_facts(manifest.schema),
        "label": manifest.label,
        "rows": manifest.ledger.totals,
        "filtered_by": manifest.ledger.filtered_by,
        "rejects": _rejects(stored),
        "origin": manifest.origin,
    }


def feature_facts(schema: RowSchema) -> dict[str, Any]:
    return {
        feature.name: {
            "dtype": feature.dtype.name,
            "kind": feature.kind,
            "shape": feature.shape,
            "optional": feature.optional,
            "ids": feature.ids,
        }
        for feature in map(schema.__getitem__, schema.names)
    }


def remarks(feature: Feature, label: Collection[str]) -> list[str]:
    ids = [f"{feature.ids:,} ids"] if feature.ids else []
    return ["label", *ids] if feature.name in label else ids


def ledger_line(ledger: Ledger, outcome: str = "written") -> str:
    added = f" + {ledger.added:,} added" if ledger.added else ""
    stages = ", ".join(f"{rows:,} by {stage}" for stage, rows in ledger.filtered_by.items())
    return (
        f"{ledger.read:,} rows read{added} = {ledger.written:,} {outcome} + "
        f"{ledger.rejected:,} rejected + {ledger.filtered:,} filtered"
    ) + (stages and f"\nFiltered: {stages}")


def build_summary(stored: Stored, seconds: float | None) -> str:
    """What `build` prints. `seconds` is None if the dataset was up to date."""
    folder = printable(storage.shown(stored.root))
    verb = "Adopted" if stored.manifest.adopted else "Built"
    title = f"{folder} is up to date: nothing has changed. Use --force to build it again."
    title = title if seconds is None else f"{verb} {folder} in {seconds:.1f} s."
    if seconds is None and stored.manifest.partitioning:
        title = f"{folder} is up to date: nothing has changed."
    return "\n".join([title, *splits(stored), *_ledger(stored)])


def inspection(stored: Stored) -> str:
    manifest, origin = stored.manifest, stored.manifest.origin
    features = [["feature", "type", "missing", ""]]
    for feature in map(manifest.schema.__getitem__, manifest.schema.names):
        missing = sum(split.missing.get(feature.name, 0) for split in manifest.splits.values())
        said = remarks(feature, manifest.label) + [
            f"not in {n}" for n, split in manifest.splits.items() if feature.name in split.absent
        ]
        shown = f"{missing:,}" if feature.nullable else ""
        features.append([feature.name, feature.describe(), shown, ", ".join(said)])
    sources, count = origin.get("sources", [])[:3], origin.get("source_files", 0)
    more = f" and {count - len(sources):,} more" if count > 3 else ""
    made = [
        f"Build {manifest.build}, by Shardmill {origin.get('shardmill', '?')}"
        + (f" from {origin['spec']}" if origin.get("spec") else "")
        + (", with transforms" if manifest.transform else ""),
        f"Source: {', '.join(sources)}{more}",
        *(f"  {note}" for note in origin.get("notes", [])[:10]),
    ]
    lines = [*splits(stored), *_ledger(stored), "", *aligned(features, right={2}), ""]
    return "\n".join([*lines, *map(printable, made)])


def differences(result: dict[str, Any]) -> str:
    """What `diff` prints, made from the `result` that `diff --json` prints."""
    from shardmill.stats.values import percent

    counts = result["splits"] | ({"(all)": result["rows"]} if len(result["splits"]) > 1 else {})
    totals = [[name, f"{rows['old']:,}", f"{rows['new']:,}"] for name, rows in counts.items()]
    features = [["feature", "type", "distance", "missing", "new values", ""]]
    for name, found in result["features"].items():
        types = dict.fromkeys(kind for kind in (found["old_type"], found["new_type"]) if kind)
        shares = (found["old_missing"], found["new_missing"])
        verdict = "ignored" if found["ignored"] else "drifted" if found["problems"] else ""
        features.append(
            [
                name,
                " -> ".join(types),
                "" if found["distance"] is None else f"{found['distance']:.3f}",
                " -> ".join(map(percent, shares)) if any(shares) else "",
                percent(found["new_share"]) if found["new_share"] else "",
                found["change"] or verdict,
            ]
        )
    problems = [f"  {printable(problem)}" for problem in result["problems"]]
    ending = "Past the limits:" if problems else "Within the limits."
    tables = [*aligned([["split", "old", "new"], *totals], {1, 2}), "", *aligned(features, {2, 4})]
    return "\n".join([*tables, "", ending, *problems])


def collected(result: "Collected") -> str:
    text = (
        f"Removed {result.files:,} files, {size(result.bytes)}."
        if result.files
        else "Nothing to remove."
    )
    spared = f" Spared {result.spared:,} build(s) that are running or were in use too recently."
    tagged = f" Kept {result.tagged:,} tagged build(s)."
    return text + spared * bool(result.spared) + tagged * bool(result.tagged)


def size(count: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if count < 999.95:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1000
    return f"{count:,.1f} TB"


def aligned(rows: Sequence[Sequence[str]], right: Collection[int] = ()) -> list[str]:
    """Lines of a table whose columns line up. The columns in `right` are set flush right."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(cell_len, column)) for column in zip(*cells, strict=True)]

    def padded(at: int, cell: str) -> str:
        gap = " " * (widths[at] - cell_len(cell))
        return gap + cell if at in right else cell + gap

    return ["  ".join(padded(*cell) for cell in enumerate(row)).rstrip() for row in cells]


def splits(stored: Stored) -> list[str]:
    manifest, names = stored.manifest, list(counts_of(stored))
    rows = [["split", "rows", "shards", "size", ""]]
    for name, split in manifest.splits.items():
        order = "shuffled" if split.shuffled else ""
        rows.append([name, f"{split.rows:,}", f"{len(split.shards):,}", size(split.bytes), order])
    lines = aligned(rows, right={1, 2, 3})
    if manifest.partitioning and names:
        span = " to ".join(dict.fromkeys([names[0], names[-1]]))
        lines.append(
            printable(
                f"{len(names):,} partition(s) by {manifest.partitioning.feature.name}: {span}"
            )
        )
    return lines


def _ledger(stored: Stored) -> list[str]:
    path = _rejects(stored)
    return [
        ledger_line(stored.manifest.ledger),
        *([f"The rejected rows are in {printable(storage.shown(path))}."] if path else []),
    ]


def _rejects(stored: Stored) -> str | None:
    return storage.join(stored.directory, REJECTS_FILE) if stored.manifest.ledger.rejected else None
