"""Writes the same file as `tft.vocabulary` would, from tokens that Arrow has counted."""

import hashlib
import os
from dataclasses import dataclass

import pyarrow as pa
import pyarrow.compute as pc

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.transforms.accumulators import Counts


@dataclass(frozen=True)
class TokenCounts(Counts):
    """Counts tokens in `tft.vocabulary`'s order: ties go to the later token in the alphabet.

    A trimmed summary ends in a row without a value, which counts the tokens that were left out.
    """

    def combine(self, summaries: pa.Table) -> pa.Table:
        left_out = summaries.filter(summaries["value"].is_null())
        return pa.concat_tables([super().combine(summaries.drop_null()), left_out])

    def trim(self, summary: pa.Table) -> pa.Table:
        earlier = pc.sum(summary["count"].filter(summary["value"].is_null()), min_count=0).as_py()
        summary = summary.drop_null()
        kept = summary.filter(pc.greater_equal(summary["count"], self.min_count))
        order = pc.sort_indices(kept, [("count", "descending"), ("value", "descending")])
        kept = kept.take(order[: self.top_k])
        last = {"value": [None], "count": [earlier + len(summary) - len(kept)]}
        return pa.concat_tables([kept, pa.table(last, kept.schema)])


@dataclass(frozen=True)
class VocabularyRule:
    """The arguments of a `tft.vocabulary`. An empty vocabulary holds just `placeholder`."""

    name: str
    top_k: int | None
    min_count: float
    reserved: list[bytes] | None
    placeholder: bytes
    with_counts: bool
    is_shuffled: bool
    is_text: bool

    def write(self, summary: pa.Table, folder: str) -> tuple[str, int, int]:
        """Writes the vocabulary's file into `folder`.

        Returns its path, the number of tokens after pruning, and the number before.
        """
        *pairs, (left_out, _) = zip(
            *(summary[n].to_pylist() for n in ("count", "value")), strict=True
        )
        size, reserved = len(pairs), set(self.reserved or ())
        pairs = pairs or [(1, self.placeholder)] * (self.top_k is not None)
        pairs = [pair for pair in pairs if pair[1] not in reserved]
        if self.is_shuffled:
            pairs.sort(key=lambda pair: hashlib.sha1(pair[1]).digest())
        pairs = [*((-1, token) for token in self.reserved or ()), *pairs] or [(1, self.placeholder)]
        entries = (b"%d %s" % pair if self.with_counts else pair[1] for pair in pairs)
        path = os.path.join(folder, self.name + ("" if self.is_text else ".tfrecord.gz"))
        if self.is_text:
            with open(path, "wb") as file:
                file.writelines(entry + b"\n" for entry in entries)
        else:
            with tensorflow().io.TFRecordWriter(path, "GZIP") as writer:
                for entry in entries:
                    writer.write(entry)
        return path, size, size + left_out
