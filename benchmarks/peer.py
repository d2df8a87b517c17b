"""Puts PyTorch at its best on a CPU."""

import ctypes
import platform

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def prepare_pytorch() -> None:
    """It flushes denormals as we do, and keeps freed memory, which spares it page faults.

    The second holds for the whole process, so for us too where both run in one.
    """
    import torch

    torch.set_flush_denormal(True)
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_M_MMAP_MAX, 0)
        ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 1 << 30)
