"""comfy-aimdo in Python. Memory that the real one would take away is filled with NaN, so that a stale use shows."""

import ctypes
import mmap
import os
from pathlib import Path

import numpy as np
import torch
from comfy_aimdo import host_buffer, model_mmap, model_vbar, vram_buffer
from comfy_aimdo import torch as aimdo_torch
from torch.utils._python_dispatch import _disable_current_modes

from .tensors import card_storage, card_tensor

MAP_NORESERVE = 0x4000
RESERVED = []


def reserve(size):
    RESERVED.append(mmap.mmap(-1, max(size, 4096), flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE))
    return ctypes.addressof(ctypes.c_char.from_buffer(RESERVED[-1]))


class Residency:
    """A model's address range on the card."""

    share = 1.0
    """Of each model that may be resident."""
    alloc = model_vbar.ModelVBAR.alloc

    def __init__(self, size, device):
        self.max_size, self.offset, self.base_addr = size, 0, reserve(size)
        self.generation, self.resident = 1, {}

    def prioritize(self):
        pass

    def fault(self, address, size):
        if address - self.base_addr + size > self.share * self.offset:
            return None
        self.resident[address] = size
        return (ctypes.c_uint32 * 1)(self.generation)

    def unpin(self, address, size):
        pass

    def loaded_size(self):
        return sum(self.resident.values())

    def free_memory(self, wanted):
        freed = self.loaded_size()
        for address, size in self.resident.items():
            ctypes.memset(address, 0xFF, size)
        self.resident, self.generation = {}, self.generation + 1
        return freed


def read_file(file, offset, size, stream, address, device, mark_cold=False):
    ctypes.memmove(address, os.pread(file, size, offset), size)


class PinnedBuffer:
    def __init__(self, size, prewarm=0, limit=0):
        self.size, self.limit, self.address = 0, limit, reserve(limit) if limit else 0

    def get_raw_address(self):
        return self.address

    def extend(self, size, **options):
        if self.size + size > self.limit:
            raise RuntimeError("The pinned buffer is full")
        self.size += size

    def truncate(self, size, **options):
        ctypes.memset(self.address + size, 0xFF, self.size - size)
        self.size = size

    def read_file_slice(self, file, start, size, offset=0, stream=0, device_ptr=0, device=0):
        read_file(file, start, size, stream, self.address + offset, device)
        if device_ptr:
            ctypes.memmove(device_ptr, self.address + offset, size)


class CastBuffer:
    def __init__(self, size, device):
        self.address = reserve(1 << 30)

    def size(self):
        return 0

    def get(self, size, offset=0):
        return self, self.address + offset, size


class MappedFile:
    def __init__(self, path):
        self.file, self.bounces = Path(path).open("rb"), 0  # noqa: SIM115
        self.mapping = mmap.mmap(self.file.fileno(), 0, access=mmap.ACCESS_READ)

    def get(self):
        return np.frombuffer(self.mapping, np.uint8).ctypes.data

    def get_file_handle(self):
        return self.file.fileno()

    def bounce(self):
        self.bounces += 1
        self.mapping.madvise(mmap.MADV_DONTNEED)


def tensor_at(address, size, device):
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        data = torch.frombuffer((ctypes.c_uint8 * size).from_address(address), dtype=torch.uint8)
        return card_tensor(card_storage(data.untyped_storage(), counted=False), data)


def install_aimdo():
    model_vbar.ModelVBAR, model_vbar.vbars_analyze = Residency, lambda device=None: 0
    model_vbar.vbars_reset_watermark_limits = lambda: None
    host_buffer.HostBuffer, host_buffer.read_file_to_device = PinnedBuffer, read_file
    vram_buffer.VRAMBuffer, model_mmap.ModelMMAP = CastBuffer, MappedFile
    aimdo_torch.get_tensor_from_raw_ptr = tensor_at
