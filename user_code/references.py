"""Resolves what a spec gives for a piece of code: `FILE.py:NAME`, `MODULE:NAME` or an object."""

import os
import re
import secrets
import sys
from dataclasses import dataclass, field, replace
from typing import Any

from shardmill.records.files import storage
from shardmill.records.files.sharing import Shared
from shardmill.schemas.errors import UsageError, quoted
from shardmill.schemas.spec.file import SpecFile
from shardmill.schemas.spec.hiding import harmless_path
from shardmill.schemas.spec.objects import is_code
from shardmill.user_code import modules
from shardmill.user_code.code import UserCode
from shardmill.user_code.files import files_of, may_define, origin_of, with_imports

_REFERENCE = re.compile(r"(.+\.py|[\w.]+):\w+")


def is_reference(value: Any) -> bool:
    """Whether this names a user's code, or is meant to, where a built-in name could stand."""
    return is_code(value) or (isinstance(value, str) and (":" in value or value.endswith(".py")))


@dataclass
class CodeFinder:
    """Finds the code of one build.

    Attributes:
      portable: Whether the code must carry its files, for workers on other machines.
      hashes: The `UserCode.hashes` of all code found so far.
      roles: What that code is for, such as "format function".
    """

    spec_file: SpecFile
    portable: bool = False
    hashes: dict[str, str] = field(default_factory=dict)
    roles: set[str] = field(default_factory=set)
    _build: str = field(default_factory=lambda: secrets.token_hex(8))

    def find(self, reference: Any, where: str, role: str) -> UserCode:
        """Resolves a reference to a user's code, and records its hashes and its role.

        Raises UsageError for a wrong name. The user's file is run only if the name seems wrong.
        """
        self.roles.add(role)
        hidden = self.spec_file.hidden
        if not isinstance(reference, str):
            code = UserCode(reference, "", where, role, hidden=hidden)
            for name, digest in code.hashes().items():  # Two lambdas have one name.
                self.hashes[name] = self.hashes.get(name, "") + digest
            return code
        if not _REFERENCE.fullmatch(reference):
            raise UsageError(
                f"{where}: {quoted(harmless_path(reference))} names no {role}. Write "
                "`FILE.py:NAME` or `package.module:NAME`. If an earlier build got a Python object, "
                "give it again."
            )
        target, _, name = reference.rpartition(":")
        code = UserCode(target, name, where, role, home=target, build=self._build, hidden=hidden)
        code = self._in_file(code) if target.endswith(".py") else self._in_module(code)
        self.hashes |= code.hashes()
        return code

    def shared(self, reference: Any, where: str, role: str) -> Shared[UserCode]:
        """Finds code, and wraps it for sending to workers.

        An object is always made portable, since even a local worker may lack its module.
        """
        code = self.find(reference, where, role)
        return code.shared(portable=self.portable or not code.is_named)

    def _in_file(self, code: UserCode) -> UserCode:
        home = storage.locate(code.target, self.spec_file.folder)
        if not storage.is_file(home):
            raise UsageError(
                f"{code.where}: there is no file {storage.shown(home)}. "
                "Write `FILE.py:NAME`, with the path relative to the spec."
            )
        path = _download(home) if storage.is_remote(home) else home
        root, name = os.path.split(path)
        code = replace(
            code,
            target=path,
            root=root,
            shown_root=os.path.dirname(storage.shown(home)),
            home=home,
            files=with_imports({name: path}, _roots(root)),
        )
        if not may_define(path, code.name):
            code.load()
        return code

    def _in_module(self, code: UserCode) -> UserCode:
        root = self.spec_file.folder
        files = with_imports(files_of(code.target, _roots(root)), _roots(root))
        shown_root = os.path.dirname(storage.shown(storage.join(root, code.target)))
        code = replace(code, root=root, shown_root=shown_root, files=files)
        if origin := origin_of(code.target, root):
            is_likely = not origin.endswith(".py") or may_define(origin, code.name)
        else:  # A library that this machine lacks may be installed on the workers.
            is_likely = self.portable and not files
        if not is_likely:
            code.load()
        return code


def _roots(root: str) -> list[str]:
    return [root, *map(os.path.abspath, sys.path)]


def _download(url: str) -> str:
    """Downloads a Python file and those beside it from a store. Returns its local path."""
    folder, name = os.path.split(url)
    names = (n for n in storage.store_of(url).names_in(folder) if n.endswith(".py"))
    sources = tuple((n, storage.read(storage.join(folder, n))) for n in names)
    return os.path.join(modules.write_temporary_folder(sources).name, name)
