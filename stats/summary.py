"""The summary of one feature over some rows, and of a split's features."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from shardmill.schemas.features import Feature
from shardmill.stats.numbers import Numbers
from shardmill.stats.sketches import Tokens, smallest

# How many row hashes a split's summary keeps.
ROW_HASHES = 1 << 16
# How many summaries `merged_statistics` merges at a time.
_AT_ONCE = 16


@dataclass(frozen=True)
class Summary:
    """The mergeable statistics of one feature over some rows.

    It has `numbers` or `tokens`, by the dtype. Complex numbers are measured by their magnitude.

    Attributes:
      missing: The rows that have no value.
      values: How many single values there are.
      gaps: How many entries are missing inside lists.
      lengths: The tokens' lengths, in bytes.
      sizes: How many values each row has, unless the feature is a scalar.
      shapes: The least and the greatest length of each dimension.
      unknown: How many values got an id for unseen tokens, if the feature has such ids.
    """

    feature: Feature
    rows: int
    missing: int = 0
    values: int = 0
    gaps: int = 0
    numbers: Numbers | None = None
    tokens: Tokens | None = None
    lengths: Numbers | None = None
    sizes: Numbers | None = None
    shapes: tuple[tuple[int, int] | None, ...] = ()
    unknown: int | None = None

    @property
    def blank(self) -> int:
        """How many rows have no value, or just a NaN."""
        return self.missing + (self.numbers.nan if self.numbers and self.feature.is_scalar else 0)

    @property
    def blank_share(self) -> float:
        return self.blank / self.rows

    @property
    def distinct(self) -> int | None:
        """The number of distinct values, exact or estimated. None if only a sample was ranked."""
        if self.numbers:
            return self.numbers.ranks.distinct
        return self.tokens.distinct if self.tokens else 0

    @property
    def is_exact(self) -> bool:
        """Whether every distinct value is listed, with its true count."""
        if self.numbers:
            return self.numbers.ranks.is_exact
        return self.tokens is None or self.tokens.is_exact

    @staticmethod
    def merged(parts: Sequence["Summary"]) -> "Summary":
        if len(parts) == 1:
            return parts[0]
        # A column in which no value was seen may have been given any type.
        some = [part for part in parts if part.missing < part.rows] or parts[-1:]
        tokens = [part.tokens for part in some if part.tokens]
        unknown = [part.unknown for part in some if part.unknown is not None]
        return Summary(
            some[-1].feature,
            sum(part.rows for part in parts),
            sum(part.missing for part in parts),
            sum(part.values for part in some),
            sum(part.gaps for part in some),
            _numbers(part.numbers for part in some),
            Tokens.merged(tokens) if tokens else None,
            _numbers(part.lengths for part in some),
            _numbers(part.sizes for part in some),
            tuple(map(_widest, zip(*(part.shapes for part in some), strict=True))),
            sum(unknown) if len(unknown) == len(some) else None,
        )


def _numbers(parts: Iterable[Numbers | None]) -> Numbers | None:
    found = [part for part in parts if part]
    return Numbers.merged(found) if found else None


def _widest(spans: Sequence[tuple[int, int] | None]) -> tuple[int, int] | None:
    ends = [end for span in spans if span for end in span]
    return (min(ends), max(ends)) if ends else None


@dataclass(frozen=True)
class SplitSummary:
    """The mergeable statistics of a split's rows, or of some of them.

    Attributes:
      written: The features as the shards hold them.
      sources: The raw features that transforms read, except those that are also written unchanged.
      row_hashes: The least hashes of the rows' raw values, without the label. They reveal rows that
        are in two splits.
    """

    rows: int
    written: dict[str, Summary] = field(default_factory=dict)
    sources: dict[str, Summary] = field(default_factory=dict)
    row_hashes: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))

    @staticmethod
    def merged(parts: Sequence["SplitSummary"]) -> "SplitSummary":
        """Merges summaries. A feature covers only the rows of the parts that have it."""
        return SplitSummary(
            sum(part.rows for part in parts),
            _by_name([part.written for part in parts]),
            _by_name([part.sources for part in parts]),
            smallest(np.concatenate([part.row_hashes for part in parts]), ROW_HASHES),
        )

    def padded(self, features: Iterable[Feature] = ()) -> "SplitSummary":
        """Counts each stored feature as missing in the rows from before it was added.

        `features` are those that the rows should have. The summaries of raw features stay as they
        are, since they cover fewer rows only where `delete` has dropped some.
        """
        lacking = {f.name: Summary(f, 0) for f in features if f.name not in self.written}
        written = {
            name: replace(own, rows=self.rows, missing=own.missing + self.rows - own.rows)
            for name, own in (self.written | lacking).items()
        }
        return replace(self, written=written)


def _by_name(parts: Sequence[dict[str, Summary]]) -> dict[str, Summary]:
    names = dict.fromkeys(name for part in parts for name in part)
    return {name: Summary.merged([part[name] for part in parts if name in part]) for name in names}


@dataclass(frozen=True)
class Statistics:
    """The statistics of a build's splits, and how its features derive from raw ones.

    Attributes:
      origins: For each feature that a transform makes, the raw features that it is made from.
      unknown_ids: For each feature with a vocabulary, the range of its ids for unseen tokens.
      withheld: The raw features that are hashed, or dropped text. Their summaries are never stored.
    """

    splits: dict[str, SplitSummary]
    origins: dict[str, list[str]] = field(default_factory=dict)
    unknown_ids: dict[str, list[int]] = field(default_factory=dict)
    withheld: list[str] = field(default_factory=list)

    def to_store(self) -> "Statistics":
        """A copy without the summaries of the `withheld` features."""
        splits = {
            name: replace(
                split,
                sources={n: own for n, own in split.sources.items() if n not in self.withheld},
            )
            for name, split in self.splits.items()
        }
        return replace(self, splits=splits)

    def total(self) -> SplitSummary:
        return SplitSummary.merged([SplitSummary(0), *self.splits.values()])

    def joined(self, later: "Statistics") -> "Statistics":
        """A copy that also has all that `later` says of how features are made."""
        origins, unknown_ids = self.origins | later.origins, self.unknown_ids | later.unknown_ids
        withheld = sorted({*self.withheld, *later.withheld})
        return replace(self, origins=origins, unknown_ids=unknown_ids, withheld=withheld)

    def unknown_shares(self) -> dict[str, float]:
        """For each feature with a vocabulary, the share of its values that are unseen tokens."""
        shares = {}
        for name in self.unknown_ids:
            parts = [s.written[name] for s in self.splits.values() if name in s.written]
            if values := sum(part.values for part in parts if part.unknown is not None):
                shares[name] = sum(part.unknown or 0 for part in parts) / values
        return shares

    def rows_without_raw(self, split: SplitSummary) -> int:
        """How many of a split's rows the raw features' summaries lack, after a `delete`."""
        raw = self.raw(split)
        made = ((own.rows, s) for n, own in split.written.items() for s in self.origins.get(n, ()))
        kept = ((rows, raw.get(s)) for rows, s in made if s not in self.withheld)
        return max((rows - (own.rows if own else 0) for rows, own in kept), default=0)

    def raw(self, split: SplitSummary) -> dict[str, Summary]:
        """A split's summaries before any transform, ordered like the features made from them."""
        known = {n: own for n, own in split.written.items() if n not in self.origins}
        known |= split.sources
        order = [source for name in split.written for source in self.origins.get(name, [name])]
        return {name: known[name] for name in [*order, *known] if name in known}


