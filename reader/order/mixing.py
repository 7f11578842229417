"""The order in which the datasets of a mixture take turns. It can be entered at any position.

Users resume runs on this order: a change to anything here changes what a step means.
"""

import functools
import heapq
import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

# The turns repeat after at most this many rows.
PERIOD = 1_000_000


def shares_of(weights: Sequence[float]) -> tuple[int, ...]:
    """Turns weights into the least whole numbers in the same ratio.

    If those would add up to more than `PERIOD`, the weights are rounded to millionths of their sum.
    """
    total = math.fsum(weights)
    exact = [Fraction(weight / total).limit_denominator(PERIOD) for weight in weights]
    period = math.lcm(*(share.denominator for share in exact))
    if sum(exact) == 1 and period <= PERIOD:
        return tuple(int(share * period) for share in exact)
    ends = np.round(np.cumsum(weights) / total * PERIOD).astype(int)
    return tuple(np.diff(ends, prepend=0).tolist())


class MixedOrder:
    """Which dataset gives each row of a mixture.

    After any number of rows, each dataset has given its share to within less than one row.
    """

    def __init__(self, shares: tuple[int, ...]) -> None:
        self._shares = np.array(shares)
        self._owners, self._turns = _one_period(shares)

    def turns(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which dataset gives the row at each position, and how many it has given before."""
        periods, places = np.divmod(positions, len(self._owners))
        owners = self._owners[places]
        return owners, periods * self._shares[owners] + self._turns[places]


@functools.lru_cache(4)
def _one_period(shares: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """The dataset at each position of one period, and how many rows it has given before.

    Of the datasets that aren't ahead of their share, the one that is due soonest goes next.
    """
    total, given, owners, turns = sum(shares), [0] * len(shares), [], []
    waiting = [(0, owner) for owner in range(len(shares))]
    ready: list[tuple[int, int]] = []
    for position in range(total):
        while waiting and waiting[0][0] <= position:
            owner = heapq.heappop(waiting)[1]
            heapq.heappush(ready, (-(-(given[owner] + 1) * total // shares[owner]), owner))
        owners.append(owner := heapq.heappop(ready)[1])
        turns.append(given[owner])
        given[owner] += 1
        heapq.heappush(waiting, (given[owner] * total // shares[owner], owner))
    return np.array(owners, np.int32), np.array(turns, np.int32)
