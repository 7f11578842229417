"""Numbers, truth values and missing values as text files spell them."""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from shardmill.schemas.columns.parts import text_buffers, validity

_MISSING_WORDS = ["na", "n/a", "nan", "-nan", "null", "none", "nil", "nat", "<na>", "#n/a", "#na"]
# These mean "missing" in any column that isn't text.
DEFAULT_MISSING = frozenset(
    {"", "\\N", "NaN", "NaT"}
    | {spell(word) for word in _MISSING_WORDS for spell in (str.lower, str.upper, str.title)}
)
# Only "true" and "false" make a column bool by inference. The other words need `dtype: bool`.
TRUE_WORDS = ("true", "yes", "y", "t", "on", "1")
FALSE_WORDS = ("false", "no", "n", "f", "off", "0")

_SPACES = " \u00a0\u202f\u2009'\u2019"
_DEFAULT_MISSING = pa.array(sorted(DEFAULT_MISSING), pa.large_string())
_LONGEST_MISSING = max(map(len, DEFAULT_MISSING))
_NULL = pa.scalar(None, pa.large_string())


def _pattern(decimal: str, codes: bool) -> str:
    """A regular expression for a number with this decimal mark. `codes` allows leading zeros."""
    point, other = re.escape(decimal), re.escape("," if decimal == "." else ".")
    grouped = rf"[1-9][0-9]{{0,2}}(?:(?:{other}[0-9]{{3}})+|(?:[{_SPACES}][0-9]{{3}})+)"
    whole = f"(?:{'[0-9]+' if codes else '0|[1-9][0-9]*'}|{grouped})"
    body = rf"(?:{whole}(?:{point}[0-9]*)?|{point}[0-9]+)(?:[eE][-+]?[0-9]+)?"
    return rf"^[-+\x{{2212}}]?(?:{body}|[iI]nf(?:inity)?|INF(?:INITY)?)$"


_PATTERNS = {(mark, codes): _pattern(mark, codes) for mark in ".," for codes in (False, True)}
# The same patterns for Python's `re`. On a few cells, compiling one in Arrow would cost too much.
LOOKS_LIKE = {
    mark: re.compile(_PATTERNS[mark, False].replace(r"\x{2212}", "\u2212")) for mark in ".,"
}


def without(cells: pa.Array, unwanted: Any) -> pa.Array:
    """The cells, with null wherever `unwanted` is true."""
    unwanted = pc.fill_null(unwanted, False)
    if not pc.any(unwanted).as_py():
        return cells
    return pc.if_else(unwanted, pa.scalar(None, cells.type), cells)


def without_default_missing(cells: pa.Array) -> pa.Array:
    """Text cells, with null for each of the `DEFAULT_MISSING` spellings."""
    if cells.type == pa.large_string():
        # Most columns of words have no cell as short as these, and lengths are cheap to check.
        is_short = np.diff(text_buffers(cells)[0]) <= _LONGEST_MISSING
        if not (is_short if (there := validity(cells)) is None else is_short & there).any():
            return cells
    return without(cells, pc.is_in(cells, _DEFAULT_MISSING))


def without_missing(cells: pa.Array, spellings: Sequence[Any]) -> pa.Array:
    """Text cells, with null for each of the spellings. Numbers match by value."""
    cells = without(cells, pc.is_in(cells, pa.array(missing_words(spellings), pa.large_string())))
    if numbers := missing_numbers(spellings):
        plain = plain_numbers(pc.replace_substring(cells, ",", "."), ".")
        wanted = pa.array(map(float, numbers), pa.float64())
        cells = without(cells, pc.is_in(plain.cast(pa.float64()), wanted))
    return cells


