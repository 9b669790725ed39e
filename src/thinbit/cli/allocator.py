"""The host's allocator. Its settings hold for a whole process, so only a command may change them."""

import contextlib
import ctypes
import platform

M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3
"""From malloc.h."""
KEPT_BYTES, LARGE_BYTES = 1 << 30, 64 << 20


def keep_freed_memory() -> None:
    """glibc hands a freed tensor's pages back to the system, and the next tensor then faults them in one by one."""
    if platform.libc_ver()[0] == "glibc":
        with contextlib.suppress(OSError, AttributeError):
            mallopt = ctypes.CDLL(None).mallopt
            # A fixed trim threshold also fixes the other one, which older versions allow only up to 32 MB.
            if mallopt(M_MMAP_THRESHOLD, LARGE_BYTES) or mallopt(M_MMAP_THRESHOLD, LARGE_BYTES // 2):
                mallopt(M_TRIM_THRESHOLD, KEPT_BYTES)
