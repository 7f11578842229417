"""Two real ranks under Accelerate, which report what each way of preparing a loader gave them."""

import json
import os
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, DataLoaderConfiguration
from torch.utils.data import DataLoader

import shardmill
from shardmill.torch import StreamingDataset


def run(rank, directory, output):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    os.environ.update(GLOO_SOCKET_IFNAME="lo", MASTER_ADDR="127.0.0.1", OMP_NUM_THREADS="1")
    torch.distributed.init_process_group("gloo", f"file://{output}/meet", rank=rank, world_size=2)

    def read(options, loader_options=None, *, asks_length=False, **configuration):
        accelerator = Accelerator(
            cpu=True, dataloader_config=DataLoaderConfiguration(**configuration)
        )
        stream = StreamingDataset(directory, **options)
        loader = DataLoader(stream, **{"batch_size": None} | (loader_options or {}))
        if asks_length:
            len(loader)
        try:
            loader = accelerator.prepare(loader)
            return {"length": len(loader), "batches": [batch["id"].tolist() for batch in loader]}
        except shardmill.ShardmillError as error:
            return str(error)

    four = {"batch_size": 4}
    found = {
        "default": read(four),
        "workers": read(four | {"shuffle": True}, {"num_workers": 3}),
        "stateful": read(four, use_stateful_dataloader=True),
        "undispatched": read({}, four, dispatch_batches=False),
        "advised": read(four | {"shard": (0, 1)}, asks_length=True),
        "sharded": read(four | {"shard": (rank, 2)}),
        "global": read({"global_batch_size": 8}),
        "measured": read(four, asks_length=True),
    }
    Path(output, f"{rank}.json").write_text(json.dumps(found))
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    torch.multiprocessing.start_processes(run, tuple(sys.argv[1:]), 2, start_method="fork")
