"""Sums with no rounding on the way, so that a window's sum depends on its own values alone.

A number is cut into digits of 28 bits at fixed places. Sums of digits are exact in int64, so a
window's is the difference of two running totals. Running totals of floats would let one huge value
spoil all later windows, and would make an append differ from a full build.
"""

from collections.abc import Mapping

import numpy as np

_BITS = 28
_MASK = (1 << _BITS) - 1
# Infinities are counted at places that no finite number has.
_INFINITIES = {100: np.inf, 101: -np.inf}

# For each place, the digits that count 2 ** (28 * place).
Digits = dict[int, np.ndarray]


def digits_of(values: np.ndarray) -> Digits:
    """Cuts whole numbers, or floats that aren't NaN, into digits.

    Places with only zeros are left out.
    """
    if values.dtype.kind in "biu":
        wide = values.astype(np.uint64 if values.dtype.kind == "u" else np.int64)
        cut = {0: wide & _MASK, 1: (wide >> _BITS) & _MASK, 2: wide >> 2 * _BITS}
        return {place: own.astype(np.int64) for place, own in cut.items() if own.any()}
    rest = values.astype(np.float64)
    found = {p: (rest == v).astype(np.int64) for p, v in _INFINITIES.items() if (rest == v).any()}
    rest[np.isinf(rest)] = 0
    while greatest := np.abs(rest).max(initial=0):
        place = (int(np.frexp(greatest)[1]) - 1) // _BITS
        own = np.trunc(np.ldexp(rest, -_BITS * place))
        rest -= np.ldexp(own, _BITS * place)
        found[place] = own.astype(np.int64)
    return found


def as_floats(sums: Mapping[int, np.ndarray], count: int) -> np.ndarray:
    """The float64 values of sums of digits, to within their last bit."""
    total = np.zeros(count)
    if places := sorted(sums.keys() - _INFINITIES.keys()):
        every, carry = range(places[0], places[-1] + 3), np.zeros(count, np.int64)
        for place in every:
            carry = (carry + sums.get(place, 0)) >> _BITS
        signs, carry = np.where(carry < 0, -1, 1), np.zeros(count, np.int64)
        with np.errstate(over="ignore"):
            for place in every:
                carry = carry + signs * sums.get(place, 0)
                total += np.ldexp((carry & _MASK).astype(np.float64), _BITS * place)
                carry >>= _BITS
        total *= signs
    with np.errstate(invalid="ignore"):
        for place in sums.keys() & _INFINITIES.keys():
            total += np.where(sums[place] > 0, _INFINITIES[place], 0)
    return total


def as_int64(sums: Mapping[int, np.ndarray], count: int) -> np.ndarray:
    """The int64 values of sums of whole numbers' digits. Raises OverflowError if too large."""
    total = sum((own << _BITS * place for place, own in sums.items()), np.zeros(count, np.int64))
    if (np.abs(as_floats(sums, count) - total) > 2.0**62).any():
        raise OverflowError
    return total
