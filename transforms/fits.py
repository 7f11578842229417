"""Digests of what the steps have learned, by which two builds' features are compared."""

import hashlib
from collections.abc import Iterable

import numpy as np
import pyarrow as pa

from shardmill.schemas.hashing import hash_text
from shardmill.transforms.program import Program


def fit_digest(program: Program, chains: Iterable[str]) -> str | None:
    """A digest of the constants in these chains' steps, or None if they have none."""
    digests = []
    for name in chains:
        steps = zip(program.by_name[name].steps, program.step_inputs[name], strict=False)
        for step, step_input in steps:
            if constants := step.constants(step_input):
                content = b"\0".join([step.name.encode(), *map(_as_bytes, constants)])
                digests.append(hashlib.sha256(content).digest())
    # Sorted, since two specs may give the chains that lead to a feature other names.
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16] if digests else None


def _as_bytes(values: pa.Array | np.ndarray) -> bytes:
    if isinstance(values, pa.Array) and values.type in (pa.large_string(), pa.large_binary()):
        return hash_text(values.drop_null()).tobytes()
    return np.asarray(values).astype(np.float64).tobytes()
