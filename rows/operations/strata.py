"""`stratify`: divides each class's rows in exact proportions.

Each row has a random draw, and a class is dealt out in the order of its draws. In a large class, a
row whose draw is far from every boundary between two splits can only land in one of them. Such rows
travel as a count, so a class of n rows takes up about the square root of n.
"""

import numpy as np
import pyarrow as pa

from shardmill.rows.operations.tracked_rows import group_numbers
from shardmill.schemas.columns.parts import contiguous
from shardmill.schemas.errors import DataError
from shardmill.schemas.hashing import hash_text, shuffle_keys
from shardmill.schemas.spec.model import TRAIN

# Rows are drawn by their number with this seed, which never changes.
_SEED = 0x5EED
# Classes that are judged together even out each other's rounding, so their buckets go by rows.
BUCKET_ROWS = 2_000_000
# Of n draws, no quantile is off by over sqrt(this / n), but with a chance of 2 exp(-2 this).
# That is the Dvoretzky-Kiefer-Wolfowitz inequality.
_CERTAINTY = 40
_SORTED_ROWS = 1 << 17


def likely_splits(orders: np.ndarray, ratios: dict[str, float]) -> np.ndarray:
    """Each row's split by its draw alone, as a position in `ratios`.

    That is the split that the row would get if its class had endlessly many rows.
    """
    return np.searchsorted(_bounds(ratios), shuffle_keys(orders, _SEED) / 2.0**64)


def thinned(table: pa.Table, ratios: dict[str, float]) -> pa.Table:
    """Shrinks a table of `key`, `order` and `weight`, by merging rows whose split is certain.

    Of such rows of one class and split, the one with the least draw stays. Its weight is the number
    of rows that it stands for.
    """
    groups, weights = _class_numbers(table["key"]), table["weight"].to_numpy()
    if not (is_large := np.bincount(groups, weights) > _CERTAINTY).any():
        return table
    # No row of a small class is ever settled, so they can all share one number.
    groups = (np.cumsum(is_large) * is_large)[groups]
    draws, bounds = shuffle_keys(table["order"].to_numpy(), _SEED), _bounds(ratios)
    shares = draws / 2.0**64
    likely = np.searchsorted(bounds, shares)
    cells, count = groups * len(ratios) + likely, (groups.max() + 1) * len(ratios)
    totals = np.bincount(cells, weights, count).reshape(-1, len(ratios)).cumsum(axis=1)
    seen = np.append(1, totals[1:, -1])
    margins = np.sqrt(_CERTAINTY / seen) + (len(ratios) + 1) / seen
    # A class that was itself chosen by these draws isn't random in them, and stays whole.
    margins[(np.abs(totals[:, :-1] / seen[:, None] - bounds) > margins[:, None]).any(axis=1)] = 1
    edges = np.concatenate([[-1], bounds, [2]])
    settled = np.minimum(shares - edges[likely], edges[likely + 1] - shares) > margins[groups]
    least = np.full(count, np.iinfo(np.uint64).max, np.uint64)
    np.minimum.at(least, cells[settled], draws[settled])
    stands_for = np.bincount(cells[settled], weights[settled], count).astype(np.int64)
    weights = np.where(settled, stands_for[cells], weights)
    table = table.set_column(table.schema.get_field_index("weight"), "weight", pa.array(weights))
    return table.filter(~settled | (draws == least[cells]))


def exceptions(table: pa.Table, ratios: dict[str, float], where: str) -> pa.Table:
    """The rows that don't get their likely split, with the one they get as `verdict`.

    `table` must hold whole classes.
    """
    orders, weights = table["order"].to_numpy(), table["weight"].to_numpy()
    first, last = stratified(table["key"], shuffle_keys(orders, _SEED), weights, ratios)
    unlikely = first != likely_splits(orders, ratios)
    if ((unlikely | (first != last)) & (weights > 1)).any():
        raise DataError(
            f"{where}: a value follows the random draw that divides its rows, as one from an "
            "earlier stratified split of these rows does. Stratify by other columns."
        )
    return table.append_column("verdict", pa.array(first)).filter(unlikely)


def stratified(
    classes: pa.ChunkedArray, draws: np.ndarray, weights: np.ndarray, ratios: dict[str, float]
) -> tuple[np.ndarray, np.ndarray]:
    """Deals each class's rows out to the splits, in exact shares rounded to whole rows.

    A row stands for as many rows as its weight. Returns, for each, the split of the first and of
    the last of those, as positions in `ratios`.
    """
    groups = _class_numbers(classes)
    order, present = np.lexsort((draws, groups)), np.bincount(groups)
    turns = np.argsort(draws[order[np.cumsum(present) - present]], kind="stable")
    sizes = np.bincount(groups, weights).astype(np.int64)
    counts = np.empty((len(sizes), len(ratios)), np.int64)
    counts[turns] = _rounded_shares(sizes[turns], ratios)
    stops, ends = np.empty(len(groups), np.int64), counts.cumsum()
    stops[order] = weights[order].cumsum()
    first, last = (np.searchsorted(ends, at, side="right") for at in (stops - weights, stops - 1))
    return first % len(ratios), last % len(ratios)


def _class_numbers(keys: pa.ChunkedArray) -> np.ndarray:
    """Numbers equal keys alike, from 0. For a full bucket, Arrow's hash table would take 300 MB."""
    if len(keys) < _SORTED_ROWS:
        return group_numbers(keys)
    whole = contiguous(keys)
    parts = [np.s_[start : start + _SORTED_ROWS] for start in range(0, len(keys), _SORTED_ROWS)]
    hashes = np.concatenate([hash_text(whole[some]) for some in parts])
    _, firsts, numbers = np.unique(hashes, return_index=True, return_inverse=True)
    is_exact = all(whole[some].equals(whole.take(firsts[numbers[some]])) for some in parts)
    return numbers if is_exact else group_numbers(keys)


def _bounds(ratios: dict[str, float]) -> np.ndarray:
    shares: np.ndarray = np.cumsum(list(ratios.values()))[:-1] / sum(ratios.values())
    return shares


def _rounded_shares(sizes: np.ndarray, ratios: dict[str, float]) -> np.ndarray:
    """Row counts by class and split. Spare rows go to the splits that rounding has left shortest.

    Rounding each class alone would favour the same splits every time, and starve the others.
    """
    shares = sizes[:, None] * (np.array(list(ratios.values())) / sum(ratios.values()))
    counts = np.floor(shares + 1e-9).astype(np.int64)
    if TRAIN in ratios:
        # A label that `train` lacks would have no id.
        train = list(ratios).index(TRAIN)
        counts[:, train] = np.maximum(counts[:, train], 1)
    spare, rests = sizes - counts.sum(axis=1), np.round(shares - counts, 9)
    owed = rests[spare == 0].sum(axis=0)
    for at in np.flatnonzero(spare).tolist():
        owed += rests[at]
        claims = np.where(rests[at] > 0, owed.round(6), -np.inf)
        takers = np.argsort(-claims, kind="stable")[: spare[at]]
        counts[at, takers] += 1
        owed[takers] -= 1
    return counts
