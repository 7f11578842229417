"""Encrypts the pickles that pass through a folder, with a key that travels apart from them.

To load a pickle is to run code, and others may be able to write to a dataset's folder. A pickle may
also hold a secret from the spec, and a killed build leaves its scratch files behind.
"""

import pickle
import secrets
from dataclasses import dataclass, field
from typing import Any

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from shardmill.schemas.errors import DamagedError

_NONCE_BYTES, _TAG_BYTES = 12, 16


@dataclass(frozen=True, repr=False)
class Seal:
    """A random key. It loads only the pickles that it has encrypted itself."""

    key: bytes = field(default_factory=lambda: secrets.token_bytes(32))

    def dumps(self, value: Any) -> bytes:
        return self.encrypt(pickle.dumps(value))

    def encrypt(self, pickled: bytes) -> bytes:
        nonce = secrets.token_bytes(_NONCE_BYTES)
        encryptor = Cipher(algorithms.AES(self.key), modes.GCM(nonce)).encryptor()
        return b"".join([nonce, encryptor.update(pickled), encryptor.finalize(), encryptor.tag])

    def loads(self, sealed: Any) -> Any:
        """Unpickles bytes or a buffer. Raises DamagedError unless this seal made them."""
        view = memoryview(sealed).cast("B")
        try:
            mode = modes.GCM(bytes(view[:_NONCE_BYTES]), bytes(view[-_TAG_BYTES:]))
            decryptor = Cipher(algorithms.AES(self.key), mode).decryptor()
            pickled = decryptor.update(view[_NONCE_BYTES:-_TAG_BYTES]) + decryptor.finalize()
        except (InvalidTag, ValueError):
            raise DamagedError(
                "A scratch file was changed while the build ran, so nothing was published.\n"
                "Find out what else writes to the dataset's folder, and build again."
            ) from None
        return pickle.loads(pickled)
