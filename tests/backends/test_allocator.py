"""Importing the package does not change the behavior of the C allocator."""

import platform

import pytest

from tests.support.child_processes import run_script


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's mallinfo")
def test_import_does_not_change_the_mmap_threshold():
    """Freeing a large block raises glibc's mmap threshold for the whole process."""
    run_script("""
import ctypes, numpy as np

class Mallinfo(ctypes.Structure):
    _fields_ = [("before", ctypes.c_int * 3), ("mapped_blocks", ctypes.c_int), ("after", ctypes.c_int * 6)]

mallinfo = ctypes.CDLL(None).mallinfo
mallinfo.restype = Mallinfo
allocations = []

def is_large_block_mapped():
    mapped_count = mallinfo().mapped_blocks
    allocations.append(np.empty(2**24, np.uint8))
    return mallinfo().mapped_blocks > mapped_count

expected = is_large_block_mapped()
import xp_cluster_metrics
assert is_large_block_mapped() == expected
""")