def merged_statistics(
    parts: Iterable[Statistics], outline: Statistics, splits: Iterable[str]
) -> Statistics:
    """Merges the parts' summaries into a copy of `outline`, holding few in memory at a time."""
    held: dict[str, list[list[SplitSummary]]] = {name: [] for name in splits}
    for part in parts:
        for name, summary in part.splits.items():
            # As a tree, not a chain, since each merge adds to the error of a sketch.
            for level in held[name]:
                level.append(summary)
                if len(level) < _AT_ONCE:
                    break
                summary, level[:] = SplitSummary.merged(level), []
            else:
                held[name].append([summary])
    left = {name: [own for level in reversed(held[name]) for own in level] for name in held}
    merged = {n: SplitSummary.merged(own) if own[1:] else own[0] for n, own in left.items() if own}
    return replace(outline, splits=merged)


def comparable(old: Statistics, new: Statistics) -> tuple[Statistics, Statistics]:
    """Prepares two sets of statistics for a comparison of their `raw` features.

    A stored feature counts as raw if it is made from one that is withheld, and all do if `delete`
    has left either set without raw summaries.
    """

    def has_none(side: Statistics) -> bool:
        return all(side.rows_without_raw(split) == split.rows for split in side.splits.values())

    lost = {*old.withheld, *new.withheld}
    if any(side.splits and has_none(side) for side in (old, new)):
        lost |= {s for side in (old, new) for sources in side.origins.values() for s in sources}

    def without_lost(side: Statistics) -> Statistics:
        origins = {name: own for name, own in side.origins.items() if lost.isdisjoint(own)}
        return replace(side, origins=origins, withheld=sorted(lost)).to_store()

    return without_lost(old), without_lost(new)


def standing_for(
    raw: Collection[str], origins: dict[str, list[str]], compared: Statistics
) -> list[str]:
    """These raw features' names, and those that `comparable` compares in their place."""
    made = (name for name, sources in origins.items() if any(s in raw for s in sources))
    return [*raw, *(name for name in made if name not in compared.origins)]
