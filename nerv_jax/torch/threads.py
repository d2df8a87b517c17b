"""Keeps PyTorch's threads off the cores while a loop of ours runs.

After each operation, OpenMP's idle threads spin for some milliseconds, which is as long as a whole
loop takes. OpenMP can be told to let them go, and starts them again when they are next needed.
"""

import contextlib
import ctypes
import time
from collections.abc import Iterator

import torch

# They are found among the libraries that PyTorch's own has loaded, if that has OpenMP 5 and MKL.
_PAUSE, _SET_THREADS, _SWAP_MKL_THREADS = (
    getattr(ctypes.CDLL(torch._C.__file__), name, lambda _: 0)
    for name in ("omp_pause_resource_all", "omp_set_num_threads", "MKL_Set_Num_Threads_Local")
)
_SOFTLY = 1
_SECONDS_A_THREAD = 2e-4  # a loop that is done sooner gains less than starting a thread costs


@contextlib.contextmanager
def alone() -> Iterator[None]:
    """PyTorch wakes no thread for this one. `torch.set_num_threads` would reach others too."""
    threads, for_products = torch.get_num_threads(), _SWAP_MKL_THREADS(1)
    _SET_THREADS(1)
    try:
        yield
    finally:
        _SET_THREADS(threads)
        _SWAP_MKL_THREADS(for_products)


class Turns:
    """The runs of one loop. How long the last one took decides about the next."""

    def __init__(self) -> None:
        self._seconds = 0.0

    @contextlib.contextmanager
    def next(self) -> Iterator[None]:
        if self._seconds > _SECONDS_A_THREAD * torch.get_num_threads():
            _PAUSE(_SOFTLY)
        started = time.perf_counter()
        yield
        self._seconds = time.perf_counter() - started
