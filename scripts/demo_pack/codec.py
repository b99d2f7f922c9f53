"""Fixed replacements for a VAE and a text encoder, so that the diffusion model is the only thing to train.

The latent is like a JPEG: each 4 x 4 block of pixels becomes its 10 lowest brightness frequencies and the 3 lowest of
each of two colour differences, which makes the 16 channels that Flux expects.
"""

import math
from collections.abc import Sequence

import torch
from torch.nn import functional

BLOCK = 4
PROMPT_TOKENS = 16
# This factor brings the latent to about the standard deviation of the noise that it is mixed with.
_GAIN = 2.0


def _basis() -> torch.Tensor:
    """Return orthonormal DCT filters of shape (channel, RGB, BLOCK, BLOCK)."""
    position = torch.arange(BLOCK) + 0.5
    waves = functional.normalize(torch.cos(torch.arange(BLOCK)[:, None] * position * math.pi / BLOCK))
    colours = functional.normalize(torch.tensor([[1.0, 1.0, 1.0], [1.0, 0.0, -1.0], [1.0, -2.0, 1.0]]))
    return torch.stack(
        [
            torch.einsum("c,y,x->cyx", colour, waves[down], waves[across])
            for colour, highest in zip(colours, (3, 1, 1), strict=True)
            for down in range(highest + 1)
            for across in range(highest + 1 - down)
        ]
    )


def encode(images: torch.Tensor) -> torch.Tensor:
    """Encode a ComfyUI image batch as the diffusion model's latent."""
    return functional.conv2d(images.movedim(-1, 1) - 0.5, _basis(), stride=BLOCK) * _GAIN


def decode(latent: torch.Tensor) -> torch.Tensor:
    pixels = functional.conv_transpose2d(latent.float().cpu() / _GAIN, _basis(), stride=BLOCK)
    return (pixels + 0.5).clamp(0, 1).movedim(1, -1)


def embed(subjects: Sequence[int], text_width: int, pooled_width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Text tokens and a pooled vector for each subject: random numbers, seeded by the subject's index."""
    generators = [torch.Generator().manual_seed(subject) for subject in subjects]
    text = torch.stack([torch.randn(PROMPT_TOKENS, text_width, generator=generator) for generator in generators])
    pooled = torch.stack([torch.randn(pooled_width, generator=generator) for generator in generators])
    return text, pooled
