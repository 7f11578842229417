"""What a build's raw values show about how a request may be cleaned.

A request loses its outer spaces, say, only if no value that the build saw had any.
"""

from dataclasses import dataclass, field, replace

import numpy as np
import pyarrow as pa

from shardmill.schemas.columns.coded import codes_of
from shardmill.schemas.columns.parts import take_apart, text_buffers
from shardmill.schemas.convert.casts import CellRules
from shardmill.schemas.features import Feature, RowSchema


@dataclass
class Traits:
    """Sets of features' names, which merge in any order.

    Attributes:
      spaced, empty: Some text has spaces around it; some text is empty.
      end_empty: Some list ends in empty text.
      lengths: The least and the greatest length, where the first dimension is unknown.
    """

    spaced: set[str] = field(default_factory=set)
    empty: set[str] = field(default_factory=set)
    end_empty: set[str] = field(default_factory=set)
    lengths: dict[str, tuple[int, int]] = field(default_factory=dict)

    @staticmethod
    def of(table: pa.Table, schema: RowSchema) -> "Traits":
        traits = Traits()
        for name, column in zip(table.column_names, table.columns, strict=True):
            feature = schema[name]
            if feature.dtype.is_text or (feature.shape[:1] == (None,) and feature.kind != "sparse"):
                words = codes_of(column)
                traits._add(feature, words.entries if words else column)
        return traits

    def absorb(self, other: "Traits") -> None:
        self.spaced |= other.spaced
        self.empty |= other.empty
        self.end_empty |= other.end_empty
        for name, (least, most) in other.lengths.items():
            low, high = self.lengths.get(name, (least, most))
            self.lengths[name] = min(low, least), max(high, most)

    def applied(self, name: str, rules: CellRules) -> CellRules:
        """A feature's rules, less any cleaning that would change a value of these rows."""
        missing, (least, most) = rules.missing, self.lengths.get(name, (0, 0))
        if missing and name in self.empty:
            missing = tuple(word for word in missing if word != "") or None
        return replace(
            rules,
            missing=missing,
            strip_spaces=rules.strip_spaces and name not in self.spaced,
            ends_empty=rules.ends_empty or name in self.end_empty,
            lengths_vary=rules.lengths_vary or least < most,
        )

    def _add(self, feature: Feature, column: pa.Array | pa.ChunkedArray) -> None:
        name, parts = feature.name, take_apart(feature, column)
        if feature.shape[:1] == (None,) and (there := parts.is_valid(0)).any():
            lengths = np.diff(parts.offsets[0])[there]
            self.lengths[name] = int(lengths.min()), int(lengths.max())
        if not feature.dtype.is_text:
            return
        offsets, data = text_buffers(parts.values)
        is_empty = offsets[:-1] == offsets[1:]
        edges = np.concatenate([offsets[:-1][~is_empty], offsets[1:][~is_empty] - 1])
        if (data[edges] == ord(" ")).any():
            self.spaced.add(name)
        is_empty &= parts.is_valid(len(parts.offsets))
        if is_empty.any():
            self.empty.add(name)
            if parts.offsets:
                bounds = parts.offsets[-1]
                if is_empty[bounds[1:][np.diff(bounds) > 0] - 1].any():
                    self.end_empty.add(name)
