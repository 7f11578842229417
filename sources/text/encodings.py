"""Text that isn't UTF-8. One call to charset-normalizer guesses its encoding."""

import codecs
import re

import charset_normalizer

from shardmill.schemas.errors import quoted

WINDOWS_1252 = "cp1252"
SAMPLE_BYTES = 8192
_BEYOND_ASCII = bytes(range(128, 256))
_FIRST_BEYOND_ASCII = re.compile(rb"[\x80-\xff]")
_WORD_BEYOND_ASCII = re.compile(r"[A-Za-z]{0,20}[^\0-\x7f](?:[A-Za-z]|[^\0-\x7f]){0,20}")
_CONTEXT_BYTES = 100
_FEWEST_BYTES = 32
# Rare code pages, which the library would put before their common relatives.
_RARE = ["mac_cyrillic", "mac_greek", "mac_iceland", "mac_latin2", "mac_turkish"]


def guess(sample: bytes) -> str | None:
    """The library's best guess, or Windows-1252 if the library finds that no messier.

    Among equally clean readings of a Western table, its first choice is seldom the right one.
    """
    excluded = _RARE if 0 in sample else [*_RARE, "utf_16_be", "utf_16_le"]
    matches = charset_normalizer.from_bytes(
        sample,
        steps=1,
        chunk_size=len(sample),
        threshold=1,
        cp_exclusion=excluded,
        preemptive_behaviour=False,
    )
    if (best := matches.best()) is None:
        return None
    cleanest = (match for match in matches if match.chaos <= best.chaos)
    if any(WINDOWS_1252 in match.could_be_from_charset for match in cleanest):
        return WINDOWS_1252
    return best.encoding.replace("_", "-")


def wide_encoding(start: bytes) -> str | None:
    """The form of UTF-16 or UTF-32 of a file that starts with these bytes, if it is in one."""
    if start.startswith((codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE)):
        return "utf-32"
    if start.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        return "utf-16"
    sample = start[: min(SAMPLE_BYTES, len(start) // 2 * 2)]
    guessed = guess(sample) if 4 * sample.count(0) > len(sample) >= _FEWEST_BYTES else None
    return guessed if guessed and guessed.startswith(("utf-16", "utf-32")) else None


def sample_of(text: bytes) -> bytes:
    """A part of `text` for `guess`, from just before its first byte beyond ASCII."""
    first = _FIRST_BEYOND_ASCII.search(text)
    start = max(0, first.start() - _CONTEXT_BYTES) if first else 0
    sample = text[start : start + SAMPLE_BYTES]
    return sample if start + len(sample) == len(text) else without_cut_character(sample)


def without_cut_character(start: bytes) -> bytes:
    """The start of a text, up to its last ASCII byte."""
    return start.rstrip(_BEYOND_ASCII) or start


def not_utf8(sample: bytes, guessed: str | None) -> str:
    """The reason to give for text that isn't UTF-8, with a word by which to choose its encoding."""
    if guessed is None:
        return "the text is not UTF-8. Set `encoding` to the file's own"
    reason = f"the text is not UTF-8, and may be {guessed}"
    readings = (sample.decode(name, "replace") for name in (guessed, WINDOWS_1252))
    for word, western in zip(*map(_WORD_BEYOND_ASCII.findall, readings), strict=False):
        if word != western:
            return (
                f"{reason}. If {quoted(word)} is right, set `encoding: {guessed}`. "
                f"If {quoted(western)} is, set `encoding: {WINDOWS_1252}`"
            )
    usual = "" if guessed == WINDOWS_1252 else f" (Western text is usually {WINDOWS_1252})"
    return f"{reason}. If so, set `encoding: {guessed}`{usual}"
