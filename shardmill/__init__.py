"""Raw files in, typed and counted GZIP TFRecords out.

Each name is imported on first use, so that a training job never loads Beam and `--help` loads
nothing heavy.
"""

import importlib
from typing import TYPE_CHECKING, Any

from shardmill.schemas.errors import ShardmillError, ShardmillWarning
from shardmill.schemas.extras import full_install
from shardmill.schemas.version import VERSION as __version__

if TYPE_CHECKING:
    from shardmill.beam_pipelines.api import build, save, save_splits
    from shardmill.reader.dataset import Dataset, load, open
    from shardmill.reader.mixture import mix

_HOMES = {
    "Dataset": "reader.dataset",
    "build": "beam_pipelines.api",
    "load": "reader.dataset",
    "mix": "reader.mixture",
    "open": "reader.dataset",
    "save": "beam_pipelines.api",
    "save_splits": "beam_pipelines.api",
}

__all__ = [
    "Dataset",
    "ShardmillError",
    "ShardmillWarning",
    "__version__",
    "build",
    "load",
    "mix",
    "open",
    "save",
    "save_splits",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'shardmill' has no attribute {name!r}")
    with full_install(f"shardmill.{name}"):
        return getattr(importlib.import_module(f"shardmill.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
