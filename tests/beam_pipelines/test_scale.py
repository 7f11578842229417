"""Builds with sizes so lowered that a small file takes the paths of a very large one."""

import numpy as np
import pandas as pd
import pytest

from shardmill.rows.exchange import route
from shardmill.rows.operations.joining import SideTable
from shardmill.schemas.columns import sizes
from shardmill.schemas.errors import DataError
from tests.building import build_file, column, rows_of, shard_bytes, stored_of

_random = np.random.default_rng(0)
# The first units have only short numbers, which records pad otherwise than the later ones.
USERS = np.concatenate([_random.integers(0, 40, 200), _random.integers(0, 300, 400)])
FRAME = pd.DataFrame({"time": range(600), "user": USERS, "word": _random.zipf(1.5, 600) % 90})
TABLE = FRAME.assign(word="w" + FRAME.word.astype(str)).to_csv(index=False)
SIDE = pd.DataFrame({"user": range(0, 300, 2), "age": range(150)})


@pytest.fixture(autouse=True)
def small_units(monkeypatch):
    monkeypatch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 300)


@pytest.fixture
def small_parts(monkeypatch):
    monkeypatch.setattr(sizes, "PART_BYTES", 50)


@pytest.mark.slow
def test_the_number_of_levels_changes_no_byte(tmp_path, monkeypatch):
    spec = {
        "deduplicate": ["user", "word"],
        "splits": {"ratios": {"train": 0.8, "test": 0.2}, "stratify": "word"},
        "transforms": {"word": "vocabulary"},
        "output": {"shuffle": True, "shards": 2},
    }
    monkeypatch.setattr(route, "FAN", 10_000)
    direct = build_file(tmp_path, TABLE, workers=1, **spec)
    monkeypatch.setattr(route, "FAN", 2)
    relayed = build_file(tmp_path, TABLE, workers=2, **spec)

    assert shard_bytes(relayed) == shard_bytes(direct)
    assert relayed.vocabulary("word") == direct.vocabulary("word")
    times = column(relayed, "time") + column(relayed, "time", "test")
    assert sorted(times) == FRAME.drop_duplicates(["user", "word"]).time.tolist()


@pytest.mark.slow
def test_a_bucket_that_is_too_large_keeps_its_order(tmp_path, monkeypatch):
    whole = build_file(tmp_path, TABLE, workers=1, output={"shuffle": True})
    monkeypatch.setattr(sizes, "PART_BYTES", 50)
    cut = build_file(tmp_path, TABLE, workers=1, output={"shuffle": True})
    assert rows_of(cut) == rows_of(whole)
    assert column(cut, "time") != sorted(column(cut, "time")) == list(range(600))


@pytest.mark.parametrize("part_bytes", [50, sizes.PART_BYTES], ids=["in parts", "whole"])
@pytest.mark.slow
def test_windows_follow_an_entity_through_all_units(tmp_path, monkeypatch, part_bytes):
    monkeypatch.setattr(sizes, "PART_BYTES", part_bytes)
    frame = FRAME.assign(user=np.where(FRAME.time % 2, FRAME.user, 7))[["time", "user"]]
    windows = {"entity": "user", "time": "time", "length": 3, "stride": 2}
    built = build_file(tmp_path, frame[::-1].to_csv(index=False), workers=1, windows=windows)
    series = frame.groupby("user").time.agg(list)
    expected = [own[at : at + 3] for own in series for at in range(0, len(own) - 2, 2)]
    assert sorted(column(built, "time")) == sorted(expected)


@pytest.mark.parametrize(
    ("part_bytes", "how"), [(50, "left"), (50, "inner"), (sizes.PART_BYTES, "inner")]
)
@pytest.mark.slow
def test_a_join_of_any_size_agrees_with_pandas(tmp_path, monkeypatch, part_bytes, how):
    monkeypatch.setattr(sizes, "PART_BYTES", part_bytes)
    SIDE.to_csv(tmp_path / "side.csv", index=False)
    join = {"path": str(tmp_path / "side.csv"), "key": "user", "how": how}
    built = build_file(tmp_path, TABLE, workers=1, join=join).to_pandas()
    expected = FRAME.merge(SIDE, on="user", how=how).sort_values("time")
    assert built.time.tolist() == expected.time.tolist()
    assert built.age.fillna(-1).tolist() == expected.age.fillna(-1).tolist()


