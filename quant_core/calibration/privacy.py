"""Take out of a calibration whatever would give its prompts back.

A sample of a layer's inputs is the prompt's tokens themselves. A covariance tells nearly as much, in every layer: each
token adds a direction of its own, so a word was in a prompt if its activations lie along the covariance's directions.
Among n tokens of width d, one token moves k directions by about sqrt(k * d / n) standard deviations of what the others
leave to chance. So only as many of the strongest directions are kept as hold that figure to 2, which cannot pick a word
out of a vocabulary. They are rounded as coarsely as chance moves them, since exact sums could be solved for the tokens.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor

from ..solvers.hessians import Hessian
from ..support.cancel import check_cancel
from ..support.devices import CPU
from .factors import FactoredHessian
from .record import Calibration, LayerRecord

_DEVIATIONS = 2
_DIRECTIONS_SOUGHT = 512
_FAINT = 0.1
"""A direction with less than this share of one token's power comes from padding or rounding, and not from a token."""


def _leading_eigenpairs(matrix: Tensor) -> tuple[Tensor, Tensor]:
    """The largest eigenvalues in falling order, and their vectors as rows, by subspace iteration."""
    generator = torch.Generator("cpu").manual_seed(0)
    basis = torch.randn(len(matrix), min(len(matrix), _DIRECTIONS_SOUGHT), generator=generator, device="cpu")
    for _ in range(2):
        basis = torch.linalg.qr(matrix @ basis).Q
    values, vectors = torch.linalg.eigh(basis.T @ matrix @ basis)
    return values.flip(0), (basis @ vectors).T.flip(0)


def _rounded(values: Tensor, deviation: float) -> Tensor:
    """On a grid whose rounding error has this standard deviation."""
    step = deviation * math.sqrt(12)
    return (values / step).round() * step


def _shared_part(covariance: Tensor, tokens: int, width: int) -> Tensor | None:
    """One block of a `FactoredHessian`, or None if there are too few tokens even to give the columns' powers."""
    power = covariance.diagonal()
    size = power.sqrt().clamp(min=torch.finfo(torch.float32).tiny)
    values, vectors = _leading_eigenpairs(covariance / size / size[:, None])
    rank = int((values > _FAINT * len(power) / tokens).sum())
    if rank < min(len(values), tokens) // 4:  # The tokens were mostly padding or repeats, which hide nothing.
        tokens = rank
    directions = _DEVIATIONS**2 * tokens // width - 1  # The powers count as one.
    if directions < 0:
        return None
    kept = min(directions, rank // 2)
    # As in probabilistic PCA, a direction keeps what it has above the mean of those that are left out.
    floor = ((power > 0).sum() - values[:kept].sum()) / (len(power) - kept)
    loadings = _rounded((values[:kept, None] - floor).clamp(min=0).sqrt() * vectors[:kept], math.sqrt(1 / tokens))
    loadings /= loadings.norm(dim=0).clamp(min=1)  # Rounding must not leave a correlation above 1.
    # Powers are sums of squares, in which a token with large values stands out more. Few tokens need a coarser grid.
    power_deviation = math.sqrt(2 / tokens) * max(1, 4 * math.sqrt(width / tokens))
    return torch.cat([_rounded(power.log(), power_deviation).exp()[None], loadings])


def _shared_statistics(record: LayerRecord, runs: int) -> Hessian | None:
    assert record.inputs is not None
    # A diffusion model sees the same prompt at every step, so its samples are not all different tokens.
    tokens = min(record.inputs.samples, runs * record.most_tokens or record.inputs.samples)
    covariance, blocks = record.inputs.copy_on(CPU), []
    for block in covariance:
        part = _shared_part(block, tokens, record.layer.shape[1]) if block.isfinite().all() else None
        if part is None:
            return None
        blocks.append(part)
    return FactoredHessian(torch.nn.utils.rnn.pad_sequence(blocks, batch_first=True), record.inputs.samples)


def without_prompts(calibration: Calibration) -> Calibration:
    """Return a calibration that may be shared."""
    if calibration.public_twin and (twin := calibration.public_twin()):
        return twin
    layers, by_input, lost = {}, dict[int, Hessian | None](), 0
    for name, record in calibration.layers.items():
        check_cancel()
        # The gradients at a layer's outputs depend on the prompt's tokens too, so their Hessian is left out.
        layers[name] = record if record.is_public else replace(record, is_public=True, tokens=None, outputs=None)
        if record.inputs and not record.is_public:
            if (key := id(record.inputs.stored)) not in by_input:
                by_input[key] = _shared_statistics(record, calibration.runs)
            layers[name] = replace(layers[name], inputs=by_input[key])
            if by_input[key] is None:
                lost += 1
    warnings = calibration.warnings
    if lost:
        warnings += (
            f"{lost} layers saw so few tokens that their statistics would reveal the prompts, so those were not saved. "
            "These layers will be quantized with more error. Calibrate on more prompts to avoid that.",
        )
    return replace(calibration, layers=layers, warnings=warnings, public_twin=None)
