"""Keeping freed memory for the next request."""

import ctypes
import platform

# From glibc's malloc.h.
_TRIM_THRESHOLD, _MMAP_THRESHOLD, _ARENA_MAX = -1, -3, -8
# The largest mmap threshold that glibc accepts, and free heap for a bulk request's inputs and results.
REUSED_ARRAY_BYTES, KEPT_BYTES = 2**25, 2**28


def keep_freed_memory() -> None:
    """By default glibc hands each large array back to the kernel, and faulting one in costs more than filling it."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_MMAP_THRESHOLD, REUSED_ARRAY_BYTES)
        mallopt(_TRIM_THRESHOLD, KEPT_BYTES)
        # One heap, or each thread would keep that much of its own.
        mallopt(_ARENA_MAX, 1)
