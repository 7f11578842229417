"""The way that rows take from many senders to many buckets.

If every sender cut its rows for every bucket, the number of parcels would grow with the square of
the input. So rows travel in levels. At each, a task reads the parcels of a few consecutive senders
for one range of buckets, and cuts them into a few narrower ranges. Rows keep the senders' order.
"""

import math
from dataclasses import dataclass

import numpy as np

# One level serves this many senders or buckets, and two its square.
FAN = 64
# In three, a sender cuts its rows into 20 parcels at 1 TB, 44 at 10 TB, and 95 at 100 TB.
MOST_LEVELS = 3
# A task between two levels takes this many senders' worth of rows, and cuts them as much finer.
GATHER = 4


def levels_for(count: float) -> int:
    """How many levels suit this many senders or buckets."""
    return next((n for n in range(1, MOST_LEVELS) if count <= FAN**n), MOST_LEVELS)


@dataclass(frozen=True)
class Route:
    """How many senders, buckets and levels an exchange has, and where its files go.

    Senders and buckets are numbered from 0. A sender's number needn't be used.
    """

    senders: int
    buckets: int
    levels: int
    scratch: str

    @staticmethod
    def of(senders: int, buckets: int, most_levels: int, scratch: str) -> "Route":
        return Route(senders, buckets, min(levels_for(max(senders, buckets)), most_levels), scratch)

    def fan_in(self, level: int) -> int:
        """How many consecutive senders of a level one task reads from. Levels count from 1."""
        return self._share(self.senders) * (GATHER if level < self.levels else 1)

    @property
    def fan_out(self) -> int:
        """Into how many parcels a sender of the first level cuts its rows."""
        return self._share(self.buckets)

    def width(self, level: int) -> int:
        """How many buckets a parcel of this level is for."""
        return int((self.fan_out * GATHER) ** (self.levels - level))

    def buckets_by_range(self, keys: np.ndarray) -> np.ndarray:
        """The bucket of each uint64 key, where the buckets are equal ranges of keys, in order."""
        return (keys >> 32) * np.uint64(self.buckets) >> 32

    def _share(self, count: int) -> int:
        """The least fan with which the levels reach `count`."""
        gathered = GATHER ** (self.levels - 1)
        near = max(1, math.floor((count / gathered) ** (1 / self.levels)))
        return near if near**self.levels * gathered >= count else near + 1
