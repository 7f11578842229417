"""Which features a read decodes, and how they are arranged into its elements."""

import os
import sys
import warnings
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from shardmill.graphs.tensorflow_import import tensorflow
from shardmill.reader import forms
from shardmill.reader.forms import BatchForm
from shardmill.reader.options import CheckedOptions, option_error, whole_number
from shardmill.records.manifest import Manifest, Split, absent_from
from shardmill.schemas import nests
from shardmill.schemas.convert.fills import physical_fill
from shardmill.schemas.errors import DataError, ShardmillWarning, UsageError, listed, quoted
from shardmill.schemas.features import RowSchema

WEIGHT = "$weight"


@dataclass(frozen=True)
class Projection:
    """The features that a read decodes, and their places in each element.

    Attributes:
      forms: Every feature to decode, by name.
      nest: An element, with features' names, masks' keys and WEIGHT as its leaves.
      weight: The feature that WEIGHT, which is 0 in rows of padding and else 1, is multiplied by.
    """

    forms: dict[str, BatchForm]
    nest: nests.Node
    labels: tuple[str, ...] = ()
    weight: str | None = None

    def pack(self, values: Mapping[str, Any]) -> Any:
        """Arranges values, by feature name or mask key, into one element."""
        if self.weight and WEIGHT in values:
            values = {**values, WEIGHT: values[WEIGHT] * _as_float32(values[self.weight])}
        return nests.pack(self.nest, values)


def project(manifest: Manifest, splits: Mapping[str, Split], options: CheckedOptions) -> Projection:
    """The projection that the options ask for, from rows of these splits."""
    schema = manifest.schema
    label = _label(manifest, options.label)
    labels = nests.leaves(label)
    require_present(labels, splits, "label")
    names = chosen_features(schema, splits, options.features)
    left_out = schema.resolve(manifest.label, "label") if options.label is False else labels
    asked = [] if options.features is None else _names("features", options.features)
    weight = _weight(schema, splits, options) if options.weight is not None else []
    names = [name for name in names if name in asked or name not in (*left_out, *weight)]
    if not names and not labels:
        raise UsageError(f"No feature is left to read. Choose from {listed(schema.names)}.")

    found = _forms(schema, list(dict.fromkeys([*names, *labels])), options)
    added = [key for form in found.values() for key in form.masks]
    found = {name: forms.form_of(schema[name]) for name in weight} | found
    weights = [WEIGHT] if options.remainder == "pad" or weight else []
    for key in [*added, *weights]:
        if key in found:
            raise UsageError(
                f"The reader would add {quoted(key)}, but a stored feature has that name. "
                "Leave that feature out with features=[...]."
            )
    inputs = nests.prune(schema.structure, set(names)) if names else nests.flat([])
    if label is None:
        return Projection(found, nests.extend(inputs, added + weights))
    if splits:  # A model that is being exported gets no label.
        _check_padded_labels(manifest, [found[name] for name in labels])
    members = (nests.extend(inputs, added), label, *weights)
    nest = nests.Group("tuple", tuple(range(len(members))), members)
    return Projection(found, nest, tuple(labels), options.weight)


def chosen_features(schema: RowSchema, splits: Mapping[str, Split], features: Any) -> list[str]:
    """The features that a `features` option means; by default, all that every split has."""
    if features is None:
        absent = absent_from(splits.values())
        return [name for name in schema.names if name not in absent]
    names = schema.resolve(_names("features", features), "features")
    require_present(names, splits, "features")
    return names


def require_present(names: Iterable[str], splits: Mapping[str, Split], option: str) -> None:
    for name in names:
        for split_name, split in splits.items():
            if name in split.absent:
                raise UsageError(
                    f"{option}: the split {quoted(split_name)} has no {quoted(name)}, because its "
                    "source lacked it. Read that split without asking for it."
                )


def check_missing(projection: Projection, splits: Mapping[str, Split]) -> None:
    """Raises if a label has missing values, and warns if other features get a default fill."""
    filled = []
    for name, form in projection.forms.items():
        counts = {
            key: split.missing[name]
            for key, split in splits.items()
            if name in split.missing and name not in split.absent
        }
        if not any(counts.values()) or form.feature.fill is not None:
            continue
        if name in projection.labels or name == projection.weight:
            role = "weight" if name == projection.weight else "label"
            raise DataError(
                f"The {role} {quoted(name)} is missing in {sum(counts.values()):,} of the rows of "
                f"{listed(counts)}.\nBuild the dataset without those rows, or declare a `fill` "
                "for it under `features`; or read it as a feature, with masks=True."
            )
        if not form.masks:
            filled.append(name)
    if filled:
        warn(
            f"Values of {listed(filled)} are missing, and come as NaN if they are floats, else as "
            "zero or empty. Pass masks=True to tell them apart, or give them `impute` or a `fill` "
            "in the spec."
        )


