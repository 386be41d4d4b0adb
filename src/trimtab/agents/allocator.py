"""Configure the C library's memory allocator."""

import ctypes
import platform

_M_ARENA_MAX = -8  # From glibc's malloc.h.


def use_single_malloc_arena() -> None:
    """Make all threads allocate from one heap. Call it before any thread starts. Only glibc is affected.

    glibc gives each thread an arena, whose free memory no other thread can use. A worker runs each batch on any
    thread of a pool, so every arena would grow to the peak size of the join.
    """
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_ARENA_MAX, 1)
