"""Notices files whose names say that they belong to different splits."""

import glob
import itertools
import os
import re
from collections.abc import Sequence

SPLIT_WORDS = frozenset(
    ["train", "training", "test", "testing", "val", "valid", "validation", "dev", "eval"]
)
_USUAL = {"training": "train", "testing": "test"}


def paths_by_split(paths: Sequence[str]) -> tuple[dict[str, list[str]], bool]:
    """Finds the splits that paths name, such as `train` and `test`.

    Returns glob patterns for each split's files, or none unless there are several splits; and
    whether those cover all paths and include `train`.

    A word within a longer name, as in the class `bullet_train`, counts only if all paths have one.
    """
    above = _shared_length([path.split("/")[:-1] for path in paths])
    marks = [_mark(path.split("/"), above) for path in paths]
    found: dict[tuple[str, int], set[tuple[str, ...]]] = {}
    is_whole = all(marks)
    for word, parts in filter(None, marks):
        if is_whole or parts[-1] == word:
            found.setdefault((word, len(parts)), set()).add(parts)
    splits: dict[str, list[str]] = {}
    for (word, _), own in sorted(
        found.items(), key=lambda item: not item[0][0].startswith("train")
    ):
        splits.setdefault(_USUAL.get(word, word), []).append(_pattern(own, word))
    are_folders = all(parts[-1] == word for word, parts in filter(None, marks))
    if len(splits) < 2 or not ("train" in splits or are_folders):
        return {}, False
    return splits, is_whole and "train" in splits


def _mark(parts: list[str], above: int) -> tuple[str, tuple[str, ...]] | None:
    """The outermost split name in a path, past its first `above` parts; and the path up to it."""
    for at in range(above, len(parts)):
        words = SPLIT_WORDS.intersection(re.findall("[a-z]+", parts[at].lower()))
        if len(words) == 1 and "=" not in parts[at]:
            return min(words), tuple(parts[: at + 1])
    return None


def _pattern(paths: set[tuple[str, ...]], word: str) -> str:
    """One glob pattern for paths of equal depth whose last parts hold the split name `word`."""
    *folders, names = (sorted(set(level)) for level in zip(*paths, strict=True))
    last = glob.escape(names[0])
    if len(names) > 1:
        start = names[0][: _shared_length(names)].rstrip("0123456789")
        ends = {os.path.splitext(name)[1] for name in names}
        end = ends.pop() if len(ends) == 1 else ""
        last = f"{glob.escape(start)}*{'' if word in start.lower() else word + '*'}{end}"
    return "/".join([*(glob.escape(own[0]) if len(own) == 1 else "*" for own in folders), last])


def _shared_length(sequences: Sequence[Sequence[str]]) -> int:
    levels = map(set, zip(*sequences, strict=False))
    return sum(1 for _ in itertools.takewhile(lambda level: len(level) == 1, levels))
