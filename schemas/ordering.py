"""The order of files and of partitions."""

import re


def natural_order(text: str) -> tuple[list[str | int], str]:
    """A sort key that puts part-2 before part-10, the same in every locale."""
    parts = re.split(r"([0-9]+)", text)
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], text
