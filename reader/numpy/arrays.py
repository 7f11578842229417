"""From decoded parts to NumPy batches, which hold what the tensors of `load` hold."""

import itertools
from typing import Any

import numpy as np
import pyarrow as pa

from shardmill.reader.forms import BatchForm
from shardmill.reader.row_values import Sparse, cut_rows, known_shapes, writable
from shardmill.schemas.columns.parts import Parts, dense_offsets, positions_in
from shardmill.schemas.errors import DataError


class ArrayColumn:
    """One decoded feature of many rows, from which batches and single rows are cut."""

    def __init__(self, form: BatchForm, parts: Parts) -> None:
        self._form = form
        self._parts = parts
        feature = form.feature
        values = parts.values
        if feature.dtype.is_text:
            values = values.view(pa.large_binary()).to_numpy(zero_copy_only=False)
        self._values = writable(values)
        if (valid := parts.present) is not None:
            self._values[~valid] = _boxed(form)
        self._offsets = parts.offsets
        if form.kind == "fixed":
            self._values = self._fixed()
        elif form.kind == "padded" and feature.kind == "dense":
            self._offsets = dense_offsets(known_shapes(feature, parts)[:, : form.depth])

    def batches(self, bounds: list[int]) -> dict[str, list[Any]]:
        """Cuts the rows into batches at `bounds`.

        Returns a list of batches under the feature's name, and another under each mask's key.
        """
        form, cuts = self._form, list(itertools.pairwise(bounds))
        found = {key: self._mask(level, cuts) for key, level in form.masks.items()}
        values: list[Any]
        if form.kind == "fixed":
            values = [self._values[start:stop] for start, stop in cuts]
        elif form.kind == "padded":
            entries = self._values.reshape(self._entries(form.depth), *form.inner)
            values = [self._padded(entries, form.depth, *cut, form.pad_value) for cut in cuts]
        elif form.kind == "sparse":
            shapes = known_shapes(form.feature, self._parts)
            values = [self._sparse(shapes, *cut) for cut in cuts]
        else:
            rows = _objects(cut_rows(form.feature, self._parts, self._values, {}))
            values = [rows[start:stop] for start, stop in cuts]
        return {form.feature.name: values} | found

    def rows(self) -> dict[str, Any]:
        """Like `batches`, but with one entry for each row and no batch dimension."""
        form = self._form
        found = {key: whole[0] for key, whole in self.batches([0, self._parts.rows]).items()}
        if form.kind == "sparse":
            found[form.feature.name] = cut_rows(form.feature, self._parts, self._values, {})
        return found

    def _fixed(self) -> np.ndarray:
        form, parts = self._form, self._parts
        if form.feature.is_scalar or 0 not in parts.valid:
            return self._values.reshape(parts.rows, *form.inner)
        filled = np.full((parts.rows, *form.inner), _boxed(form), self._values.dtype)
        filled[parts.valid[0]] = self._values.reshape(parts.valid[0].sum(), *form.inner)
        return filled

    def _entries(self, level: int) -> int:
        return int(self._offsets[level - 1][-1]) if level else self._parts.rows

    def _mask(self, level: int, cuts: list[tuple[int, int]]) -> list[Any]:
        """For each batch, which entries of a level are neither missing nor padding."""
        form = self._form
        depth = min(level, form.depth)
        shape = (self._entries(depth), *form.inner[: level - depth])
        valid = self._parts.valid.get(level)
        mask: Any = np.ones(shape, bool) if valid is None else valid.reshape(shape)
        if form.kind == "padded":
            return [self._padded(mask, depth, *cut, padding=False) for cut in cuts]
        for offsets in reversed(self._offsets[:depth]):
            mask = [mask[start:stop] for start, stop in itertools.pairwise(offsets.tolist())]
        mask = _objects(mask) if depth else mask
        return [mask[start:stop] for start, stop in cuts]

    def _padded(
        self, entries: np.ndarray, depth: int, start: int, stop: int, padding: Any
    ) -> np.ndarray:
        """The rows `start` to `stop` as one padded array. `entries` are those of level `depth`."""
        dims = [stop - start]
        places = np.arange(stop - start)
        for level, all_offsets in enumerate(self._offsets[:depth]):
            offsets = all_offsets[start : stop + 1]
            lengths = np.diff(offsets)
            longest, dim = int(lengths.max(initial=0)), self._form.shape[level]
            if (limit := self._form.limit(level)) is not None and longest > limit:
                raise DataError(f"{self._form.too_long(level)} {longest}.")
            longest = next((n for n in self._form.boundaries if n >= longest), longest)
            dims.append(longest if dim is None else dim)
            places = np.repeat(places * dims[-1], lengths) + positions_in(offsets - offsets[0])
            start, stop = offsets[0], offsets[-1]
        dense = np.zeros((np.prod(dims), *entries.shape[1:]), entries.dtype)
        if dense.dtype == object or padding:
            dense.fill(padding)
        dense[places] = entries[start:stop]
        return dense.reshape(*dims, *entries.shape[1:])

    def _sparse(self, shapes: np.ndarray, start: int, stop: int) -> Sparse:
        assert self._parts.indices is not None
        offsets = self._offsets[0][start : stop + 1]
        taken = slice(offsets[0], offsets[-1])
        owners = np.repeat(np.arange(stop - start), np.diff(offsets))
        indices = np.column_stack([owners, self._parts.indices[taken]])
        largest = shapes[start:stop].max(axis=0, initial=0)
        dims = (
            most if dim is None else dim
            for dim, most in zip(self._form.shape, largest, strict=True)
        )
        return Sparse(indices, self._values[taken], np.array([stop - start, *dims], np.int64))


def _boxed(form: BatchForm) -> np.ndarray:
    """The fill value as an array. NumPy would drop the trailing zero bytes of bare `bytes`."""
    return np.array(form.fill, form.feature.dtype.numpy)


def _objects(rows: list[Any]) -> np.ndarray:
    return np.fromiter(rows, object, len(rows))
