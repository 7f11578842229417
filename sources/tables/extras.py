"""Imports the libraries that only some sources need."""

import importlib
from typing import Any

from shardmill.schemas.errors import UsageError


def needed(module: str, extra: str, what: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{what} needs {error.name or module}. "
            f"Install it with `pip install 'shardmill[{extra}]'`."
        ) from None
