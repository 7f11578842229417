"""A function or class of the user's, which any process can load."""

import contextlib
import hashlib
import os
import sys
import threading
import traceback
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from types import CodeType, ModuleType
from typing import Any

import cloudpickle

from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.schemas.errors import ShardmillError, UsageError, quoted, suggestion
from shardmill.schemas.spec.connections import masked
from shardmill.schemas.spec.objects import with_code_named
from shardmill.user_code import modules
from shardmill.user_code.exits import ExitCalled, exits_raised
from shardmill.user_code.files import files_beside, is_users, loaded_users_files

_registering = threading.Lock()


@dataclass(frozen=True)
class UserCode:
    """A reference to a user's code. `where` and `role` are what messages call it.

    Attributes:
      target: A file's path, a module's name, or the object itself.
      root: The folder from which it imports its siblings.
      shown_root: What messages call that folder, wherever a worker keeps its copy.
      home: `target` as the spec names it, which for a fetched file is its URL.
      build: An id of the build. All code with the same id shares the modules that it loads.
      files: The user's files that it imports, itself included, by their paths below a root.
      sources: The content of such files, for a worker that hasn't their folder.
      is_isolated: Whether it imports those files anew, even if this process has imported them.
      hidden: The spec's `hidden` texts, which the code's errors may repeat.
    """

    target: Any
    name: str
    where: str
    role: str
    root: str = ""
    shown_root: str = ""
    home: str = ""
    build: str = ""
    files: dict[str, str] = field(default_factory=dict)
    sources: dict[str, bytes] = field(default_factory=dict)
    is_isolated: bool = True
    hidden: dict[str, str] = field(default_factory=dict)

    @property
    def is_named(self) -> bool:
        return isinstance(self.target, str)

    def hashes(self) -> dict[str, str]:
        """The SHA-256 of each of the code's `files`, by the path at which a later build finds it.

        Code given as an object has one entry, under its name: the hash of its bytecode.
        """
        if not self.is_named:
            digest = hashlib.sha256(repr([_essentials(code) for code in self._bytecode]).encode())
            return {f"the {self.role} {with_code_named(self.target)}": digest.hexdigest()}
        return {self._at_home(path): storage.sha256(path) for path in self.files.values()}

    def loaded_hashes(self) -> dict[str, str]:
        """Like `hashes`, but of every file of the user's that this process has loaded."""
        return {self._at_home(p): storage.sha256(p) for p in loaded_users_files().values()}

    @contextlib.contextmanager
    def importable(self) -> Iterator[None]:
        """A block to run the code in: it can import the files beside it, and can't exit."""
        with contextlib.ExitStack() as held:
            held.enter_context(self._exits_refused())
            if self.is_named:
                own = modules.modules_of(self._folder, self.build)
                held.enter_context(own.importable(self._module_names))
            yield

    def load(self) -> Any:
        """Returns the function or class, running the user's file first if this build hasn't."""
        if not self.is_named:
            return self.target
        target = self.target
        if target.endswith(".py"):
            target = os.path.join(self._folder, os.path.basename(target))
        own = modules.modules_of(self._folder, self.build)
        with self._exits_refused():
            try:
                module = own.load(target, self.home, self._module_names)
            except (Exception, SystemExit) as error:
                raise self.failure(error) from None
        if not hasattr(module, self.name):
            known = [n for n, value in vars(module).items() if callable(value) and n[0] != "_"]
            raise UsageError(
                f"{self.where}: {storage.shown(self.home)} has no function or class "
                f"{quoted(self.name)}. {suggestion(self.name, known)}"
            )
        return getattr(module, self.name)

    def load_callable(self) -> Any:
        if not callable(found := self.load()):
            raise UsageError(
                f"{self.where}: {quoted(self.name)} is a {type(found).__name__}, which can't be "
                "called. Name a function."
            )
        return found

    def blame(self, error: BaseException) -> str:
        """A message for an error, which points at the user's own line and not at a library's."""
        place = self._place_of(error)
        text = masked(str(getattr(error, "message", error)), self.hidden).strip()[:800]
        if isinstance(error, SyntaxError) and error.filename:
            place, text = f"{self._shown(error.filename)}, line {error.lineno}", error.msg
        return f"{place}: the {self.role} failed with {type(error).__name__}" + (
            f": {text}" if text else ""
        )

    def failure(self, error: BaseException) -> UsageError:
        return UsageError(self.blame(error))

    def shared(self, *, portable: bool = False) -> Shared["UserCode"]:
        """The code, ready to be sent to another process; if `portable`, also to another machine."""
        code = self
        if portable and self.is_named and self.files:
            files = files_beside(self.root) | self.files
            code = replace(self, sources={n: storage.read(p) for n, p in sorted(files.items())})
        with contextlib.ExitStack() as undo:
            undo.enter_context(_registering)
            for module in users_modules() if portable and not self.is_named else ():
                if module.__name__ not in cloudpickle.list_registry_pickle_by_value():
                    cloudpickle.register_pickle_by_value(module)
                    undo.callback(cloudpickle.unregister_pickle_by_value, module)
            try:
                return Shared(code)
            except Exception as error:
                raise UsageError(
                    f"{self.where}: the {self.role} can't be sent to another process ({error}). "
                    "Put it in a file, and name it as `FILE.py:NAME`."
                ) from None

    @contextlib.contextmanager
    def _exits_refused(self) -> Iterator[None]:
        try:
            with exits_raised():
                yield
        except ExitCalled as call:
            raise ShardmillError(
                f"{self._place_of(call)}: the {self.role} called os._exit({call}), so nothing was "
                "published. Have it return, or raise an error."
            ) from None

    def _place_of(self, error: BaseException) -> str:
        frames = traceback.extract_tb(error.__traceback__)
        # A notebook's cell has no file, and nor has pickled code on another machine.
        own = {code.co_filename for code in self._bytecode}
        own |= {frame.filename for frame in frames if is_users(frame.filename)}
        frame = next((frame for frame in reversed(frames) if frame.filename in own), None)
        return f"{self._shown(frame.filename)}, line {frame.lineno}" if frame else self.where

    @property
    def _bytecode(self) -> list[CodeType]:
        """The code objects of a target that is a function, or of the methods of its class."""
        target = getattr(self.target, "func", self.target)
        kind = target if isinstance(target, type) else type(target)
        return [m.__code__ for m in (target, *vars(kind).values()) if hasattr(m, "__code__")]

    @property
    def _module_names(self) -> set[str]:
        """The module names of `files` and of their packages. Empty unless `is_isolated`."""
        paths = [name.removesuffix(".py").split("/") for name in self.files if self.is_isolated]
        return {".".join(parts[: at + 1]) for parts in paths for at in range(len(parts))}

    @property
    def _folder(self) -> str:
        """The folder to import from: `root`, or a temporary folder that holds `sources`."""
        return (
            modules.write_temporary_folder(tuple(self.sources.items())).name
            if self.sources
            else self.root
        )

    def _at_home(self, path: str) -> str:
        """The URL from which a local file was fetched, or else the file's own path."""
        is_fetched = storage.is_remote(self.home)
        return path.replace(self.root, os.path.dirname(self.home), 1) if is_fetched else path

    def _shown(self, path: str) -> str:
        if self.is_named and path.startswith(f"{self._folder}/"):
            return os.path.join(self.shown_root, os.path.relpath(path, self._folder))
        return storage.shown(path)


def _essentials(code: Any) -> Any:
    """The parts of a code object that say what it does, without its file and line numbers.

    Sets among its constants are sorted, since their order differs from run to run.
    """
    if isinstance(code, CodeType):
        return code.co_code, code.co_names, [_essentials(constant) for constant in code.co_consts]
    return sorted(map(repr, code)) if isinstance(code, frozenset) else code


def users_modules() -> list[ModuleType]:
    """The loaded modules that are the user's own, which a worker elsewhere can't import."""
    return [sys.modules[n] for n in loaded_users_files() if sys.modules[n].__name__ == n]
