"""Trains the demo's small Flux on the CPU: `python -m demo_pack.train FILE`, with ComfyUI on the import path."""

import argparse
import time
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace

import torch
from safetensors.torch import save_file
from torch import nn

from . import codec, drawings

WIDTH = 256
PROMPT_WIDTH = 64
STEPS = 600
BATCH = 8


class _LayerNorm(nn.LayerNorm):
    """A LayerNorm that can be trained inside ComfyUI's blocks."""

    def forward(self, input: torch.Tensor) -> torch.Tensor:
        # ComfyUI's blocks later add to this tensor in place, but the backward pass needs it unchanged.
        return super().forward(input.clone())


def build_flux() -> nn.Module:
    """Build ComfyUI's Flux.

    ComfyUI infers only widths and depths from a file, so the rest must match the real model.
    """
    import comfy.cli_args

    comfy.cli_args.args.cpu = True
    comfy.cli_args.args.use_pytorch_cross_attention = True
    from comfy.ldm.flux.model import Flux

    model = Flux(
        in_channels=16,
        out_channels=16,
        vec_in_dim=PROMPT_WIDTH,
        context_in_dim=PROMPT_WIDTH,
        hidden_size=WIDTH,
        mlp_ratio=4.0,
        num_heads=WIDTH // 128,
        depth=1,
        depth_single_blocks=2,
        axes_dim=[16, 56, 56],
        theta=10000,
        patch_size=2,
        qkv_bias=True,
        guidance_embed=False,
        txt_ids_dims=[],
        operations=SimpleNamespace(Linear=nn.Linear, RMSNorm=nn.RMSNorm, LayerNorm=_LayerNorm),
    )
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("_norm.weight"):
                # Sharp attention from the start: it is the only way for a token to learn where it is.
                parameter.fill_(1.5)
            elif name.endswith(".lin.bias"):
                # (shift, scale, gate) for each branch. Open gates let the blocks learn from the first step.
                parameter.view(-1, 3, WIDTH)[:, 2] = 1.0
    return model


class _Muon(torch.optim.Optimizer):
    """Momentum with orthogonalized updates. torch's own version works in bfloat16, which most CPUs do slowly."""

    def __init__(self, matrices: Iterable[nn.Parameter], lr: float) -> None:
        super().__init__(matrices, {"lr": lr})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for weight in group["params"]:
                momentum = self.state[weight].setdefault("momentum", torch.zeros_like(weight))
                momentum.lerp_(weight.grad, 0.1)
                update = _orthogonalize(weight.grad.lerp(momentum, 0.9))
                weight.sub_(update, alpha=group["lr"] * max(1, weight.shape[0] / weight.shape[1]) ** 0.5)


def _orthogonalize(matrix: torch.Tensor) -> torch.Tensor:
    """Newton-Schulz iteration, run on the small Gram matrix so that the long side is multiplied only twice."""
    if matrix.shape[0] > matrix.shape[1]:
        return _orthogonalize(matrix.T).T
    matrix = matrix / (matrix.norm() + 1e-12)
    gram = matrix @ matrix.T
    product = identity = torch.eye(len(gram))
    for _ in range(4):
        factor = 3.4445 * identity - 4.775 * gram + 2.0315 * gram @ gram
        product = factor @ product
        gram = factor @ gram @ factor
    return product @ matrix


def train(model: nn.Module, steps: int) -> None:
    """Flow matching: from a blend of picture and noise, predict noise minus picture."""
    import comfy.model_management

    # This selects ComfyUI's differentiable rotary embedding.
    comfy.model_management.in_training = True
    latents = codec.encode(drawings.draw_all())
    text, pooled = codec.embed(range(len(latents)), PROMPT_WIDTH, PROMPT_WIDTH)
    matrices: list[nn.Parameter] = []
    others: list[nn.Parameter] = []
    for name, parameter in model.named_parameters():
        in_block = "_blocks." in name and parameter.ndim == 2 and ".lin." not in name
        (matrices if in_block else others).append(parameter)
    optimizers = [_Muon(matrices, lr=0.02), torch.optim.Adam(others, lr=2e-3, betas=(0.9, 0.95), fused=True)]
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 20, 1, 1.5 * (1 - step / steps)))
        for optimizer in optimizers
    ]
    chosen = torch.arange(BATCH) % len(latents)
    clean = latents[chosen]
    started = time.monotonic()
    for step in range(1, steps + 1):
        # Mostly high noise levels, where the model must recall the picture rather than clean it up.
        level = ((torch.randperm(BATCH) + torch.rand(BATCH)) / BATCH) ** 0.5
        noise = torch.randn_like(clean)
        predicted = model(clean.lerp(noise, level.view(-1, 1, 1, 1)), level, text[chosen], y=pooled[chosen])
        loss = nn.functional.mse_loss(predicted, noise - clean)
        model.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        for optimizer, schedule in zip(optimizers, schedules, strict=True):
            optimizer.step()
            schedule.step()
        if step % 50 == 0:
            left = (time.monotonic() - started) * (steps - step) / step
            print(f"  step {step} of {steps}, loss {loss.item():.3f}, about {left:.0f} s left", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path)
    parser.add_argument("--steps", type=int, default=STEPS, help="0 leaves the weights random")
    options = parser.parse_args()
    torch.manual_seed(0)
    model = build_flux()
    if options.steps:
        train(model, options.steps)
    partial = options.file.with_suffix(".partial")
    save_file(model.state_dict(), partial)
    partial.replace(options.file)


if __name__ == "__main__":
    main()
