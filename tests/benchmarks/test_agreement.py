"""The benchmark's check that contenders agree must notice when they don't."""

import numpy as np
import pytest

from benchmarks.agreement import Transformed, check_transformed
from benchmarks.clicks import INTEGERS, LABEL, TOKENS

ROWS, HELD_OUT = 300, 10


def contender(fitted, order):
    random = np.random.default_rng(0)
    columns, vocabularies = {LABEL: random.integers(0, 2, ROWS)}, {}
    for name in INTEGERS:
        values = random.normal(size=ROWS)
        columns[name] = (values - values[:fitted].mean()) / values[:fitted].std()
    for name in TOKENS:
        tokens = random.zipf(1.5, ROWS).tolist()
        seen = tokens[:fitted]
        known = vocabularies[name] = sorted(set(seen), key=lambda token: -seen.count(token))
        columns[name] = np.array([[*known, token].index(token) for token in tokens])
    return Transformed({name: values[order] for name, values in columns.items()}, vocabularies)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        (LABEL, lambda values: 1 - values),
        (INTEGERS[3], lambda values: values + 0.01),
        (INTEGERS[3], lambda values: np.concatenate([values[1::-1], values[2:]])),
        (TOKENS[5], lambda ids: np.concatenate([np.roll(ids[:50], 1), ids[50:]])),
        (TOKENS[5], lambda ids: ids.max() - ids),
    ],
)
def test_rows_in_another_order_agree_and_changed_ones_do_not(name, change):
    ours, theirs = contender(ROWS - HELD_OUT, slice(None)), contender(ROWS, slice(None, None, -1))
    check_transformed(ours, theirs, ROWS, HELD_OUT)
    ours.columns[name] = change(ours.columns[name])
    with pytest.raises(AssertionError):
        check_transformed(ours, theirs, ROWS, HELD_OUT)
