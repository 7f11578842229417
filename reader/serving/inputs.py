"""Raw features as an exported model's signatures take them: one plain tensor each."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from shardmill.graphs.assertions import assertion
from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.graphs.tf.lists import offsets_from
from shardmill.graphs.values import Tensor, Tensors, tf_dtype
from shardmill.schemas.convert.casts import CellRules
from shardmill.schemas.convert.fills import physical_values
from shardmill.schemas.convert.number_cells import missing_numbers, spelling_of
from shardmill.schemas.errors import quoted
from shardmill.schemas.features import Feature


@dataclass(frozen=True)
class ServingInput:
    """A raw feature, and the names of its tensors. `mask` and `lengths` are None if it has none."""

    feature: Feature
    rules: CellRules
    key: str
    mask: str | None
    lengths: str | None

    def specs(self, *, masked: bool) -> dict[str, Any]:
        """The TensorSpec of each input by name; if `masked`, with the mask and the lengths."""
        tf, feature = tensorflow(), self.feature
        found = {self.key: ([None, *feature.shape], tf_dtype(feature.dtype))}
        found |= {self.mask: ([None], tf.bool)} if masked and self.mask else {}
        found |= {self.lengths: ([None], tf.int64)} if masked and self.lengths else {}
        return {key: tf.TensorSpec(*spec, name=key) for key, spec in found.items()}

    def read(self, given: Mapping[str, Tensor]) -> Tensors:
        """The feature's batch, from the tensors that a signature was `given`."""
        tf, feature, dense = tensorflow(), self.feature, given[self.key]
        there = given.get(self.mask or "")
        if feature.is_scalar:
            batch = Tensors(dense, valid={} if there is None else {0: there})
            return spelled(batch, feature, self.rules, nan_is_missing=there is None)
        rows, longest, *inner = tf.unstack(tf.shape(dense, tf.int64))
        there = tf.ones([rows], tf.bool) if there is None else there
        lengths = given.get(self.lengths or "")
        lengths = self._unpadded_lengths(dense) if lengths is None else lengths
        lengths = checked(
            lengths,
            (lengths < 0) | (lengths > longest),
            f"{quoted(self.lengths)} is not within the length of {quoted(self.key)}",
        ) * tf.cast(there, tf.int64)
        entries = tf.gather_nd(dense, tf.where(tf.range(longest) < lengths[:, None]))
        entries = self._without_inner_padding(entries, lengths)
        shapes = tf.stack([lengths, *(tf.cast(there, tf.int64) * dim for dim in inner)], 1)
        values, offsets, indices = tf.reshape(entries, [-1]), [offsets_from(lengths)], None
        if feature.kind == "ragged":
            for dim in inner:
                offsets.append(tf.range(offsets[-1][-1] + 1) * dim)
        elif feature.kind == "dense":
            offsets = [offsets_from(tf.reduce_prod(shapes, 1))]
        else:
            places = tf.where(dense != tf.zeros_like(dense))
            places = tf.boolean_mask(places, places[:, 1] < tf.gather(lengths, places[:, 0]))
            values, indices = tf.gather_nd(dense, places), places[:, 1:]
            offsets = [tf.searchsorted(places[:, 0], tf.range(rows + 1), out_type=tf.int64)]
        shapes = shapes if feature.has_shapes else None
        batch = Tensors(values, tuple(offsets), {0: there}, shapes, indices)
        return spelled(batch, feature, self.rules, nan_is_missing=True)

    def _unpadded_lengths(self, dense: Tensor) -> Tensor:
        """Each row's length, for a signature that isn't told it.

        Empty text at a row's end is padding, if no list of the source ended so. Where that,
        zeros, NaN or the `fill` could be padding or values, a batch of several rows is refused.
        """
        tf, feature = tensorflow(), self.feature
        rows, longest = tf.unstack(tf.shape(dense, tf.int64)[:2])
        whole = tf.fill([rows], longest)
        if not self.lengths or feature.kind == "sparse":
            return whole
        is_value = dense != tf.zeros_like(dense)
        if feature.dtype.family == "float":
            is_value &= ~tf.math.is_nan(dense)
        if feature.fill is not None and feature.dtype.is_number:
            is_value &= dense != tf.constant(feature.fill, dense.dtype)
        is_filled = tf.reduce_any(is_value, list(range(2, feature.rank + 1)))
        ends = tf.cast(is_filled, tf.int64) * tf.range(1, longest + 1)
        trimmed = tf.maximum(tf.reduce_max(ends, 1), 0)
        if feature.dtype.is_text and not self.rules.ends_empty:
            return trimmed
        if not self.rules.lengths_vary:
            return whole
        message = (
            f"The end of {quoted(self.key)} could be padding or values. Use serving_masked, with "
            f"{quoted(self.lengths)}"
        )
        return checked(whole, (trimmed < longest) & (rows > 1), message)

    def _without_inner_padding(self, entries: Tensor, lengths: Tensor) -> Tensor:
        """Fails the call if lists inside lists end in empty text that the source's never did."""
        tf, feature = tensorflow(), self.feature
        is_nested = feature.kind == "ragged" and feature.rank > 1 and feature.shape[-1] is None
        if not (is_nested and feature.dtype.is_text) or self.rules.ends_empty:
            return entries
        is_padded = tf.reduce_any(entries[..., -1:] == "", list(range(1, feature.rank)))
        wrong = Tensors(is_padded, (offsets_from(lengths),)).rows_with(is_padded)
        message = f"The lists inside {quoted(self.key)} are padded. Use serving_examples"
        return checked(entries, wrong, message)


