"""The real Keras, JAX, PyTorch and Grain, each in a process of its own."""

import json
from pathlib import Path

import pytest

from tests.building import without_tensorflows_log
from tests.reader.samples import ids, numbered

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples" / "frameworks"


@pytest.fixture(scope="module")
def spirals(tmp_path_factory):
    from examples.frameworks import make_spirals

    directory = str(tmp_path_factory.mktemp("spirals"))
    make_spirals.main(directory)
    return directory


@pytest.mark.slow
@pytest.mark.parametrize("framework", ["keras", "jax", "torch"])
def test_an_example_learns_the_spirals_and_prints_no_noise(spirals, python, needs, framework):
    needs(framework)
    done = python(EXAMPLES / f"train_{framework}.py", spirals)
    assert float(done.stdout.split()[-1]) > 0.95
    assert (without_tensorflows_log(done.stderr) if framework == "keras" else done.stderr) == ""


@pytest.mark.slow
def test_pytorch_ranks_and_loader_workers_read_each_row_once(tmp_path, python, needs):
    needs("torch")
    dataset = numbered(tmp_path / "eight", 8, shards=[5, 3])
    python(HERE / "torch_ranks.py", dataset.directory, tmp_path)
    ranks = [json.loads((tmp_path / f"{rank}.json").read_text()) for rank in range(2)]
    for epoch in range(2):
        assert sorted(row for rank in ranks for row in rank["epochs"][epoch]) == list(range(8))
    for number, rank in enumerate(ranks):
        assert rank["length"] == 4
        assert rank["epochs"][0] != rank["epochs"][1]
        assert rank["in order"] == ids(dataset.batches(batch_size=3, shard=(number, 2)))
        assert rank["resumed"] == rank["unbroken"][5:]
        assert rank["lengths"] == [[1, 1], [4, 4]]
        assert rank["sampled"] == list(range(number, 8, 2))
        assert "set_epoch" in rank["warning"]
        assert "before torch.distributed was initialised" in rank["early"]
        assert not rank["imported tensorflow"]


@pytest.mark.slow
def test_rows_are_a_grain_source_that_checkpoints(tmp_path, python, needs):
    needs("grain")
    script = """
import sys, grain, shardmill
def rows():
    return shardmill.open(sys.argv[1]).rows()
def loader():
    sampler = grain.samplers.IndexSampler(20, shuffle=True, seed=1, num_epochs=1)
    return iter(grain.DataLoader(data_source=rows(), sampler=sampler))
batches = grain.MapDataset.source(rows()).shuffle(seed=0).batch(8)
assert sorted(row for batch in batches for row in batch["id"]) == list(range(20))
first, second = loader(), loader()
next(first)
second.set_state(first.get_state())
assert list(first) == list(second)
print([len(batch["id"]) for batch in batches])
"""
    assert python("-c", script, numbered(tmp_path / "d", 20).directory).stdout == "[8, 8, 4]\n"
