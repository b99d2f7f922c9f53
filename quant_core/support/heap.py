"""Give freed memory back to the system. glibc keeps it otherwise; Windows and macOS return it by themselves."""

import ctypes
import platform


def trim_heap() -> None:
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
