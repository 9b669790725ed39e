"""Compiled kernels on disk."""

import contextlib
import hashlib
from collections.abc import Callable

from thinbit.files import write_bytes
from thinbit.measure import cache

DIGEST_BYTES = hashlib.sha256().digest_size


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """A cached file starts with the checksum of the rest. One that is damaged is compiled again."""
    path = cache.folder() / "kernels" / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    with contextlib.suppress(OSError):
        content = path.read_bytes()
        if content[:DIGEST_BYTES] == hashlib.sha256(content[DIGEST_BYTES:]).digest():
            return content[DIGEST_BYTES:]
    binary = build()
    with contextlib.suppress(OSError):  # without a cache, each process compiles for itself
        path.parent.mkdir(parents=True, exist_ok=True)
        write_bytes(path, hashlib.sha256(binary).digest() + binary)
    return binary
