"""Notices files whose names say that they belong to different splits."""

import functools
import glob
import itertools
import operator
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

_USUAL = {"training": "train", "testing": "test"}
_NAMES = ("train", "test", "val", "valid", "validation", "dev", "eval", "holdout", *_USUAL)
_SPLITS = {name + end: _USUAL.get(name, name) for name in _NAMES for end in ("", "set", "data")}
SPLIT_WORDS = frozenset(_SPLITS)
# All rows but the test's. They are `train`, unless other files are a part of them.
_TRAINVAL = "trainval"
_JOINED = re.compile("(?i:train(?:ing)?[-_+]?(?:val(?:id|idation)?|dev))(?![a-z])")
_WORD = re.compile(f"{_JOINED.pattern}|[A-Z]?[a-z]+|[A-Z]+(?![a-z])")


class Mark(NamedTuple):
    """The `word` for a `split` in a path, and the `parts` of the path up to the one that has it."""

    word: str
    parts: tuple[str, ...]
    split: str

    @property
    def rest(self) -> str:
        """The name without the word: "x.npy" for "x_train.npy"."""
        name, word = self.parts[-1], re.escape(self.word)
        return re.sub(f"[-_.]{word}|{word}[-_]?", "", name, count=1, flags=re.IGNORECASE)


def marks_of(paths: Sequence[str], *, are_rows: bool = False) -> list[Mark | None]:
    """The mark of each path, or None for one that has none. Empty unless they name several splits.

    They do if all have a mark, and one is for `train`. Failing either, the names for two splits
    must differ in nothing but the word and numbers, which `bullet_train` and `test_tube` do not.
    That is always required if the files `are_rows`, whose folders may be classes.
    """
    split_paths = [path.split("/") for path in paths]
    above = _shared_length([parts[:-1] for parts in split_paths])
    words = _telling_words(split_paths, above)
    marks = [_mark(parts, words) for parts in split_paths]
    if are_rows and None in marks:  # One picture among many may be called test.jpg.
        pairs = zip(marks, split_paths, strict=True)
        marks = [mark if mark and len(mark.parts) < len(parts) else None for mark, parts in pairs]
    if {mark.split for mark in marks if mark} <= {_TRAINVAL, "test", "eval", "holdout"}:
        marks = [m._replace(split="train") if m and m.split == _TRAINVAL else m for m in marks]
    forms: dict[str, set[str]] = {}
    for mark in filter(None, set(marks)):
        forms.setdefault(re.sub(r"\d+", "", mark.rest), set()).add(mark.split)
    splits = set[str]().union(*forms.values())
    are_alike = any(len(own) > 1 for own in forms.values())
    is_whole, has_train = None not in marks, "train" in splits
    if are_alike:
        return marks if is_whole or has_train else []
    return marks if len(splits) > 1 and is_whole and has_train and not are_rows else []


def mark_among(path: str, relative: str, splits: Collection[str], *, is_row: bool) -> Mark | None:
    """A file's mark for one of the `splits` of the dataset that it is added to, if it has one.

    It is sought in the `relative` end of the path, and in the folder just above that.
    """
    if len(splits) < 2:
        return None
    parts = path.split("/")
    start = len(parts) - len(relative.split("/"))
    words = _telling_words([parts], start - (parts[start - 1].lower() in SPLIT_WORDS))
    mark = _mark(parts[:-1] if is_row else parts, words)
    return mark if mark and mark.split in splits else None


def patterns_of(marks: Sequence[Mark | None]) -> dict[str, list[str]]:
    """Glob patterns for each split's files, `train` first."""
    found: dict[tuple[str, str, int], set[tuple[str, ...]]] = {}
    for mark in sorted(filter(None, set(marks)), key=lambda own: (own.split != "train", own)):
        found.setdefault((mark.split, mark.word, len(mark.parts)), set()).add(mark.parts)
    splits: dict[str, list[str]] = {}
    for (split, word, _), paths in found.items():
        splits.setdefault(split, []).append(_pattern(paths, word))
    return splits


def _telling_words(paths: Sequence[list[str]], above: int) -> dict[tuple[int, str], str]:
    """By depth and name, the one word for a split in each part of the paths, past `above` parts.

    Where a name has several, those that all at its depth share don't count: `blood_test_train`.
    """
    telling: dict[tuple[int, str], str] = {}
    for depth in range(above, max(map(len, paths), default=0)):
        names = {parts[depth] for parts in paths if depth < len(parts) and "=" not in parts[depth]}
        counts = {name: Counter(words) for name in names if (words := _words(name))}
        if len(counts) > 1 and any(len(words) > 1 for words in counts.values()):
            shared = functools.reduce(operator.and_, counts.values())
            counts = {name: words - shared for name, words in counts.items()}
        telling |= {(depth, name): min(words) for name, words in counts.items() if len(words) == 1}
    return telling


def _words(name: str) -> list[str]:
    words = map(str.lower, _WORD.findall(name))
    return [word for word in words if word in SPLIT_WORDS or _JOINED.match(word)]


def _mark(parts: list[str], words: dict[tuple[int, str], str]) -> Mark | None:
    """The outermost mark in a path. A folder such as `train_val` may be divided in its turn."""
    marks = (
        Mark(word, tuple(parts[: at + 1]), _SPLITS.get(word, _TRAINVAL))
        for at, part in enumerate(parts)
        if (word := words.get((at, part)))
    )
    mark = next(marks, None)
    if mark and mark.split == _TRAINVAL and (inner := next(marks, None)):
        is_child = len(inner.parts) == len(mark.parts) + 1
        return inner if is_child and (len(inner.parts) == len(parts) or not inner.rest) else mark
    return mark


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
