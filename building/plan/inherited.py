"""What a build takes over from a dataset that is its source: its label and its transforms."""

from dataclasses import replace

from shardmill.building.inputs.context import BuildContext
from shardmill.graphs.description import GraphDescription, description_of
from shardmill.records.files import storage
from shardmill.records.manifest import Stored
from shardmill.records.versions.opening import open_manifest
from shardmill.schemas.errors import listed
from shardmill.schemas.features import Feature, RowSchema
from shardmill.sources.format import Note
from shardmill.sources.formats.dataset_files import StoredDataset


def source_builds(context: BuildContext) -> list[Stored]:
    """The builds of the Shardmill datasets that the source names.

    An append gets none, since it keeps the label and transforms of its own dataset.
    """
    files = () if context.previous.is_append else context.inputs.files
    paths = dict.fromkeys(file.path for file in files if file.format == StoredDataset.name)
    return [open_manifest(path) for path in paths]


def source_label(context: BuildContext) -> tuple[str, ...]:
    """The label that the source's datasets agree on, unless the spec transforms it.

    A step treats a label differently, so a transformed one has to be named again.
    """
    labels = {stored.manifest.label for stored in source_builds(context)}
    label = labels.pop() if len(labels) == 1 else ()
    return () if any(name in context.spec.transforms for name in label) else label


def source_transforms(
    context: BuildContext, schema: RowSchema, mapped: set[str]
) -> tuple[Stored, GraphDescription] | Note | None:
    """The build whose transforms still give the features of `schema`, or why there is none.

    `mapped` are the features that a map has changed.
    """
    spec = context.spec
    if (stored := next((s for s in source_builds(context) if s.manifest.transform), None)) is None:
        return None
    described, before = description_of(stored.manifest), stored.manifest.schema
    made = [name for name in described.needs if name in schema and name in before]
    if not made:
        return None
    passed = {n: raw for n, raw in described.passed.items() if n in schema and n in before}
    changed = [n for n in made if n in mapped or not _is_alike(schema[n], before[n])]
    changed += [n for n in passed if not _is_alike(schema[n], before[n])]
    added = [f for f in schema.features if f.name not in made and f.name not in passed]
    changed += [f.name for f in added if f.name in described.raw or f.name in described.output]
    if spec.transforms or spec.preprocessing_fn or spec.fitted_from:
        why = "this spec has transforms of its own"
    elif any(file.path != stored.directory for file in context.inputs.files):
        why = "the source has other rows too"
    elif changed:
        why = f"this build changes {listed(changed, 3)}"
    else:
        kept = replace(
            described,
            needs={name: described.needs[name] for name in made},
            passed=passed,
            vocabularies={
                n: v for n, v in described.vocabularies.items() if n not in before or n in schema
            },
        )
        return stored, kept.passing(added)
    text = (
        f"the transforms and vocabularies of {storage.shown(stored.root)} are not kept, since "
        f"{why}. So `transform` and `export` take the values that it stores, and not raw ones"
    )
    return Note(text, warning=True)


def _is_alike(one: Feature, other: Feature) -> bool:
    return (one.dtype, one.kind, one.shape) == (other.dtype, other.kind, other.shape)
