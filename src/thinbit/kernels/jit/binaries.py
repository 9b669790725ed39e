"""Compiled kernels on disk."""

import hashlib
from collections.abc import Callable

from thinbit.measure import cache


def cached(key: object, build: Callable[[], bytes]) -> bytes:
    """A file that is damaged is compiled again."""
    path = cache.folder() / "kernels" / hashlib.sha256(repr(key).encode()).hexdigest()[:32]
    if (binary := cache.read_checked(path)) is None:
        binary = build()
        cache.write_checked(path, binary)
    return binary
