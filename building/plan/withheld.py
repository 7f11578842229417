"""The columns whose values a build stores nowhere: those that its spec drops or hashes."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from shardmill.building.incremental.saved_files import saved_spec
from shardmill.building.inputs.context import BuildContext
from shardmill.schemas.features import RowSchema
from shardmill.schemas.nests import is_under
from shardmill.schemas.spec.sections import as_list
from shardmill.transforms.chains import is_hashed


def dropped_names(context: BuildContext) -> list[str]:
    """The spec's `drop`, and that of the build whose transforms it takes over."""
    return [*context.spec.drop, *as_list(_earlier_spec(context).get("drop") or [])]


def withheld_sources(
    context: BuildContext,
    raw: RowSchema,
    written: RowSchema,
    origins: Mapping[str, Sequence[str]],
    hashes: Collection[str],
) -> list[str]:
    """The raw features that transforms read, and that are hashed, or are dropped text.

    `origins` has the raw features that each transformed one is made from, and `hashes` those of the
    transformed ones that a `preprocessing_fn` makes by hashing.
    """
    transforms = context.spec.transforms or _earlier_spec(context).get("transforms") or {}
    made = (name for name in origins if name in hashes or is_hashed(name, transforms))
    hashed = {source for name in made for source in origins[name]}
    dropped, read = dropped_names(context), {name for own in origins.values() for name in own}
    texts = {name for name in read if raw[name].dtype.is_text and is_under(name, dropped)}
    unchanged = written.by_name.keys() - origins.keys()
    return sorted((hashed | texts) - unchanged)


def _earlier_spec(context: BuildContext) -> dict[str, Any]:
    return saved_spec(context.previous.fitted.stored) if context.previous.fitted else {}
