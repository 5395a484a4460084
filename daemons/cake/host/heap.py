"""Adjustments to the C library's allocator."""

import ctypes

_BLOCK = 8 << 20


def reuse_large_buffers() -> None:
    """Stop glibc from giving each megabyte-sized buffer back and faulting it in again.

    It keeps freed blocks up to the size of the largest that it has seen freed. Without this, page
    faults cost a link more than TLS does.
    """
    bytes(_BLOCK)


def return_freed_memory() -> None:
    """Or a daemon would stay as large as its busiest moment made it."""
    ctypes.CDLL(None).malloc_trim(0)
