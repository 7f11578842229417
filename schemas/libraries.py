"""The libraries whose versions decide a build's bytes."""

import importlib.metadata
import importlib.util

# These decide a shard's bytes, together with the input and the spec.
DECISIVE = ("apache-beam", "deflate", "numpy", "pyarrow", "tensorflow", "tensorflow-transform")


def installed_version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None
