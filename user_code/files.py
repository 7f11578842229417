"""Tells a user's own Python files from libraries', and finds those that a file imports."""

import ast
import contextlib
import csv
import functools
import importlib.metadata
import importlib.util
import os
import sys
import sysconfig
from collections.abc import Iterator, Sequence
from importlib.machinery import PathFinder
from pathlib import Path

from shardmill.records.files import storage
from shardmill.schemas.packages import MOUNTED

_INSTALL_FOLDERS = {"site-packages", "dist-packages"}


def is_users(path: str) -> bool:
    """Whether a file is the user's own, and not part of Python, a library or Shardmill."""
    full = os.path.abspath(path)
    # By name, since PYTHONPATH or a .pth file may add another environment's libraries.
    is_installed = not _INSTALL_FOLDERS.isdisjoint(full.split(os.sep))
    if is_installed or full.startswith(_library_folders()) or not os.path.isfile(full):
        return False
    # `pip install --target` fills a folder of any name, which may hold the user's own files too.
    return not any(full in _installed_in(str(folder)) for folder in Path(full).parents)


def loaded_users_files() -> dict[str, str]:
    """The file of each loaded module that is the user's own, by the module's name.

    The temporary modules that TensorFlow's AutoGraph writes are left out.
    """
    paths = {n: getattr(m, "__dict__", {}).get("__file__") for n, m in list(sys.modules.items())}
    written = (name for name in paths if not name.startswith("__autograph_generated_"))
    return {name: path for name in written if (path := paths[name]) and is_users(path)}


def files_of(module: str, roots: Sequence[str]) -> dict[str, str]:
    """The user's files that importing a module runs, by their paths below one of the `roots`."""
    parts = module.split(".")
    found: dict[str, str] = {}
    for depth in range(1, len(parts) + 1):
        stem = "/".join(parts[:depth])
        places = ((root, name) for root in roots for name in (f"{stem}/__init__.py", f"{stem}.py"))
        if place := next((p for p in places if is_users(os.path.join(*p))), None):
            found[place[1]] = os.path.join(*place)
    return found


def with_imports(files: dict[str, str], roots: Sequence[str]) -> dict[str, str]:
    """The given files, and all other files of the user's that they import, however indirectly.

    Import statements are found by parsing, so none of the files is run.
    """
    found, pending = dict(files), list(files)
    while pending:
        for module in _imports(name := pending.pop(), found[name]):
            new = {n: path for n, path in files_of(module, roots).items() if n not in found}
            found |= new
            pending += new
    return found


def files_beside(root: str) -> dict[str, str]:
    """The Python files in a folder and in its packages, by their paths below it."""
    found: dict[str, str] = {}
    for folder, children, names in os.walk(root):
        children[:] = [n for n in children if os.path.isfile(f"{folder}/{n}/__init__.py")]
        paths = (os.path.join(folder, name) for name in names if name.endswith(".py"))
        found |= {os.path.relpath(path, root): path for path in paths if os.path.isfile(path)}
    return found


def origin_of(module: str, root: str) -> str | None:
    """The file of a module, the user's or a library's, found without importing any package."""
    top, *inner = module.split(".")
    with contextlib.suppress(ValueError):  # For a module that was made in memory.
        found = PathFinder.find_spec(top, [root, *sys.path]) or importlib.util.find_spec(top)
        for name in inner:
            folders = found.submodule_search_locations if found else None
            found = PathFinder.find_spec(name, list(folders or ()))
        return found.origin if found else None
    return None


def may_define(path: str, name: str) -> bool:
    """False if the file has a syntax error, or if its top level nowhere mentions the name."""
    try:
        code = compile(storage.read(path), path, "exec", dont_inherit=True)
    except (SyntaxError, ValueError):
        return False
    return name in code.co_names or ("*",) in code.co_consts


def _imports(name: str, path: str) -> Iterator[str]:
    """Yields the dotted name of everything that a file imports. `name` is its relative path."""
    try:
        tree = ast.parse(storage.read(path))
    except (SyntaxError, ValueError):  # Loading the file says where.
        return
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            package = name.split("/")[: -node.level] if node.level else []
            package += [node.module] if node.module else []
            yield from (".".join([*package, alias.name]) for alias in node.names)


def _installed_in(folder: str) -> frozenset[str]:
    """The files that an installer has put into a folder."""
    try:
        return _recorded_files(folder, os.stat(folder).st_mtime_ns)
    except OSError:
        return frozenset()


@functools.lru_cache(256)
def _recorded_files(folder: str, modified: int) -> frozenset[str]:
    """Reads the installers' records. `modified` is in the cache's key, for later installations."""
    records = (own.read_text("RECORD") for own in importlib.metadata.distributions(path=[folder]))
    rows = (row for record in records if record for row in csv.reader(record.splitlines()))
    return frozenset(os.path.join(folder, row[0]) for row in rows if row)


@functools.cache
def _library_folders() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib")]
    for name in ("shardmill", *(f"shardmill.{folder}" for folder in MOUNTED)):
        folders += importlib.import_module(name).__path__
    return tuple(f"{folder}/" for folder in folders)
