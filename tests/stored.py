"""Writes small datasets through `records` alone, for tests that need no Beam job."""

import numpy as np

from shardmill.records import schema_proto
from shardmill.records.example.encode import encode
from shardmill.records.example.layout import layout_of
from shardmill.records.files import storage
from shardmill.records.manifest import Ledger, Manifest, Split
from shardmill.records.shards import assembly
from shardmill.records.shards.framing import frame
from shardmill.records.shards.runs import HeldRecords, write_run
from shardmill.records.versions import publish as publishing
from shardmill.schemas.columns.parts import take_apart


def write_dataset(root, schema, tables, *, shards=1, label=(), shuffled=(), compression="gzip"):
    """Publishes `{split: Arrow table}`. `shards` is a count, or each shard's number of rows."""
    layout = layout_of(schema)
    splits = {}
    with publishing.drafting(str(root)) as draft:
        for name, table in tables.items():
            framed = frame(encode(schema, layout, table))
            run = write_run(0, [HeldRecords(draft.scratch, [framed])], draft.scratch, compression)
            if isinstance(shards, int):
                plans = assembly.plan_shards(name, [run], shards)
            else:
                ends = np.cumsum([0, *shards]).tolist()
                plans = [
                    assembly.ShardPlan(name, i, len(shards), ((run, ends[i], ends[i + 1]),))
                    for i in range(len(shards))
                ]
            written = [assembly.write_shard(plan, draft, compression) for plan in plans]
            absent = tuple(f for f in schema.by_name if f not in table.column_names)
            splits[name] = Split(tuple(written), name in shuffled, absent, _missing(schema, table))
        proto = schema_proto.to_proto(schema, layout)
        storage.write(f"{draft.directory}/schema.pbtxt", schema_proto.to_text(proto))
        rows = sum(split.rows for split in splits.values())
        manifest = Manifest(draft.build, draft.created, schema, splits, Ledger(rows, rows), label)
        return publishing.publish(draft, manifest)


def _missing(schema, table):
    counts = {n: take_apart(schema[n], table[n]).incomplete_rows() for n in table.column_names}
    return {name: count for name, count in counts.items() if count}
