import gzip
import itertools
import shutil

import numpy as np
import pytest
import tensorflow as tf

import shardmill
from shardmill import ShardmillError
from shardmill.beam_pipelines import adopt as adopting
from shardmill.beam_pipelines.runners.progress import Reporter
from tests.building import column, manifest_of, rows_of, types_of
from tests.forked import run

pytestmark = pytest.mark.filterwarnings("ignore::shardmill.ShardmillWarning")
FOLDERS = {
    "taxi": {"train": 2478},
    "penguin": {"train": 234, "eval": 100},
    "sequence": {"train": 4500},
    "cifar10": {"train": 128},
}


def adopt(paths, output, schema=None):
    return shardmill.Dataset(
        adopting.adopt([str(path) for path in paths], output, schema, None, Reporter())
    )


def records_of(dataset, split="train"):
    files = dataset.files(split)
    return tf.data.TFRecordDataset(files, "GZIP" if files[0].endswith(".gz") else "")


def lists(batch):
    return {name: nested(tensor) for name, tensor in batch.items()}


def nested(tensor):
    """As `RaggedTensor.to_list`, which runs several operations for each row."""
    if not isinstance(tensor, tf.RaggedTensor):
        return tensor.numpy().tolist()
    values, splits = nested(tensor.values), tensor.row_splits.numpy()
    return [values[start:stop] for start, stop in itertools.pairwise(splits)]


@pytest.mark.parametrize(
    "name", [n if n == "penguin" else pytest.param(n, marks=pytest.mark.slow) for n in FOLDERS]
)
def test_real_files_are_adopted_and_built_alike_and_match_protobufs_reading(
    tmp_path, data, name, monkeypatch
):
    monkeypatch.setattr(adopting, "_BLOCK_BYTES", 40_000)
    folder = data / "tfrecord" / name
    adopted, built = (
        adopt(sorted(folder.glob("*.gz")) if name == "taxi" else [folder], tmp_path / "adopted"),
        shardmill.build(folder, tmp_path / "built"),
    )
    assert adopted.splits == built.splits == FOLDERS[name]
    assert all(path.startswith(str(folder)) for path in adopted.files())
    assert types_of(adopted) == types_of(built)
    rows = rows_of(adopted)
    assert rows == rows_of(built)
    for row, record in zip(rows, records_of(adopted).as_numpy_iterator(), strict=True):
        message = tf.train.SequenceExample.FromString(record)
        for key, feature in message.context.feature.items():
            kind = feature.WhichOneof("kind")
            found = row[key] if isinstance(row[key], list | None) else [row[key]]
            found = found and [v.encode() if isinstance(v, str) else v for v in found]
            assert found == (kind and list(getattr(feature, kind).value))
        for key, steps in message.feature_lists.feature_list.items():
            assert np.ravel(row[key]).tolist() == [
                v.decode() for f in steps.feature for v in f.bytes_list.value
            ]
    loaded = adopted.load(batch_size=100)
    assert len(loaded) == -(-FOLDERS[name]["train"] // 100)
    parsed = records_of(adopted).batch(100).map(adopted.parse)
    np.testing.assert_equal(lists(next(iter(parsed))), lists(next(iter(loaded))))
    assert sum(
        len(next(iter(lists(batch).values())))
        for batch in adopted.load(batch_size=500, shuffle=True)
    ) == len(rows)
    assert shardmill.open(tmp_path / "adopted").rows()[len(rows) - 1].keys() == rows[-1].keys()


def test_what_the_records_hold_overrides_the_schemas_claims(tmp_path, data):
    folder = data / "tfrecord" / "taxi"
    dataset = adopt(sorted(folder.glob("*.gz")), tmp_path, str(folder / "schema.pbtxt"))
    assert types_of(dataset)["company"] == "string?"
    assert (
        column(dataset, "company").count(None)
        == manifest_of(dataset)["splits"]["train"]["missing"]["company"]
        > 0
    )


def test_a_set_of_shards_must_be_whole_unless_its_files_are_chosen(tmp_path):
    for number in range(2):
        write_examples(tmp_path / f"a-{number}-of-2", [{"n": [number]}])
    assert adopt([tmp_path / "a-1-*"], tmp_path / "chosen").splits == {"train": 1}
    (tmp_path / "a-0-of-2").unlink()
    with pytest.raises(shardmill.ShardmillError, match="announce 2 shards, but there are 1"):
        adopt([tmp_path / "a-*"], tmp_path / "out")


def write_examples(path, rows):
    with tf.io.TFRecordWriter(str(path), "GZIP") as writer:
        for row in rows:
            example = tf.train.Example()
            for key, values in row.items():
                example.features.feature[key].int64_list.value.extend(values)
            writer.write(example.SerializeToString())


def test_the_command_takes_named_splits_and_a_schema_gives_shapes(tmp_path):
    write_examples(
        tmp_path / "a.gz",
        [{"m": [1, 2, 3, 4], "ids": [1], "y": [0]}, {"m": [5, 6, 7, 8], "ids": [], "y": [1]}],
    )
    write_examples(tmp_path / "b.gz", [{"m": [0, 0, 0, 0], "ids": [2, 3]}])
    (tmp_path / "s.txt").write_text(
        'feature { name: "m" type: INT shape { dim { size: 2 } dim { size: 2 } } }'
    )
    done = run(
        "adopt", "train=a.gz", "test=b.gz", "--output", "out", "--schema", "s.txt", cwd=tmp_path
    )
    assert done.status == 0, done.err
    dataset = shardmill.open(tmp_path / "out")
    assert rows_of(dataset, "test") == [{"ids": [2, 3], "m": [[0, 0], [0, 0]]}]
    parsed = dataset.parse(next(iter(records_of(dataset).batch(2))))
    assert lists(parsed) == {
        "ids": [[1], []],
        "m": [[[1, 2], [3, 4]], [[5, 6], [7, 8]]],
        "y": [0, 1],
    }


def test_damaged_files_are_refused_before_and_named_after_adoption(tmp_path):
    write_examples(tmp_path / "a.gz", [{"n": [n]} for n in range(50)])
    plain = gzip.decompress((tmp_path / "a.gz").read_bytes())
    (tmp_path / "cut.tfrecord").write_bytes(plain[:-3])
    with pytest.raises(ShardmillError, match="cut.tfrecord: record 50 is cut short"):
        adopt([tmp_path / "cut.tfrecord"], tmp_path / "out")
    dataset = adopt([tmp_path / "a.gz"], tmp_path / "out")
    shutil.copy(tmp_path / "cut.tfrecord", tmp_path / "a.gz")
    with pytest.raises(ShardmillError, match="a.gz is damaged"):
        list(dataset.rows())
