"""The top-level source folders, which setup.py mounts inside the one package `shardmill`."""

MOUNTED = (
    "beam_pipelines", "building", "rows", "sources", "transforms", "reader", "stats", "graphs",
    "user_code", "records", "schemas",
)  # fmt: skip
