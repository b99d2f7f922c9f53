"""Helpers that read the fields of GGUF blocks, given as uint8 [blocks, bytes]."""

import torch
from torch import Tensor

from .codes import table_for

_SPREAD_BITS = tuple(sum((byte >> bit & 1) << 8 * bit for bit in range(8)) for byte in range(256))


def half_at(blocks: Tensor, offset: int) -> Tensor:
    """Read the float16 at a byte offset of each block, as float32 [blocks, 1]."""
    return blocks[:, offset : offset + 2].clone(memory_format=torch.contiguous_format).view(torch.float16).float()


def fields(data: Tensor, run: int, bits: int) -> Tensor:
    """Unpack bit fields. Each `run` bytes hold `run` values in their lowest bits, the next `run` above, and so on."""
    if run == bits == 1:  # One table look-up gives all eight bits, which is faster than eight shifts.
        table = table_for(data, _SPREAD_BITS, torch.int64)
        return table.index_select(0, data.flatten().int()).view(torch.uint8).view(len(data), -1)
    runs = data.contiguous().unflatten(1, (-1, run))
    return torch.stack([runs >> shift & (1 << bits) - 1 for shift in range(0, 8, bits)], dim=2).flatten(1)


def looked_up(codes: Tensor, values: tuple[float, ...], width: int = 1) -> Tensor:
    """Replace each code by its `width` consecutive entries in the table `values`."""
    return table_for(codes, values).view(-1, width).index_select(0, codes.flatten().int()).view(len(codes), -1)


def scaled(codes: Tensor, scales: Tensor, minima: Tensor | None = None) -> Tensor:
    values = codes.float().unflatten(1, (scales.shape[1], -1)).mul_(scales.unsqueeze(-1))
    return (values if minima is None else values.add_(minima.unsqueeze(-1))).flatten(1)
