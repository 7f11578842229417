"""Builds that add no row, but are made from another: by a rollback, a deletion or an expiry."""

from dataclasses import replace

from shardmill.records import names, schema_proto, tfds_metadata
from shardmill.records.example.layout import layout_of
from shardmill.records.files import storage
from shardmill.records.manifest import FORMAT_VERSION, Ledger, Manifest, Stored
from shardmill.records.versions.publish import Draft
from shardmill.schemas.version import VERSION

# These files describe the rows that one build read, or name its shards.
_NOT_COPIED = (
    names.REJECTS_FILE, names.TFDS_INFO_FILE, names.TFDS_FEATURES_FILE,
    f"{names.STATISTICS_FOLDER}/added.arrow", f"{names.STATISTICS_FOLDER}/before.arrow",
)  # fmt: skip
# What is kept of a manifest's `origin`. With it, a rerun of the same build still does nothing.
_ORIGIN = (
    "spec", "sources", "source_files", "source_bytes", "fingerprint", "code", "inherits", "tables",
    "appends",
    "side_tables", "class_names", "tokenizers", "tokenized_with", "rules", "sampled_splits",
)  # fmt: skip


def revised(earlier: Stored, draft: Draft, action: str, ledger: Ledger) -> Manifest:
    """The manifest of a new build with the rows of `earlier`. Its files are yet to be written."""
    manifest = earlier.manifest
    origin = {key: manifest.origin[key] for key in _ORIGIN if key in manifest.origin}
    origin |= {"shardmill": VERSION, "action": action, "appended_to": None, "notes": []}
    manifest = replace(manifest, build=draft.build, created=draft.created, origin=origin)
    return replace(manifest, ledger=ledger, files={}, format_version=FORMAT_VERSION)


def copy_files(
    earlier: Stored, manifest: Manifest, draft: Draft, left_out: tuple[str, ...] = ()
) -> None:
    """Copies an earlier build's spec, schema, transforms and so on into the draft.

    Files whose names begin with one of `left_out` are skipped.
    """
    own = (path.partition("/")[2] for path in earlier.manifest.files)
    wanted = [name for name in own if not name.startswith((*_NOT_COPIED, *left_out))]
    sources = {storage.join(earlier.directory, name): name for name in wanted}
    storage.for_each(lambda at: draft.write(sources[at], earlier.read(sources[at]) or b""), sources)
    for name, content in tfds_metadata.files_for(manifest, layout_of(manifest.schema)).items():
        draft.write(name, content)


def write_schema(manifest: Manifest, folder: str) -> None:
    """Writes a build's Schema proto and TFDS metadata where other tools look for them."""
    layout = layout_of(manifest.schema)
    absent = {name: split.absent for name, split in manifest.splits.items()}
    text = schema_proto.to_text(schema_proto.to_proto(manifest.schema, layout, absent))
    for place in ["", *([names.TRANSFORMED_METADATA] if manifest.transform else [])]:
        storage.write(storage.join(folder, place, names.SCHEMA_FILE), text)
    for name, content in tfds_metadata.files_for(manifest, layout).items():
        storage.write(storage.join(folder, name), content)
