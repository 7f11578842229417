"""The best script that we can write for clicks: Polars, `tfx_bsl`'s encoder, and zlib at level 1.

It uses all cores, and holds all rows in memory. It shuffles, but makes no split, takes no
statistics and saves no transform graph.

    python -m benchmarks.polars_script CSV OUTPUT
"""

import os
import struct
import sys
import zlib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import polars as pl
import pyarrow as pa
from crc32c import crc32c
from tfx_bsl.coders.example_coder import RecordBatchToExamplesEncoder

from benchmarks.clicks import INTEGERS, LABEL, TOKENS

_BATCH = 8192


def masked(sums: list[int]) -> list[int]:
    own = np.array(sums, np.uint32)
    return list((((own >> 15) | (own << 17)) + np.uint32(0xA282EAD8)).tolist())


def write(table: pa.Table, path: Path) -> None:
    encoder, packer = RecordBatchToExamplesEncoder(), zlib.compressobj(1, wbits=31)
    heads: dict[int, bytes] = {}
    with path.open("wb") as file:
        for batch in table.to_batches(_BATCH):
            offsets = pa.array(np.arange(len(batch) + 1))
            lists = [pa.LargeListArray.from_arrays(offsets, own) for own in batch.columns]
            records = encoder.encode(pa.record_batch(lists, batch.schema.names))
            for size in set(map(len, records)) - heads.keys():
                head = struct.pack("<Q", size)
                heads[size] = head + struct.pack("<I", *masked([crc32c(head)]))
            parts = [b""] * (3 * len(records))
            parts[0::3], parts[1::3] = [heads[len(own)] for own in records], records
            parts[2::3] = map(struct.Struct("<I").pack, masked(list(map(crc32c, records))))
            file.write(packer.compress(b"".join(parts)))
        file.write(packer.flush())


def main(csv: str, output: Path) -> None:
    types = dict.fromkeys([LABEL, *INTEGERS], pl.Int64) | dict.fromkeys(TOKENS, pl.String)
    rows = pl.read_csv(csv, schema=types).with_columns(
        pl.col(INTEGERS).fill_null(0).log1p(), pl.col(TOKENS).fill_null("")
    )
    counts = pl.collect_all(
        rows.lazy().group_by(name).len().filter(pl.col(name) != "").sort("len", descending=True)
        for name in TOKENS
    )
    words = {name: own[name] for name, own in zip(TOKENS, counts, strict=True)}
    scaled = [(pl.col(n) - rows[n].mean()) / rows[n].std(ddof=0) for n in INTEGERS]
    ids = [
        pl.col(name)
        .cast(pl.Enum(own), strict=False)
        .to_physical()
        .cast(pl.Int64)
        .fill_null(len(own))
        for name, own in words.items()
    ]
    rows = rows.select(LABEL, *(own.cast(pl.Float32) for own in scaled), *ids)
    train = rows.sample(fraction=1, shuffle=True, seed=0)
    output.mkdir()
    for name, own in words.items():
        (output / name).write_text("\n".join(own))
    cores = os.cpu_count() or 1
    shards = {
        f"train-{n}.gz": own for n, own in enumerate(train.iter_slices(-(-len(train) // cores)))
    }
    with ThreadPoolExecutor(cores) as threads:
        list(threads.map(lambda name: write(shards[name].to_arrow(), output / name), shards))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
