import collections

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shardmill import ShardmillError
from shardmill.records.example.decode import Decoder
from shardmill.records.example.encode import encode
from shardmill.records.example.layout import layout_of
from shardmill.schemas.columns.parts import put_together
from shardmill.schemas.features import RowSchema
from tests.reader import samples
from tests.reader.samples import feature, random_row, table_of

# Names that begin alike, end at a word's edge, and need a length of two bytes.
NAMES = ["a", "a\x12", "abcde", "abcdé", "n" * 200]
FEATURES = st.tuples(*map(samples.features, NAMES))


def encoded(columns):
    schema, table = RowSchema(tuple(columns)), table_of(columns)
    return schema, layout_of(schema), encode(schema, layout_of(schema), table).to_pylist()


def random_columns(features, rows):
    rng = np.random.default_rng(rows)
    return {f: [random_row(f, rng) for _ in range(rows)] for f in features}


@settings(max_examples=60)
@given(FEATURES, st.sampled_from([1, 3, 60]), st.sets(st.sampled_from(NAMES), min_size=1))
def test_any_projection_decodes_to_what_encodes_to_the_same_bytes(features, rows, names):
    columns = random_columns(features, rows)
    schema, layout, records = encoded(columns)
    parts = Decoder(schema, layout, names).decode(records)
    table = table_of({f: columns[f] for f in features if f.name in names})
    decoded = table.from_pydict({name: put_together(schema[name], parts[name]) for name in names})
    assert encode(schema, layout, decoded) == encode(schema, layout, table)


def test_varints_of_every_length_are_exact():
    numbers = [sign * (2**bit - less) for bit in range(63) for less in (0, 1) for sign in (1, -1)]
    numbers += [-(2**63), 2**63 - 1]
    listed = feature("list", kind="ragged", shape=[None])
    schema, layout, records = encoded({feature("one"): numbers, listed: [[n, 0] for n in numbers]})
    decoder = Decoder(schema, layout, schema.names)
    parts = decoder.decode(records)
    assert parts["one"].values.tolist() == parts["list"].values[::2].tolist() == numbers
    assert [decoder.decode([record])["one"].values[0] for record in records] == numbers
    assert [decoder.decode_one(record)["one"] for record in records] == numbers
    schema, layout, (record,) = encoded({feature("all", shape=[None]): [np.array(numbers)]})
    assert Decoder(schema, layout, ["all"]).decode_one(record)["all"].tolist() == numbers


def test_strings_are_exact_where_their_lengths_gain_a_byte():
    texts = [b"\x0a" * size for size in [*range(110, 132), *range(16_370, 16_388), 2**21]]
    schema, layout, records = encoded({feature("s", "bytes"): texts})
    decoder = Decoder(schema, layout, ["s"])
    assert decoder.decode(records)["s"].values.to_pylist() == texts
    assert [decoder.decode([record])["s"].values[0].as_py() for record in records] == texts
    assert [decoder.decode_one(record)["s"] for record in records] == texts


@pytest.mark.parametrize(
    "written",
    [
        {feature("b"): [1], feature("a"): [2]},
        {feature("other"): [1], feature("a"): [2], feature("b"): [3]},
        {feature("a"): [2]},
        {feature("a", "float32"): [2], feature("b"): [3]},
        {feature("a", shape=[2]): [np.array([1, 2])], feature("b"): [3]},
    ],
    ids=["out of order", "unknown key", "required key absent", "other type", "two values"],
)
def test_a_record_of_another_layout_is_refused_and_never_read_as_missing(written):
    schema = RowSchema((feature("a", nullable=(0,)), feature("b")))
    decoder = Decoder(schema, layout_of(schema), ["a", "b"], "out/here")
    records = encoded(written)[2]
    with pytest.raises(ShardmillError, match="out/here"):
        decoder.decode(records)
    with pytest.raises(ShardmillError, match="out/here"):
        decoder.decode_one(records[0])


@pytest.mark.slow
def test_corrupt_bytes_give_valid_columns_or_a_shardmill_error():
    accepted = collections.Counter()

    @settings(max_examples=40)
    @given(FEATURES)
    def check(features):
        schema, layout, records = encoded(random_columns(features, 3))
        decoder = Decoder(schema, layout, NAMES)
        rng = np.random.default_rng(0)
        refused = 0
        for trial in range(30):
            data = bytearray(records[1])
            at = rng.integers(len(data))
            if trial % 10:
                data[at] = rng.choice([0, 1, 0x0A, 0x7F, 0x80, 0xFF, data[at] ^ 1])
            else:
                del data[at:]
            is_changed = data != records[1]
            try:
                for name, parts in decoder.decode([records[0], bytes(data), records[2]]).items():
                    put_together(schema[name], parts).validate(full=True)
                accepted["in a batch"] += is_changed
            except ShardmillError:
                refused += 1
            try:
                decoder.decode_one(bytes(data))
                accepted["alone"] += is_changed
            except ShardmillError:
                refused += 1
        assert refused >= 6

    check()
    assert min(accepted["in a batch"], accepted["alone"]) >= 15
