"""The libraries that only some users need, and the commands that install them."""

import contextlib
import importlib
import importlib.util
import shlex
import sys
from collections.abc import Iterator
from typing import Any

from shardmill.schemas.errors import UsageError


def import_optional(module: str, extra: str, what: str) -> Any:
    """Imports an optional module, or raises a UsageError that says `what` needs the `extra`."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{what} needs {error.name or module}. Install it with `{install_command(extra)}`."
        ) from None


def is_installed(module: str) -> bool:
    return module in sys.modules or importlib.util.find_spec(module) is not None


def require_tfx(module: str, what: str) -> None:
    """Raises unless `module`, which is tensorflow-transform's or tfx-bsl's, is installed."""
    if not is_installed(module):
        raise UsageError(
            f"{what} needs {module}, which the reader's install lacks, and which has no wheel for "
            "Linux on ARM.\nRun `pip install .` in Shardmill's folder, on x86-64 or on a Mac."
        )


def install_command(extra: str) -> str:
    """The pip command that installs the libraries of one of the package's extras.

    It names those libraries, and not `shardmill[extra]`, since that name on PyPI is not ours.
    """
    import importlib.metadata

    wanted = (line.partition(";") for line in importlib.metadata.requires("shardmill") or ())
    return shlex.join(["pip", "install", *(own for own, _, when in wanted if f'"{extra}"' in when)])


@contextlib.contextmanager
def full_install(what: str) -> Iterator[None]:
    """Explains an import that fails because only the reader is installed."""
    try:
        yield
    except ModuleNotFoundError as error:
        import importlib.metadata

        if not importlib.metadata.version("shardmill").endswith("+reader"):
            raise
        raise UsageError(
            f"{what} needs {error.name}, and only Shardmill's reader is installed. For all of it, "
            "run `pip install .` in Shardmill's folder, or give pip its git URL."
        ) from None
