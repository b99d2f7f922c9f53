"""Number formats and bit orders that several layouts share."""

import functools
import math

import torch
from torch import Tensor

E2M1_VALUES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


@functools.cache
def _table(values: tuple[float, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    with torch.inference_mode(False):  # The cached table may later be used under autograd.
        return torch.tensor(values, dtype=dtype, device=device)


def table_for(data: Tensor, values: tuple[float, ...], dtype: torch.dtype = torch.float32) -> Tensor:
    """Return the values as a tensor on the data's device. It is cached, since a CUDA graph cannot copy from the CPU."""
    # While torch.compile traces, new tensors are fake tensors, which must not be cached.
    return (_table if type(data) is Tensor else _table.__wrapped__)(values, dtype, data.device)


def _fp8_value(byte: int, mantissa_bits: int) -> float:
    exponent, mantissa = divmod(byte & 127, 1 << mantissa_bits)
    bias = (1 << (6 - mantissa_bits)) - 1
    fraction = mantissa / (1 << mantissa_bits)
    value = math.ldexp(1 + fraction, exponent - bias) if exponent else math.ldexp(fraction, 1 - bias)
    if byte & 127 == 127 or (mantissa_bits == 2 and exponent == 31):
        value = math.nan if mantissa else math.inf
    return -value if byte & 128 else value


@functools.cache
def byte_values(kind: str) -> tuple[float, ...]:
    """Return the value of each of the 256 bytes in an fp8 format."""
    if kind == "e8m0":
        return (*(math.ldexp(1, byte - 127) for byte in range(255)), math.nan)
    return tuple(_fp8_value(byte, {"e4m3": 3, "e5m2": 2}[kind]) for byte in range(256))


def fp8_to_float(data: Tensor, kind: str) -> Tensor:
    """Decode uint8 bytes of kind e4m3, e5m2 or e8m0 by table, since not every device can cast fp8."""
    return table_for(data, byte_values(kind)).index_select(0, data.flatten().int()).view(data.shape)


def nibbles_to_float(data: Tensor, values: Tensor, high_first: bool) -> Tensor:
    """Look up both nibbles of each byte in a table of 16 float32 values. This doubles the last dimension."""
    high, low = values.repeat_interleave(16), values.repeat(16)
    pairs = torch.stack((high, low) if high_first else (low, high), dim=1)
    # One 64-bit gather per byte is faster than two 32-bit ones.
    gathered = pairs.view(torch.int64).flatten().index_select(0, data.view(torch.uint8).flatten().int())
    return gathered.view(torch.float32).view(*data.shape[:-1], data.shape[-1] * 2)


def e2m1_to_float(data: Tensor, high_first: bool) -> Tensor:
    return nibbles_to_float(data, table_for(data, (*E2M1_VALUES, *(-value for value in E2M1_VALUES))), high_first)


def pack_nibbles(codes: Tensor, high_first: bool) -> Tensor:
    """Pack the low four bits of int8 or uint8 values, two to a byte."""
    codes = codes.view(torch.uint8) & 15
    even, odd = codes[..., 0::2], codes[..., 1::2]
    return even << 4 | odd if high_first else odd << 4 | even


def unpack_int4(data: Tensor) -> Tensor:
    """Unpack two's complement nibbles, low nibble first, to int8."""
    data = data.view(torch.int8)
    return torch.stack((data << 4 >> 4, data >> 4), dim=-1).flatten(-2)


def scale_groups(values: Tensor, scales: Tensor) -> Tensor:
    """Multiply each group of columns by its column of `scales`, in place."""
    return values.unflatten(1, (scales.shape[1], -1)).mul_(scales.unsqueeze(-1)).flatten(1)


def swizzle(scales: Tensor) -> Tensor:
    """Pad block scales to tiles of 128 x 4 and order them as tensor cores read them."""
    rows, columns = round_up(scales.shape[0], 128), round_up(scales.shape[1], 4)
    padded = torch.nn.functional.pad(scales, (0, columns - scales.shape[1], 0, rows - scales.shape[0]))
    return padded.reshape(rows // 128, 4, 32, columns // 4, 4).permute(0, 3, 2, 1, 4).reshape(rows, columns)


def unswizzle(scales: Tensor, rows: int, columns: int) -> Tensor:
    tiles = scales.reshape(round_up(rows, 128) // 128, round_up(columns, 4) // 4, 32, 4, 4)
    return tiles.permute(0, 3, 2, 1, 4).reshape(round_up(rows, 128), -1)[:rows, :columns]


def swizzled_bytes(rows: int, columns: int) -> int:
    return round_up(rows, 128) * round_up(columns, 4)