def widest_join(monkeypatch):
    """A list that gets the size of each table that a join makes, and whether its side is large."""
    seen, joined = [], SideTable.joined

    def watched(side, *args):
        for part in joined(side, *args):
            seen.append((part.table.nbytes, side.is_large))
            yield part

    monkeypatch.setattr(SideTable, "joined", watched)
    return seen


@pytest.mark.parametrize("part_bytes", [500, 2000], ids=["large side", "small side"])
@pytest.mark.slow
def test_a_frequent_key_with_a_long_side_row_is_joined_in_parts(tmp_path, monkeypatch, part_bytes):
    monkeypatch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 1 << 20)
    monkeypatch.setattr(sizes, "PART_BYTES", part_bytes)
    notes = [["long" * 500, "x"] if user == 8 else [] for user in SIDE.user]
    SIDE.assign(notes=notes).to_parquet(tmp_path / "notes.parquet")
    SIDE.rename(columns={"age": "rank"})[1:].to_csv(tmp_path / "ranks.csv", index=False)
    frame = FRAME[:120].assign(user=np.where(FRAME.time % 4, 8, FRAME.user)[:120])
    names, seen = ["notes.parquet", "ranks.csv"], widest_join(monkeypatch)
    joins = [{"path": str(tmp_path / name), "key": "user", "how": "inner"} for name in names]
    built = build_file(tmp_path, frame.to_csv(index=False), workers=1, join=joins)

    kept = frame[(frame.user % 2 == 0) & (frame.user > 0)]
    assert column(built, "time") == kept.time.tolist()
    assert column(built, "rank") == (kept.user // 2).tolist()
    assert [len(notes) for notes in column(built, "notes")] == (2 * (kept.user == 8)).tolist()
    assert stored_of(built).manifest.ledger.filtered == len(frame) - len(kept)
    assert max(size for size, _ in seen) < 16 * part_bytes
    assert any(is_large for _, is_large in seen) == (part_bytes == 500)


def test_a_categorical_side_table_is_sized_by_its_values(tmp_path, monkeypatch):
    monkeypatch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 1 << 20)
    monkeypatch.setattr(sizes, "PART_BYTES", 2000)
    SIDE.assign(kind=pd.Categorical(["k" * 500] * len(SIDE))).to_parquet(tmp_path / "side.parquet")
    join, seen = {"path": str(tmp_path / "side.parquet"), "key": "user"}, widest_join(monkeypatch)
    built = build_file(tmp_path, "user\n2\n", workers=1, join=join)
    assert built.to_pandas().kind.tolist() == ["k" * 500]
    assert [is_large for _, is_large in seen] == [True]


@pytest.mark.slow
def test_a_repeated_key_in_a_large_side_table_is_refused(tmp_path, small_parts):
    pd.concat([SIDE, SIDE[3:4]]).to_csv(tmp_path / "side.csv", index=False)
    with pytest.raises(DataError, match="side.csv: the key 6 is in more than one row"):
        build_file(
            tmp_path, TABLE, workers=1, join={"path": str(tmp_path / "side.csv"), "key": "user"}
        )


@pytest.mark.slow
def test_steps_that_put_out_much_run_in_parts_with_the_same_values(tmp_path, monkeypatch):
    from shardmill.transforms.program import Program

    monkeypatch.setattr("shardmill.building.inputs.request.PIECE_BYTES", 1 << 20)
    spec, lengths = {"transforms": {"word": ["vocabulary", "one_hot"]}}, []
    whole, in_parts = build_file(tmp_path, TABLE, workers=1, **spec), Program.apply_in_parts

    def watched(*args, **options):
        for part in in_parts(*args, **options):
            lengths.append(len(part[0]))
            yield part

    monkeypatch.setattr(Program, "apply_in_parts", watched)
    monkeypatch.setattr(sizes, "PART_BYTES", 2000)
    assert rows_of(build_file(tmp_path, TABLE, workers=1, **spec)) == rows_of(whole)
    assert max(lengths) <= 100
