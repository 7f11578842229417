"""Sends a value to workers so that each process holds one copy of it.

Beam gives each thread its own copy of a side input, and with it its own lookup tables.
`apache_beam.utils.shared` avoids that too, but it keeps the last value alive for good, and it
takes locks that a forked worker may inherit while they are held.
"""

import io
import marshal
import pickle
import secrets
import sys
import threading
import weakref
from types import CodeType
from typing import Any, Generic, TypeVar

import cloudpickle
from google.protobuf import descriptor, descriptor_pool

from shardmill.records.files import storage
from shardmill.records.files.sealing import Seal

T = TypeVar("T")


class Shared(Generic[T]):
    """A value that is pickled once, and is unpickled only where `value` is asked for."""

    def __init__(self, value: T, scratch: str | None = None) -> None:
        """Pickles `value`. With `scratch`, it is sealed in a file there, and doesn't travel."""
        self._loaded, self._seal = {"value": value}, Seal()
        self._name, self._pickled = secrets.token_hex(8), _pickled(value)
        if scratch:
            self._name = storage.unique(scratch, "shared")
            storage.write(self._name, self._seal.encrypt(self._pickled))
            self._pickled = b""
        _alive[self._name] = self

    @staticmethod
    def at(path: str, seal: Seal) -> "Shared[Any]":
        """A value that is read from `path` on first use. `save` must have written it by then."""
        return _revive(path, b"", seal)

    def save(self, path: str, scratch: str, seal: Seal) -> None:
        with storage.create_whole(path, scratch, flushed=False) as file:
            file.write(seal.encrypt(self._pickled))

    @property
    def value(self) -> T:
        if not self._loaded:
            if self._pickled:
                value = pickle.loads(self._pickled)
            else:
                value = self._seal.loads(storage.read(self._name))
            self._loaded.setdefault("value", value)
        return self._loaded["value"]

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (self._name, self._pickled, self._seal)


_alive: weakref.WeakValueDictionary[str, Shared[Any]] = weakref.WeakValueDictionary()


def _revive(name: str, pickled: bytes, seal: Seal) -> Shared[Any]:
    """Unpickles a `Shared`, or gives the copy that this process already has under that name."""
    copy = Shared.__new__(Shared)
    copy._loaded, copy._name, copy._pickled, copy._seal = {}, name, pickled, seal
    return _alive.setdefault(name, copy)


class _Pickler(cloudpickle.Pickler):
    """cloudpickle, extended to the objects that Beam's pickler takes: users' code may hold them."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which errors give.
            return marshal.loads, (marshal.dumps(value),)
        if type(value) in _LOCKS:
            return _LOCKS[type(value)], ()
        if value is getattr(sys.modules.get("absl.flags"), "FLAGS", self):
            return _absl_flags, ()
        if isinstance(value, descriptor.EnumDescriptor):
            return _enum_descriptor, (value.full_name,)
        return super().reducer_override(value)


_LOCKS = {type(make()): make for make in (threading.Lock, threading.RLock)}


def _pickled(value: Any) -> bytes:
    _Pickler(file := io.BytesIO()).dump(value)
    return file.getvalue()


def _absl_flags() -> Any:
    from absl import flags

    return flags.FLAGS


def _enum_descriptor(name: str) -> Any:
    return descriptor_pool.Default().FindEnumTypeByName(name)
