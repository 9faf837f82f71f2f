"""The allocator of the host's memory. This module does not import torch, which reads some of
its settings when it loads."""

import ctypes


class Heap:
    """The settings of glibc's allocator, which a program may `tune` and a library may not."""

    _is_tuned = False
    _MMAP_THRESHOLD = -3
    _TRIM_THRESHOLD = -1

    @classmethod
    def tune(cls) -> None:
        """Keep large freed blocks, which every step would otherwise fault in again."""
        cls._is_tuned = True
        cls._set(cls._MMAP_THRESHOLD, 32 * 2**20)
        cls._set(cls._TRIM_THRESHOLD, 2**31 - 1)

    @classmethod
    def keep_small(cls) -> None:
        """If the program has tuned the heap, take every tensor of some size from the system.

        That costs a few percent of time, but a large model would leave gigabytes of holes.
        """
        if cls._is_tuned:
            cls._set(cls._MMAP_THRESHOLD, 4 * 2**20)

    @staticmethod
    def _set(option: int, value: int) -> None:
        libc = ctypes.CDLL(None)
        if hasattr(libc, "mallopt"):
            libc.mallopt(option, value)