def inputs_for(features: Iterable[Feature], rules: Mapping[str, CellRules]) -> list[ServingInput]:
    """The inputs for these raw features, with unique tensor names that a signature allows.

    Features whose names are already valid are named first, so that they keep them.
    """
    features = list(features)
    taken: set[str] = set()

    def free(name: str) -> str:
        key = re.sub(r"[^A-Za-z0-9_]", "_", name)
        key = key if key[:1].isalpha() else f"x{key}"
        while key.lower() in taken:
            key += "_"
        taken.add(key.lower())
        return key

    keys = {f.name: free(f.name) for f in sorted(features, key=lambda f: not f.name.isidentifier())}
    return [
        ServingInput(
            feature,
            rules.get(feature.name, CellRules()),
            keys[feature.name],
            free(f"{keys[feature.name]}_mask") if feature.optional else None,
            free(f"{keys[feature.name]}_lengths") if feature.shape[:1] == (None,) else None,
        )
        for feature in features
    ]


def checked(value: Tensor, wrong: Tensor, message: str) -> Tensor:
    """Returns `value` behind an assertion that no row is `wrong`. A failure lists such rows."""
    tf = tensorflow()
    check = assertion(~tf.reduce_any(wrong), f"{message}. Rows:", tf.where(wrong)[:, 0])
    with tf.control_dependencies([check]):
        return tf.identity(value)


def spelled(batch: Tensors, feature: Feature, rules: CellRules, *, nan_is_missing: bool) -> Tensors:
    """Cleans values as the source's were: strips spaces, and marks those that spell "missing".

    The result has a mask for exactly the feature's nullable levels. A missing value in a required
    feature fails the call.
    """
    tf, values, depth = tensorflow(), batch.values, len(batch.offsets)
    valid = {level: batch.is_valid(level) for level in feature.nullable}
    if rules.strip_spaces:
        values = tf.strings.regex_replace(values, "^ +| +$", "")
    batch = replace(batch, values=values, valid=valid)
    if not feature.is_scalar and feature.kind != "ragged":
        return batch
    absent = tf.zeros_like(values, tf.bool)
    for spelling in _missing_values(feature, rules):
        absent |= values == tf.constant(spelling, values.dtype)
    if depth not in valid:
        if not rules.missing:
            return batch
        message = f"The required feature {quoted(feature.name)} is missing"
        return replace(batch, values=checked(values, batch.rows_with(absent), message))
    if nan_is_missing and feature.dtype.family == "float":
        absent |= tf.math.is_nan(values)
    there = valid[depth] & ~absent
    values = tf.where(there, values, tf.zeros_like(values))
    return replace(batch, values=values, valid=valid | {depth: there})


def _missing_values(feature: Feature, rules: CellRules) -> list[Any]:
    """The values of the feature's dtype that the source's `missing` option names."""
    dtype, words = feature.dtype, rules.missing or ()
    if dtype.family in ("string", "bytes"):
        return list(map(spelling_of, words))
    if dtype.family not in ("int", "float") or not (numbers := missing_numbers(words)):
        return []
    return list(dtype.to_values(physical_values(numbers, dtype).drop_null()))
