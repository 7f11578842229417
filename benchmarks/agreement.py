"""Checks that two contenders wrote the same values, reading both with TensorFlow's own parser."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from benchmarks.clicks import INTEGERS, LABEL, TOKENS
from shardmill.graphs.tensorflow_import import tensorflow

Columns = dict[str, np.ndarray]


class Transformed(NamedTuple):
    columns: Columns
    vocabularies: dict[str, list[bytes]]


def transformed(files: Sequence[str], folder: str) -> Transformed:
    """Reads transformed shards, and the vocabularies of the `transform_fn` in `folder`."""
    tensorflow()
    import tensorflow_transform as tft

    graph = tft.TFTransformOutput(folder)
    vocabularies = {name: graph.vocabulary_by_name(name) for name in TOKENS}
    return Transformed(transformed_columns(files), vocabularies)


def transformed_columns(files: Sequence[str]) -> Columns:
    tf = tensorflow()
    features = {name: tf.io.FixedLenFeature([], tf.int64) for name in [LABEL, *TOKENS]}
    return _read(files, features | {n: tf.io.FixedLenFeature([], tf.float32) for n in INTEGERS})


def raw(files: Sequence[str]) -> Columns:
    """Reads untransformed shards. Each token is replaced by its hash."""
    tf = tensorflow()
    features = {name: tf.io.FixedLenFeature([], tf.int64, -1) for name in [LABEL, *INTEGERS]}
    return _read(files, features | {n: tf.io.FixedLenFeature([], tf.string, "") for n in TOKENS})


def check_transformed(ours: Transformed, theirs: Transformed, rows: int, held_out: int) -> None:
    """Asserts that both sides wrote the same rows, in any order.

    Ids are compared as tokens, since tokens of equal counts may swap ids.

    Shardmill doesn't fit on its last `held_out` rows. So a token of theirs may have no id, and
    numbers are compared after scaling them by all rows.
    """
    assert len(ours.columns[LABEL]) == len(theirs.columns[LABEL]) == rows, "not all rows"
    keys = [[side.columns[LABEL]] for side in (ours, theirs)]
    for name in TOKENS:
        known = {token: at for at, token in enumerate(ours.vocabularies[name])}
        counts = np.bincount(ours.columns[name][: rows - held_out], minlength=len(known))
        assert (np.diff(counts[: len(known)]) <= 0).all(), f"{name} isn't numbered by frequency"
        as_ours = np.array(
            [*(known.get(t, len(known)) for t in theirs.vocabularies[name]), len(known)]
        )
        keys[0].append(ours.columns[name])
        keys[1].append(as_ours[theirs.columns[name]])
        lost = (keys[1][-1] == len(known)) & (theirs.columns[name] < len(as_ours) - 1)
        assert lost.sum() <= held_out, f"the vocabulary of {name} lacks tokens"
    mine, other = (
        np.lexsort([*(side.columns[name] for name in INTEGERS), *own])
        for side, own in zip((ours, theirs), keys, strict=True)
    )
    for name, first, second in zip([LABEL, *TOKENS], *keys, strict=True):
        np.testing.assert_array_equal(first[mine], second[other], name)
    for name in INTEGERS:
        values = ours.columns[name].astype(np.float64)
        fitted = values[: rows - held_out]
        np.testing.assert_allclose([fitted.mean(), fitted.std()], [0, 1], atol=1e-4, err_msg=name)
        scaled = (values - values.mean()) / values.std()
        np.testing.assert_allclose(
            scaled[mine], theirs.columns[name][other], atol=1e-3, err_msg=name
        )


def check_same_rows(ours: Columns, theirs: Columns, rows: int) -> None:
    """Asserts that both sides have exactly the same rows, in any order."""
    tables = [np.column_stack([columns[name] for name in ours]) for columns in (ours, theirs)]
    assert len(tables[0]) == rows
    first, second = (table[np.lexsort(table.T)] for table in tables)
    np.testing.assert_array_equal(first, second)


def _read(files: Sequence[str], features: dict[str, object]) -> Columns:
    tf = tensorflow()

    def as_numbers(values: object) -> np.ndarray:
        is_text = values.dtype == tf.string  # type: ignore[attr-defined]
        return np.asarray(tf.strings.to_hash_bucket_fast(values, 1 << 62) if is_text else values)

    records = tf.data.TFRecordDataset(files, "GZIP" if files[0].endswith(".gz") else "")
    parsed = (tf.io.parse_example(some, features) for some in records.batch(8192))
    batches = [{name: as_numbers(values) for name, values in batch.items()} for batch in parsed]
    return {name: np.concatenate([batch[name] for batch in batches]) for name in features}
