"""A trained diffusion model: a DDPM of CIFAR-10, whose convolutions run as Linear layers over patches."""

import statistics
from collections.abc import Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from demo_pack import sheet
from diffusers import DDIMScheduler, UNet2DModel
from quality_model import LibraryModelUnderTest
from torch import Tensor, nn

MODEL = "google/ddpm-cifar10-32"
STEPS = 10
CALIBRATION_SEEDS, TEST_SEEDS = range(1000, 1008), range(32)
_BATCH, _SHOWN = 4, 16
_SHORTCUT = "conv_shortcut"


@cache
def _patch_index(shape: torch.Size, side: int, stride: int) -> Tensor:
    """[down, across, inputs]. Gathering by it is several times faster than copying the unfolded picture."""
    with torch.inference_mode(False):  # The calibration takes gradients through it.
        places = torch.arange(shape.numel()).view(shape).unfold(1, side, stride).unfold(2, side, stride)
        return places.permute(1, 2, 0, 3, 4).flatten(2).contiguous()


class OverPatches(nn.Module):
    """The same function as the convolution."""

    def __init__(self, convolution: nn.Conv2d) -> None:
        super().__init__()
        self.side, self.stride = convolution.kernel_size[0], convolution.stride[0]
        self.padding, matrix = int(convolution.padding[0]), convolution.weight.detach().flatten(1)
        self.linear = nn.Linear(matrix.shape[1], matrix.shape[0], device="meta")
        self.linear.load_state_dict({"weight": matrix, "bias": convolution.bias}, assign=True)

    def forward(self, x: Tensor) -> Tensor:
        x = nn.functional.pad(x, [self.padding] * 4)
        index = _patch_index(x.shape[1:], self.side, self.stride)
        patches = x.flatten(1).gather(1, index.view(1, -1).expand(len(x), -1)).unflatten(1, index.shape)
        return self.linear(patches).permute(0, 3, 1, 2).contiguous()


class Diffusion(LibraryModelUnderTest):
    title = "DDPM of CIFAR-10: PSNR of its pictures"
    columns = ("PSNR", "Mean PSNR")
    """The first is of all pixels, so the worst picture decides it. The second is the mean over the pictures."""

    def __init__(self) -> None:
        model: Any = UNet2DModel.from_pretrained(MODEL)
        self._scheduler: Any = DDIMScheduler.from_pretrained(MODEL)
        self._scheduler.set_timesteps(STEPS)
        for name, module in list(model.named_modules()):
            if isinstance(module, nn.Conv2d) and "block" in name:
                model.set_submodule(name, OverPatches(module))
        self._names = [name for name, m in model.named_modules() if isinstance(m, nn.Linear) and "block" in name]
        super().__init__(model, [name for name in self._names if _SHORTCUT not in name])
        self.pictures: dict[str, np.ndarray] = {}

    def include_shortcuts(self) -> None:
        """The 1 x 1 convolutions, five of which take two joined inputs of very different size."""
        self.choose(self._names)

    def _sample(self, model: nn.Module, seeds: range) -> tuple[np.ndarray, list[tuple[Tensor, Tensor]]]:
        """8-bit pictures, and the model's arguments on the way."""
        noise = torch.stack([torch.randn(3, 32, 32, generator=torch.Generator().manual_seed(seed)) for seed in seeds])
        pictures, calls = [], []
        for x in noise.split(_BATCH):
            for time in self._scheduler.timesteps:
                calls.append((x, time))
                x = self._scheduler.step(model(x, time).sample, time, x).prev_sample
            pictures.append(((x.clamp(-1, 1) + 1) * 127.5).round().to(torch.uint8).permute(0, 2, 3, 1))
        return torch.cat(pictures).numpy(), calls

    @cached_property
    def _reference(self) -> np.ndarray:
        return self._sample(self.model, TEST_SEEDS)[0]

    def batches(self) -> list[Any]:
        return self._sample(self.model, CALIBRATION_SEEDS)[1]

    def noise_levels(self, batches: Sequence[Any]) -> list[float]:
        signal_power = self._scheduler.alphas_cumprod[[int(time) for _, time in batches]]
        return ((1 - signal_power) / signal_power).sqrt().tolist()

    def scores(self, label: str, model: nn.Module) -> Sequence[float]:
        self.pictures[label] = self._sample(model, TEST_SEEDS)[0]
        each = [sheet.psnr(*pair) for pair in zip(self._reference, self.pictures[label], strict=True)]
        return [sheet.psnr(self._reference, self.pictures[label]), statistics.fmean(each)]

    def draw_sheet(self, labels: Sequence[str], path: Path) -> None:
        """The first pictures of these earlier runs. The figures are those of all pictures."""
        reference = self._reference[:_SHOWN]
        columns = [[sheet.panel("Float", ["reference"], reference)]]
        for label in labels:
            shown, score = self.pictures[label][:_SHOWN], sheet.psnr(self._reference, self.pictures[label])
            columns.append(sheet.column(label, [f"PSNR {score:.1f} dB"], shown, reference, "float"))
        sheet.lay_out(columns).save(path, optimize=True)
