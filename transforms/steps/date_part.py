"""Calendar and clock fields of dates, times and timestamps."""

import datetime
import re
import zoneinfo
from dataclasses import replace
from typing import Annotated, Any

import numpy as np
from pydantic import Field, field_validator

from shardmill.graphs.plan import Builder, Value
from shardmill.graphs.values import Tensors
from shardmill.schemas.convert.date_cells import TICKS_PER_SECOND
from shardmill.schemas.dtypes import INT64
from shardmill.schemas.errors import quoted, suggestion
from shardmill.schemas.features import Feature
from shardmill.transforms.step import Step, StepError, StepInput, retyped

# How many ids each part has, which is one more than its greatest value.
_ID_COUNTS = {
    "year": None, "quarter": 5, "month": 13, "week": 54, "day": 32, "day_of_year": 367,
    "day_of_week": 7, "is_weekend": 2, "hour": 24, "minute": 60, "second": 60,
}  # fmt: skip
_SECONDS_PER_UNIT = {"hour": 3600, "minute": 60, "second": 1}
_DAY = 86_400
# The plan holds a zone's offsets from 1850 to 2150.
_FIRST, _LAST = -3_786_825_600, 5_680_281_600
_EPOCH = datetime.datetime(1970, 1, 1, tzinfo=datetime.UTC)


class DatePart(Step):
    """Extracts a field of a date or time, as pandas' `dt` does, in the timestamp's own zone.

    A list of parts gives a vector.
    """

    name = "date_part"
    main = "part"

    part: str | Annotated[list[str], Field(min_length=1)]
    timezone: str | None = None

    @field_validator("part")
    @classmethod
    def _has_known_parts(cls, part: Any) -> Any:
        for name in [part] if isinstance(part, str) else part:
            if name not in _ID_COUNTS:
                raise ValueError(f"there is no part {quoted(name)}. {suggestion(name, _ID_COUNTS)}")
        return part

    def output(self, step_input: StepInput) -> Feature:
        feature, family = step_input.feature, step_input.feature.dtype.family
        if family not in ("date", "time", "timestamp"):
            raise StepError(
                f"needs dates or times, but gets {feature.describe()}. Declare it under `features` "
                "as `date` or `timestamp`, with a `date_format` if need be."
            )
        for part in self._parts():
            if family == ("date" if part in _SECONDS_PER_UNIT else "time"):
                raise StepError(f"finds no {part} in a {family}. Choose another part.")
        self._zone(feature)
        if isinstance(self.part, str):
            return retyped(feature, INT64, _ID_COUNTS[self.part])
        if not feature.is_scalar:
            raise StepError(f"takes one part at a time from {feature.describe()}.")
        return replace(retyped(feature, INT64), shape=(len(self.part),))

    def lower(self, g: Builder, step_input: StepInput, batch: Tensors, *_: Tensors) -> Tensors:
        dtype, zone = step_input.feature.dtype, self._zone(step_input.feature)
        changes, shifts = _utc_offsets(zone) if zone else (np.empty(0), np.zeros(1, np.int64))
        if dtype.family == "date":
            days, seconds = batch.values, batch.values * _DAY
        else:
            seconds = batch.values // TICKS_PER_SECOND[dtype.logical.unit]
            if len(changes):
                batch = batch.refusing(
                    (seconds < _FIRST) | (seconds >= _LAST),
                    "is outside the years 1850 to 2149, for which its time zone is known",
                    "fix the value, or give `timezone: UTC`",
                )
                seconds += g.gather(shifts, g.search(changes, seconds))
            else:
                seconds += int(shifts[0])
            days = seconds // _DAY
        found = [
            seconds // _SECONDS_PER_UNIT[part] % (24 if part == "hour" else 60)
            if part in _SECONDS_PER_UNIT
            else _calendar_part(days, part)
            for part in self._parts()
        ]
        if isinstance(self.part, str):
            return replace(batch, values=found[0])
        there = batch.is_valid(0)
        values = g.reshape(g.gather(g.transpose(g.stack(*found)), g.nonzero(there)), shape=(-1,))
        return replace(batch, values=values, offsets=(g.offsets_from(there) * len(found),))

    def _parts(self) -> list[str]:
        return [self.part] if isinstance(self.part, str) else self.part

    def _zone(self, feature: Feature) -> datetime.tzinfo | None:
        """The time zone to read values in; None for UTC, and for values that have no zone."""
        own = getattr(feature.dtype.logical, "tz", None)
        if self.timezone and not own:
            raise StepError(
                f"can't move {feature.describe()} to a time zone, as it has none. "
                "Declare it as `timestamp[us, UTC]`, or leave `timezone` out."
            )
        if not (name := self.timezone or own) or name == "UTC":
            return None
        try:
            if re.fullmatch(r"[-+]\d\d:?\d\d", name):
                return datetime.datetime.strptime(name, "%z").tzinfo
            return zoneinfo.ZoneInfo(name)
        except (KeyError, ValueError, OSError):
            raise StepError(
                f"knows no time zone {quoted(name)}. Write one like Europe/Paris or +02:00."
            ) from None


def _utc_offsets(zone: datetime.tzinfo) -> tuple[np.ndarray, np.ndarray]:
    """The seconds at which a zone's offset changes, and the offsets before, between and after."""

    def offset(second: int) -> int:
        local = (_EPOCH + datetime.timedelta(seconds=second)).astimezone(zone)
        return int((local.utcoffset() or datetime.timedelta()).total_seconds())

    changes, shifts = [], [offset(_FIRST)]
    for high in range(_FIRST, _LAST, 3 * _DAY):
        if offset(high) != shifts[-1]:
            low = high - 3 * _DAY
            while high - low > 1:
                middle = (low + high) // 2
                low, high = (middle, high) if offset(middle) == shifts[-1] else (low, middle)
            changes.append(high)
            shifts.append(offset(high))
    return np.array(changes, np.int64), np.array(shifts, np.int64)


def _calendar_part(days: Value, part: str) -> Value:
    weekday = (days + 3) % 7
    if part in ("day_of_week", "is_weekend"):
        return weekday if part == "day_of_week" else weekday // 5
    if part == "week":
        # An ISO week belongs to the year of its Thursday.
        return (_civil(days - weekday + 3, "day_of_year") - 1) // 7 + 1
    return (_civil(days, "month") + 2) // 3 if part == "quarter" else _civil(days, part)


def _civil(days: Value, part: str) -> Value:
    """The year, month, day or day of the year, for days since 1970.

    It counts in 400-year eras of years that begin in March, which puts the leap day last.
    """
    era, in_era = (days + 719_468) // 146_097, (days + 719_468) % 146_097
    years = (in_era - in_era // 1460 + in_era // 36_524 - in_era // 146_096) // 365
    in_year = in_era - (365 * years + years // 4 - years // 100)
    months = (5 * in_year + 2) // 153
    if part in ("month", "day"):
        return (months + 2) % 12 + 1 if part == "month" else in_year - (153 * months + 2) // 5 + 1
    year = era * 400 + years + months // 10
    if part == "year":
        return year
    past = year - 1
    return days + 719_163 - (365 * past + past // 4 - past // 100 + past // 400)
