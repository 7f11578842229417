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

T = TypeVar("T")


class Shared(Generic[T]):
    """A value that is pickled once, and is unpickled only where `value` is asked for."""

    def __init__(self, value: T, scratch: str | None = None) -> None:
        """Pickles `value`. With `scratch`, writes it to a file there, and only the path travels."""
        self._loaded = {"value": value}
        self._name, self._pickled = secrets.token_hex(8), _pickled(value)
        if scratch:
            storage.write(path := storage.unique(scratch, "shared"), self._pickled)
            self._name, self._pickled = path, b""
        _alive[self._name] = self

    @staticmethod
    def at(path: str) -> "Shared[Any]":
        """A value that is read from `path` on first use. `save` must have written it by then."""
        return _revive(path, b"")

    def save(self, path: str, scratch: str) -> None:
        with storage.create_whole(path, scratch, flushed=False) as file:
            file.write(self._pickled)

    @property
    def value(self) -> T:
        if not self._loaded:
            pickled = self._pickled or storage.read(self._name)
            self._loaded.setdefault("value", pickle.loads(pickled))
        return self._loaded["value"]

    def __reduce__(self) -> tuple[Any, ...]:
        return _revive, (self._name, self._pickled)


_alive: weakref.WeakValueDictionary[str, Shared[Any]] = weakref.WeakValueDictionary()


def _revive(name: str, pickled: bytes) -> Shared[Any]:
    """Unpickles a `Shared`, or gives the copy that this process already has under that name."""
    copy = Shared.__new__(Shared)
    copy._loaded, copy._name, copy._pickled = {}, name, pickled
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
