"""`retain`: which partitions a dataset has room for."""

import contextlib
import datetime
import re
from collections.abc import Iterable
from dataclasses import dataclass

from shardmill.records.manifest import Value, order_of
from shardmill.records.versions.partitions import texts_of
from shardmill.rows.partitioning import in_order
from shardmill.schemas.features import Feature

_MONTH = re.compile(r"\d{4}-\d\d")


@dataclass(frozen=True)
class Retention:
    """`least` is the first partition that is retained, or None while there is room for more."""

    least: Value = None

    @staticmethod
    def of(values: Iterable[Value], feature: Feature | None, retain: int | None) -> "Retention":
        """For a dataset with these partitions. Dates after tomorrow stay, but don't count."""
        if not retain or feature is None:
            return Retention()
        every = in_order(values)
        pairs = zip(every, texts_of(every, feature), strict=True)
        counted = [value for value, text in pairs if not _is_after_tomorrow(text)]
        return Retention(counted[-retain] if len(counted) >= retain else None)

    def keeps(self, value: Value) -> bool:
        return self.least is None or order_of(value) >= order_of(self.least)


def _is_after_tomorrow(text: str) -> bool:
    """Whether a partition is such a date or month, also as text or a number like 20260301."""
    tomorrow = datetime.datetime.now(datetime.UTC).date() + datetime.timedelta(days=1)
    with contextlib.suppress(ValueError):
        return (
            datetime.date.fromisoformat(f"{text}-01" if _MONTH.fullmatch(text) else text[:10])
            > tomorrow
        )
    return False
