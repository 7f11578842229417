"""Stateless random numbers that never change between versions.

NumPy's generators don't promise that, and a resumed run must see the order that it left.
"""

import hashlib

import numpy as np


def key_of(*parts: int | str) -> int:
    """A 64-bit key for one purpose, such as `key_of("rows", seed, epoch)`."""
    text = " ".join(map(str, parts)).encode()
    return int.from_bytes(hashlib.blake2b(text, digest_size=8).digest(), "little")


def random_words(key: int, positions: np.ndarray) -> np.ndarray:
    """The outputs of SplitMix64 at these positions. Distinct positions give distinct words."""
    words = positions.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15) + np.uint64(key)
    words = (words ^ words >> 30) * np.uint64(0xBF58476D1CE4E5B9)
    words = (words ^ words >> 27) * np.uint64(0x94D049BB133111EB)
    return words ^ words >> 31


def permutation(key: int, count: int) -> np.ndarray:
    # There are no ties, so the result doesn't depend on the sorting algorithm.
    return np.argsort(random_words(key, np.arange(count)))


def seeds_of(key: int, positions: np.ndarray) -> np.ndarray:
    """A seed for each position: two non-negative int32s, as TensorFlow, JAX and NumPy all take."""
    words = random_words(key, positions)
    return (np.stack([words >> 32, words], axis=1) & 0x7FFF_FFFF).astype(np.int32)
