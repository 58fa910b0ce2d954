"""Keeping page faults out of bulk requests."""

import ctypes
import mmap
import platform
from contextlib import suppress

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


def buffer_for(size: int) -> bytearray | mmap.mmap:
    """To be filled from its start, by assigning to slices. It takes memory only as it fills.

    One too large to be reused asks for huge pages, which halves the time to receive it.
    """
    # A growing bytearray asks for an eighth more than it holds.
    if size + size // 8 < REUSED_ARRAY_BYTES or not hasattr(mmap, "MADV_HUGEPAGE"):
        return bytearray()
    try:
        pages = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError from error
    with suppress(OSError):  # The kernel may have no huge pages.
        pages.madvise(mmap.MADV_HUGEPAGE)
    return pages
