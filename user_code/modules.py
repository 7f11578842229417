"""Runs users' files as modules: once for each build, and apart from those of the host program.

A notebook may hold an older version of a file, and two folders may each have a `utils.py`. So a
folder's modules are in `sys.modules` only while its code runs.
"""

import contextlib
import functools
import hashlib
import importlib
import os
import sys
import tempfile
import threading
from collections.abc import Iterable, Iterator
from types import ModuleType

from shardmill.records.files import storage
from shardmill.user_code.files import is_users

# A user's file may well be called transforms.py or schemas.py, or share a library's name.
_PRIVATE_MODULE = "_shardmill_user_code"
_lock = threading.RLock()
_has_run = False


class Modules:
    """The modules that one build has loaded from one folder."""

    def __init__(self, root: str) -> None:
        self._root, self._blocks = root, 0
        self._names: set[str] = set()
        self._targets: dict[str, ModuleType] = {}
        self._own: dict[str, ModuleType] = {}
        self._hidden: dict[str, ModuleType] = {}
        self._before: set[str] = set()

    def load(self, target: str, home: str, names: Iterable[str]) -> ModuleType:
        """Loads a file's path or a module's name as a module, once.

        `home` identifies the file in every process, and `names` are as for `importable`.
        """
        global _has_run
        with _lock, self.importable(names):
            _has_run = True
            if target not in self._targets:
                importlib.invalidate_caches()
                is_file = target.endswith(".py")
                module = _run_file(target, home) if is_file else importlib.import_module(target)
                self._targets[target] = module
            return self._targets[target]

    @contextlib.contextmanager
    def importable(self, names: Iterable[str]) -> Iterator[None]:
        """A context manager that puts the folder first on `sys.path`.

        Inside it, the host program's modules of these `names` are hidden from `sys.modules`.

        Several threads may be in such a block at once.
        """
        with _lock:
            self._names.update(names)
            self._blocks += 1
            if self._blocks == 1:
                self._enter()
        try:
            yield
        finally:
            with _lock:
                self._blocks -= 1
                if not self._blocks:
                    self._leave()

    def _enter(self) -> None:
        taken = [n for n in {*self._names, *self._own} if _is_users(sys.modules.get(n))]
        self._hidden = {name: sys.modules.pop(name) for name in taken}
        self._before = set(sys.modules)
        sys.modules.update({n: own for n, own in self._own.items() if n not in self._before})
        sys.path.insert(0, self._root)

    def _leave(self) -> None:
        with contextlib.suppress(ValueError):
            sys.path.remove(self._root)
        for name in set(sys.modules) - self._before:
            module = sys.modules.get(name)
            is_inside = str(_file_of(module)).startswith(f"{self._root}/")
            is_own = (name in self._names or is_inside) and not name.startswith(_PRIVATE_MODULE)
            if is_own and _is_users(module):
                self._own[name] = sys.modules.pop(name)
        sys.modules.update(self._hidden)


def has_run_user_code() -> bool:
    """Whether this process has run a user's file, which may have started any library's threads."""
    return _has_run


def modules_of(root: str, build: str) -> Modules:
    """The `Modules` of a folder in a build. Only those of the latest build are kept."""
    with _lock:
        return _of_build(build).setdefault(root, Modules(root))


@functools.lru_cache(maxsize=1)
def _of_build(build: str) -> dict[str, Modules]:
    return {}


@functools.cache
def write_temporary_folder(
    sources: tuple[tuple[str, bytes], ...],
) -> tempfile.TemporaryDirectory[str]:
    """Writes files, given by name and content, to a folder that lasts until the process ends."""
    folder = tempfile.TemporaryDirectory(prefix="shardmill-code-")
    for name, content in sources:
        storage.write(os.path.join(folder.name, name), content)
    return folder


def _file_of(module: ModuleType | None) -> str | None:
    path: str | None = getattr(module, "__dict__", {}).get("__file__")
    return path


def _is_users(module: ModuleType | None) -> bool:
    """Whether a module is the user's own, and so may be taken out of `sys.modules`.

    A compiled extension never counts, since it can't be loaded twice. A package without an
    __init__.py has no file to judge by, and always counts.
    """
    if path := _file_of(module):
        return path.endswith(".py") and is_users(path)
    return "__path__" in getattr(module, "__dict__", {})


def _run_file(path: str, home: str) -> ModuleType:
    """Runs a file as a new module.

    The file is compiled anew, since Python's bytecode cache misses an edit within the same second.
    """
    name = f"{_PRIVATE_MODULE}_{hashlib.sha256(home.encode()).hexdigest()[:8]}"
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = path
    exec(compile(storage.read(path), path, "exec", dont_inherit=True), vars(module))
    return module
