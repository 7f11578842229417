"""The libraries that only some users need, and the commands that install them."""

import importlib
import importlib.metadata
import shlex
from typing import Any

from shardmill.schemas.errors import UsageError


def needed(module: str, extra: str, what: str) -> Any:
    """Imports a module, or says that `what` needs it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{what} needs {error.name or module}. Install it with `{install_command(extra)}`."
        ) from None


def install_command(extra: str) -> str:
    """It names the extra's own libraries, since the name `shardmill` on PyPI is not ours."""
    wanted = (line.partition(";") for line in importlib.metadata.requires("shardmill") or ())
    return shlex.join(["pip", "install", *(own for own, _, when in wanted if f'"{extra}"' in when)])
