"""Four-over-six (Cook et al., 2025, "Four Over Six: More Accurate NVFP4 Quantization with Adaptive Block Scaling").

E2M1 has no value between 4 and 6. A block is therefore scaled twice, with its largest value on 6 and on 4, and the
version with the smaller error is kept. The choice is folded into the block's scale, so the result is ordinary NVFP4.
"""

from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from ..support.cancel import check_cancel

_ERROR_METRICS: dict[str, Callable[[Tensor], Tensor]] = {
    "mse": lambda error: error.square_().sum(-1, keepdim=True),
    "mae": lambda error: error.abs_().sum(-1, keepdim=True),
    "abs_max": lambda error: error.abs_().amax(-1, keepdim=True),
}
_STATIC_TARGETS = {"static_6": 6, "static_4": 4}
SCALE_RULES = (*_ERROR_METRICS, *_STATIC_TARGETS)
MX_SCALE_RULES = tuple(_STATIC_TARGETS)


def _row_chunks(weight: Tensor) -> Iterator[Tensor]:
    """Yield the rows in chunks, which stay in a CPU's cache through all passes and limit the VRAM on a GPU."""
    size = 1 << 18 if weight.device.type == "cpu" else 1 << 24
    for chunk in weight.split(max(1, size // weight.shape[1])):
        check_cancel()
        yield chunk.float()


def nearest_e2m1(magnitudes: Tensor) -> Tensor:
    """Round magnitudes to the nearest E2M1 value, in place, with ties to even."""
    magnitudes.clamp_(max=6)
    # Adding 2^22 times a value's power of two pushes all but one mantissa bit out of a float32.
    # Below 1 the spacing stays 0.5.
    shift = magnitudes.clamp(min=1).view(torch.int32).bitwise_and_(0x7F800000).view(torch.float32).mul_(1 << 22)
    return magnitudes.add_(shift).sub_(shift)


def _rounded(magnitudes: Tensor, scales: Tensor) -> Tensor:
    return nearest_e2m1(magnitudes / torch.where(scales > 0, scales, 1))


def e2m1_codes(values: Tensor, blocks: Tensor) -> Tensor:
    """Return the E2M1 code of each rounded magnitude in `values`, with the sign of the original in `blocks`."""
    index = torch.minimum(values * 2, values + 2).clamp_(max=7).to(torch.uint8)
    return index.bitwise_or_(blocks.signbit().view(torch.uint8) << 3).flatten(1)


def solve_nvfp4(weight: Tensor, rule: str) -> tuple[Tensor, Tensor, Tensor]:
    """Return E2M1 codes [O, I], one per byte, e4m3 block scales [O, I/16] as bytes, and the global scale."""
    target = _STATIC_TARGETS.get(rule, 6)
    # Scaling a block's maximum to 4 takes a block scale 1.5 times larger, which must still fit e4m3's 448.
    divisor = target * (448 if rule in _STATIC_TARGETS else 256)
    low, high = weight.aminmax()
    largest = torch.maximum(-low, high).float().clamp(min=1e-30)
    global_scale = largest / divisor
    codes, block_scales = [], []
    for chunk in _row_chunks(weight):
        blocks = chunk.unflatten(1, (-1, 16))
        magnitudes = blocks.abs()
        wanted = magnitudes.amax(-1, keepdim=True) / target * (divisor / largest)
        scales = _e4m3(wanted)
        values = _rounded(magnitudes, scales * global_scale)
        if rule in _ERROR_METRICS:
            scales_4 = _e4m3(wanted * 1.5)
            values_4 = _rounded(magnitudes, scales_4 * global_scale)
            # Errors are taken in units of the global scale, so that their squares cannot underflow.
            magnitudes /= global_scale
            error_6 = _ERROR_METRICS[rule]((values * scales).sub_(magnitudes))
            error_4 = _ERROR_METRICS[rule]((values_4 * scales_4).sub_(magnitudes))
            better = error_4 < error_6
            scales = torch.where(better, scales_4, scales)
            values.lerp_(values_4, better.float())
        codes.append(e2m1_codes(values, blocks))
        block_scales.append(scales.squeeze(-1).to(torch.float8_e4m3fn).view(torch.uint8))
    return torch.cat(codes), torch.cat(block_scales), global_scale


def _e4m3(values: Tensor) -> Tensor:
    return values.clamp(max=448).to(torch.float8_e4m3fn).float()


def solve_mxfp4(weight: Tensor, rule: str) -> tuple[Tensor, Tensor]:
    """Return E2M1 codes [O, I], one per byte, and E8M0 block scales [O, I/32]."""
    codes, block_scales = [], []
    for chunk in _row_chunks(weight):
        blocks = chunk.unflatten(1, (-1, 32))
        magnitudes = blocks.abs()
        wanted = magnitudes.amax(-1, keepdim=True) / _STATIC_TARGETS[rule]
        exponents = (wanted.view(torch.int32) + 0x7FFFFF) >> 23  # Round up to a power of two, so that nothing clips.
        codes.append(e2m1_codes(_rounded(magnitudes, (exponents << 23).view(torch.float32)), blocks))
        block_scales.append(exponents.squeeze(-1).to(torch.uint8))
    return torch.cat(codes), torch.cat(block_scales)