def spelling_of(value: Any) -> str:
    """A spec value as a text file would hold it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def missing_words(spellings: Sequence[Any]) -> list[str]:
    return list(map(spelling_of, spellings))


def missing_numbers(spellings: Sequence[Any]) -> list[int | float]:
    """The spellings that are numbers, as numbers, whether the spec wrote them as text or not."""
    found: list[int | float] = []
    for word in map(str, spellings):
        if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e[-+]?\d+)?|-?inf", word):
            found.append(int(word) if word.lstrip("-").isdigit() else float(word))
    return found


def clean_numbers(cells: pa.Array, decimal: str, *, codes: bool = False) -> pa.Array | None:
    """Parses cells as int64 or float64 if all are plainly written numbers, or else returns None.

    This is the fast path. `plain_numbers` handles thousands marks and the like.

    Without `codes`, a cell such as `007` is not a number.
    """
    offsets, data = text_buffers(cells)
    others = data[(data - np.uint8(ord("0"))) > 9].tobytes()
    if others.translate(None, b"-.eE" if decimal == "." else b"-"):
        return None
    if not codes and len(data):
        firsts = offsets[:-1]
        if b"-" in others:
            firsts = firsts + (data.take(firsts, mode="clip") == ord("-"))
        zeros = np.flatnonzero(data.take(firsts, mode="clip") == ord("0"))
        seconds = (firsts[zeros] + 1)[firsts[zeros] + 1 < offsets[1:][zeros]]
        if (data[seconds] - np.uint8(ord("0")) <= 9).any():
            return None
    try:
        return cells.cast(pa.float64() if others.strip(b"-") else pa.int64())
    except pa.ArrowInvalid:
        return None


def plain_numbers(cells: pa.Array, decimal: str, *, codes: bool = False) -> pa.Array:
    """Each number rewritten as Arrow parses it, and null for every other cell."""
    is_number = pc.match_substring_regex(cells, _PATTERNS[decimal, codes])
    if not codes:  # A telephone number is not a number: its plus sign must be kept.
        is_number = pc.and_not(is_number, pc.match_substring_regex(cells, r"^\+[0-9 ]{7,}$"))
    marks = _SPACES + ("," if decimal == "." else ".")
    plain = pc.replace_substring_regex(pc.if_else(is_number, cells, _NULL), rf"^\+|[{marks}]", "")
    return pc.replace_substring(pc.replace_substring(plain, ",", "."), "\u2212", "-")


def number_traits(plain: pa.Array, values: pa.Array | None = None) -> set[str]:
    """What a dtype must hold for these numbers, such as `fraction` or `over_int64`.

    `values` are the same cells as `plain`, if they have been parsed already.
    """
    if values is None or values.type != pa.int64():
        plain = plain.drop_null()
        values = plain.cast(pa.float64()) if values is None else values
    numbers = values.drop_null().to_numpy()
    traits = {"negative"} if (numbers < 0).any() else set()
    if numbers.dtype == np.int64:
        large = numbers[(numbers > 1 << 24) | (numbers < -(1 << 24))]
        return traits | _whole_traits(large)
    is_whole = pc.ascii_is_decimal(pc.ascii_ltrim(plain, "-")).to_numpy(zero_copy_only=False)
    if not is_whole.all():
        traits.add("fraction")
    large = plain.filter(is_whole & (np.abs(numbers) >= 1 << 53)).to_pylist()
    for whole in (int(text) if len(text) < 300 else 10**300 + 1 for text in large):
        traits |= {"over_int64"} if not -(1 << 63) <= whole < 1 << 63 else set()
        traits |= {"over_uint64"} if not 0 <= whole < 1 << 64 else set()
        traits |= {"over_float64"} if int(float(whole)) != whole else set()
    if any("n" not in text.lower() for text in plain.filter(np.isinf(numbers)).to_pylist()):
        traits.add("over_float64")
    return traits if survives_float32(numbers, plain) else traits | {"over_float32"}


def survives_float32(numbers: np.ndarray, written: pa.Array | None = None) -> bool:
    """Whether each number, as float32, still rounds to the digits that were written.

    Without the text, the digits are the fewest that give the same float64.
    """
    with np.errstate(over="ignore", invalid="ignore"):
        error = np.abs(numbers.astype(np.float32).astype(np.float64) - numbers)
    inexact = np.flatnonzero(error > 0)
    # A column that needs float64 nearly always shows it at once.
    for some in (inexact[:64], inexact[64:]):
        text = pa.array(numbers[some]).cast(pa.string()) if written is None else written.take(some)
        with np.errstate(over="ignore"):
            if not (error[some] < 0.5 * 10.0 ** -_decimal_places(text)).all():
                return False
    return True


def _decimal_places(text: pa.Array) -> np.ndarray:
    text = pc.ascii_lower(text)
    point, exponent = (pc.find_substring(text, mark).to_numpy() for mark in ".e")
    ends = np.where(exponent < 0, pc.binary_length(text).to_numpy(), exponent)
    places = np.where(point < 0, 0, ends - point - 1).astype(np.float64)
    if (scaled := exponent >= 0).any():
        powers = pc.replace_substring_regex(text.filter(scaled), r".*e\+?", "")
        places[scaled] -= powers.cast(pa.float64()).to_numpy()
    return places


def _whole_traits(numbers: np.ndarray) -> set[str]:
    """`over_float32` and `over_float64`, for each float that would round one of the integers."""
    with np.errstate(invalid="ignore"):
        return {
            f"over_{name}"
            for name in ("float32", "float64")
            if (numbers.astype(name).astype(np.int64) != numbers).any()
            or (numbers.astype(name) >= 2.0**63).any()
        }


def truth_values(cells: pa.Array, *, any_word: bool) -> pa.Array:
    """Each cell as a bool, and null for a cell that is neither true nor false."""
    count = len(TRUE_WORDS) if any_word else 1
    words = pa.array(TRUE_WORDS[:count] + FALSE_WORDS[:count], pa.large_string())
    return pc.less(pc.index_in(pc.ascii_lower(cells), words), count)
