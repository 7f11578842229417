"""The names of all files that a build writes. docs/format.md says what each holds."""

import re

# The dataset's commit point, and each build's own copy of it.
MANIFEST = "manifest.json"
BUILD_MANIFEST = "build.json"
BUILD_ID = re.compile(r"\d{8}T\d{6}Z-[0-9a-f]{8}")
TAGS_FOLDER = "_tags"
# On a file system, it is there while something is being published or removed.
LOCK = "_lock"

# The rest lie in a build's folder.
SPLIT_PREFIX = "Split-"
INDEX_FOLDER = "index"
STATISTICS_FOLDER = "statistics"
PARTITIONS_FOLDER = "partitions"
EVENTS_FOLDER = "events"
TOKENIZERS_FOLDER = "tokenizers"
SCHEMA_FILE = "schema.pbtxt"
SPEC_FILE = "spec.yaml"
INPUTS_FILE = "inputs.json"
TYPES_FILE = "source_types.json"
REJECTS_FILE = "rejects.jsonl"
TFDS_INFO_FILE, TFDS_FEATURES_FILE = "dataset_info.json", "features.json"
# tensorflow-transform's layout of a saved graph.
TRANSFORM_FN, RAW_METADATA, TRANSFORMED_METADATA = GRAPH_FOLDERS = (
    "transform_fn", "metadata", "transformed_metadata",
)  # fmt: skip
ASSET_MAP = "asset_map"
# These are there only while the build runs.
SCRATCH = "_scratch"
HEARTBEAT = "_running"
# Only a draft that has this file can be published. `gc` removes it before any other.
DRAFT_MARK = f"{SCRATCH}/draft"

_FILES = (
    SCHEMA_FILE, SPEC_FILE, INPUTS_FILE, TYPES_FILE, REJECTS_FILE, TFDS_INFO_FILE,
    TFDS_FEATURES_FILE, f"{RAW_METADATA}/{SCHEMA_FILE}", f"{TRANSFORMED_METADATA}/{SCHEMA_FILE}",
    f"{TRANSFORMED_METADATA}/{ASSET_MAP}",
)  # fmt: skip
# What a killed build may leave beside the files that its manifest lists.
TEMPORARY = re.compile(rf"{HEARTBEAT}|{SCRATCH}/.+")
# Every path that a build writes in its folder. A killed build has no list of its files.
WRITTEN = re.compile(
    "|".join(
        [
            rf"{SPLIT_PREFIX}([^/]+)/\1-\d{{5,}}-of-\d{{5,}}\.tfrecord(\.gz)?",
            rf"{INDEX_FOLDER}/[^/]+\.index|{STATISTICS_FOLDER}/.+",
            rf"{PARTITIONS_FOLDER}/[a-z]+-\d+\.(jsonl|arrow)",
            rf"{EVENTS_FOLDER}/[a-z]+(-\d+)+\.(jsonl|arrow)",
            rf"{TRANSFORM_FN}/((saved_model|fingerprint)\.pb|(assets(\.extra)?|variables)/.+)",
            rf"{TOKENIZERS_FOLDER}/\d+\.json",
            *map(re.escape, _FILES),
            TEMPORARY.pattern,
        ]
    )
)


def shard_path(build: str, split: str, stem: str, *, compressed: bool) -> str:
    """A shard's path from the dataset's folder. `stem` is as in `train-00000-of-00004`."""
    return f"{build}/{SPLIT_PREFIX}{split}/{stem}.tfrecord{'.gz' if compressed else ''}"


def index_path(build: str, stem: str) -> str:
    return f"{build}/{INDEX_FOLDER}/{stem}.index"


def tokenizer_path(number: int) -> str:
    """The path, from the build's folder, of the tokenizer of the spec's map with this number."""
    return f"{TOKENIZERS_FOLDER}/{number}.json"
