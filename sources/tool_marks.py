"""The paths that show which tool manages a folder, in a store or in an archive."""

import re
from collections.abc import Iterable

from shardmill.records.names import BUILD_ID, BUILD_MANIFEST
from shardmill.sources.tables.lakes import DELTA_LOG, ICEBERG_METADATA

DATASET = "dataset"
# By format, what messages call its folder.
READABLE = {"delta": "a Delta table", "iceberg": "an Iceberg table", DATASET: "a Shardmill dataset"}
# Marks are the paths in a folder that show its tool. Those of folders end in a slash.
UNREADABLE = {
    ".hoodie/": "a Hudi table",
    "schema/schema-0": "a Paimon table",
    "_versions/": "a Lance dataset",
    "zarr.json": "a Zarr store",
    ".zarray": "a Zarr store",
    ".zgroup": "a Zarr store",
}
SPARK_LOG, SPARK_OUTPUT = "_spark_metadata/", "the output of a Spark stream"
SAVED_STATE, SAVED_DATASET = "state.json", "a saved Hugging Face dataset"
# These tables are listed in a database, so only the names of their files show them.
UNREADABLE_PATHS = {
    re.compile(r"/(delete_)?delta_\d{7}_\d{7}[^/]*/[^/]+$"): "a transactional Hive table",
    re.compile(r"/ducklake-[0-9a-f-]{36}(-delete)?\.parquet$"): "a DuckLake table",
}
_MEMBERS = {
    f"/{DELTA_LOG}/": READABLE["delta"],
    rf"/{ICEBERG_METADATA}/[^/]+\.metadata\.json$": READABLE["iceberg"],
    f"/{BUILD_ID.pattern}/{re.escape(BUILD_MANIFEST)}$": READABLE[DATASET],
    f"/{SPARK_LOG}": SPARK_OUTPUT,
    r"/cache-[0-9a-f]+\w*\.arrow$": SAVED_DATASET,
    **{f"/{re.escape(mark)}": kind for mark, kind in UNREADABLE.items()},
    **{pattern.pattern: kind for pattern, kind in UNREADABLE_PATHS.items()},
}


def managed_among(members: Iterable[str]) -> str | None:
    """What messages call the managed folder that an archive holds, if it holds one."""
    paths = "\n".join(f"/{member}" for member in members)
    kinds = (kind for mark, kind in _MEMBERS.items() if re.search(mark, paths, re.MULTILINE))
    return next(kinds, None)
