"""Saves the statistics that each unit takes of its rows, and merges them."""

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Protocol

from shardmill.building.plan.tally import Tally
from shardmill.building.tasks.work import Part
from shardmill.records.files import storage
from shardmill.records.files.payloads import Spilled, read_payloads
from shardmill.rows.units import SplitKey
from shardmill.stats.measure import Measurer
from shardmill.stats.packing import pack, unpack
from shardmill.stats.summary import SplitSummary

# Features merge in this many groups, side by side, unless that makes them too small or too large.
_GROUPS = 8
_FEWEST_FEATURES, _MOST_FEATURES = 8, 128
# How many summaries are in memory for one merge.
AT_ONCE = 16


class _FeatureGroup(NamedTuple):
    split: SplitKey
    number: int


class _Plan(Protocol):
    @property
    def scratch(self) -> str: ...


def save_summaries(
    measurer: Measurer, summaries: dict[SplitKey, SplitSummary], unit: int, scratch: str
) -> list[Part]:
    """Writes one unit's summaries of its splits to a file, a group of features at a time."""
    names = dict.fromkeys([*measurer.written.names, *measurer.sources])
    each = max(math.ceil(len(names) / _GROUPS), _FEWEST_FEATURES)
    groups = _batched(names, min(each, _MOST_FEATURES))
    path, parts, contents, offset = storage.unique(scratch, "summaries"), [], [], 0
    for (split, whole), (number, group) in itertools.product(summaries.items(), enumerate(groups)):
        part = SplitSummary(
            whole.rows,
            {name: whole.written[name] for name in group if name in whole.written},
            {name: whole.sources[name] for name in group if name in whole.sources},
            whole.row_hashes[: 0 if number else None],
        )
        contents.append(pack(part))
        place = Spilled(path, offset, len(contents[-1]))
        parts.append(Part(_FeatureGroup(split, number), unit, place))
        offset += place.length
    if contents:
        storage.write(path, b"".join(contents))
    return parts


def split_summary(tally: Tally, split: SplitKey, measurer: Measurer) -> SplitSummary:
    """Reads the merged statistics of one split."""
    places = (tally.summaries.get((split, number)) for number in itertools.count())
    groups = [_total([place]) for place in itertools.takewhile(bool, places) if place]
    written = {name: own for group in groups for name, own in group.written.items()}
    return replace(
        groups[0],
        written={name: written[name] for name in measurer.written.names if name in written},
        sources={name: own for group in groups for name, own in group.sources.items()},
    )


def merge_and_save(parts: list[Part], plan: _Plan) -> Spilled:
    if len(parts) == 1:
        return parts[0].payload
    content = pack(_total([part.payload for part in parts]))
    storage.write(path := storage.unique(plan.scratch, "summaries"), content)
    return Spilled(path, 0, len(content))


def merge_split(groups: list[Part], plan: _Plan) -> Iterator[Tally]:
    yield Tally(summaries={groups[0].subject: merge_and_save(groups, plan)})


def _total(places: Sequence[Spilled]) -> SplitSummary:
    """Reads and merges saved summaries.

    They merge as a tree, not a chain, since each merge adds to the error of a sketch.
    """
    if len(places) <= AT_ONCE:
        return merged([unpack(content) for content in read_payloads(places)])
    each = AT_ONCE
    while each * AT_ONCE < len(places):
        each *= AT_ONCE
    return merged([_total(some) for some in _batched(places, each)])


def merged(summaries: list[SplitSummary]) -> SplitSummary:
    return summaries[0] if len(summaries) == 1 else SplitSummary.merged(summaries)


def _batched(items: Iterable[Any], size: int) -> list[list[Any]]:
    every = list(items)
    return [every[at : at + size] for at in range(0, len(every), size)]