def _check_padded_labels(manifest: Manifest, labels: Iterable[BatchForm]) -> None:
    """Refuses a label that is padded with 0 where 0 is also one of its classes."""
    vocabularies = manifest.vocabularies
    for form in labels:
        if form.kind != "padded" or form.masks:
            continue
        name = form.feature.name
        fix = None
        if form.feature.ids and name in vocabularies and not vocabularies[name].get("padded"):
            fix = "Build it with `{vocabulary: {padding: true}}`, or pass"
        elif name in manifest.origin.get("class_names", ()):
            fix = "Pass"
        if fix and form.padding is None:
            raise UsageError(
                f"The label {quoted(name)} would be padded with 0, which is also a class.\n{fix} "
                f"pad_value={{{quoted(name)}: -100}} or masks=True."
            )


def warn(message: str) -> None:
    """Issues a ShardmillWarning that points at the user's own line."""
    frame: Any = sys._getframe()
    level = 1
    while frame.f_back and frame.f_code.co_filename.startswith(os.path.dirname(__file__) + os.sep):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, ShardmillWarning, stacklevel=level)


def _names(option: str, given: Any) -> list[str]:
    if isinstance(given, str):
        return [given]
    if not hasattr(given, "__len__") or not all(isinstance(name, str) for name in given):
        raise option_error(option, "a feature's name or a list of names", given)
    return list(given)


def _label(manifest: Manifest, label: Any) -> nests.Node:
    """The nest for the `label` option: a feature or group for one name, a dict for a list."""
    if label is None or label is False:
        return None
    if label is True:
        if not manifest.label:
            raise UsageError(
                "label=True means the spec's label, but this dataset was built without one. "
                f"Name one of {listed(manifest.schema.names)}."
            )
        label = manifest.label[0] if len(manifest.label) == 1 else manifest.label
    names = tuple(dict.fromkeys(_names("label", label)))
    if not manifest.schema.resolve(names, "label"):
        raise option_error("label", "at least one feature's name", label)
    nodes = tuple(nests.find(manifest.schema.structure, name) or name for name in names)
    return nodes[0] if isinstance(label, str) else nests.Group("dict", names, nodes)


def _weight(schema: RowSchema, splits: Mapping[str, Split], options: CheckedOptions) -> list[str]:
    """Checks the `weight` option, and returns a list of the one feature that it names."""
    names = schema.resolve([str(options.weight)], "weight")
    require_present(names, splits, "weight")
    if names != [options.weight] or not (
        schema[names[0]].is_scalar and schema[names[0]].dtype.is_number
    ):
        raise option_error("weight", "the name of a feature with one number a row", options.weight)
    if options.label is None or options.label is False:
        raise UsageError("weight gives (features, label, weight). Give a label too.")
    return names


def _as_float32(values: Any) -> Any:
    """Casts a tensor, or a NumPy array or scalar, to float32."""
    if isinstance(values, np.ndarray | np.generic):
        return values.astype(np.float32)
    return tensorflow().cast(values, "float32")


def _forms(schema: RowSchema, names: list[str], options: CheckedOptions) -> dict[str, BatchForm]:
    """Each named feature's form in a batch, after the options for padding and masks."""
    found = {name: forms.form_of(schema[name]) for name in names}
    if options.bucket_boundaries and all(form.kind != "ragged" for form in found.values()):
        schema = schema.updated(replace(schema[name], stored_shape=None) for name in names)
    pad = options.pad
    if not (pad is None or isinstance(pad, Mapping) or pad == "longest"):
        raise option_error("pad", '"longest" or {feature: length}', pad)
    if pad is not None and options.batch_size is not None:
        found |= {name: forms.padded(schema[name]) for name in names if forms.can_pad(schema[name])}
    for key, given in pad.items() if isinstance(pad, Mapping) else ():
        items = given if isinstance(given, tuple | list) else [given]
        lengths = [n if n is None else whole_number(f"pad[{quoted(key)}]", n, 0) for n in items]
        for name in schema.resolve(_names("pad", [key]), "pad"):
            form = forms.padded(schema[name], lengths)
            if options.batch_size is None and None in form.shape:
                raise UsageError(
                    f"pad: with no batch_size, give a length for every dimension of {quoted(name)} "
                    f"that varies. It is {schema[name].describe()}."
                )
            if name in found:
                found[name] = form
    if cuts := options.bucket_boundaries:
        found = {name: replace(form, boundaries=tuple(cuts)) for name, form in found.items()}
    for name, form in found.items():
        if form.kind == "padded" and not form.feature.ids:  # Steps' ids keep 0 for padding.
            found[name] = replace(form, padding=form.feature.fill)
    for key, value in (options.pad_value or {}).items():
        for name in (name for name in schema.resolve([key], "pad_value") if name in found):
            if found[name].kind != "padded":
                raise UsageError(
                    f"pad_value: {quoted(name)} isn't padded. If its length varies, give pad= or "
                    "bucket_boundaries= too."
                )
            plain = value.item() if isinstance(value, np.generic) else value
            plain = plain.decode() if isinstance(plain, bytes) else plain
            padding = physical_fill(plain, schema[name].dtype, f"pad_value[{quoted(key)}]")
            found[name] = replace(found[name], padding=padding)
    return {name: forms.masked(form) for name, form in found.items()} if options.masks else found
