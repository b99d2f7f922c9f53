"""The low-rank method, for a layer whose inputs span few directions, as those of a modulation layer do.

The weight is projected onto the principal components of its inputs. That is nearly exact for inputs like those of the
calibration, and drops whatever lies in other directions.
"""

import dataclasses
from dataclasses import dataclass

import torch
from torch import Tensor

from ..errors import QuantError
from ..kernels import hardware
from ..layouts.low_rank import FACTOR_DTYPE, LOW_RANK
from ..packed import Packed
from ..registry import register_quant_backend
from ..solvers.hessians import Hessian, Rounding
from ..solvers.principal import MOST_RANK, components_of
from ..support.precision import without_tf32
from .base import option
from .packed import Method, PackedBackend, method

BACKEND = "quant_core"
_MAX_DROPPED_SHARE = 0.15
"""The share of the inputs' norm that may be dropped. Beyond it, a layer would be worse than uncalibrated 3 bits."""
_SAMPLES_PER_DIRECTION = 4
"""n samples always fit in n directions, so a good fit means something only with several samples per direction."""
_ADVICE = "Use it only on layers whose only input is the timestep, or let Auto Quantize choose."


@register_quant_backend(BACKEND)
class OwnBackend(PackedBackend):
    """The backend of the methods that come from no library."""

    config: "LowRank"
    priority = 60

    def unfit(self, shape: tuple[int, int]) -> str | None:
        if shape[1] <= self.config.rank:
            return f"{self.config.name} needs more inputs than its rank of {self.config.rank}, not {shape[1]}"
        return super().unfit(shape)


@method("low_rank", BACKEND, "two thin factors, for layers that see only the timestep; needs a calibration", 0.65)
@dataclass(frozen=True)
class LowRank(Method):
    layout = LOW_RANK
    fast_on = staticmethod(hardware.everywhere)
    takes_calibration = True
    requires_calibration = True

    rank: int = option(64, f"The rank, as in a LoRA, from 1 to {MOST_RANK}. Higher is more accurate, but larger.")

    def __post_init__(self) -> None:
        if not 1 <= self.rank <= MOST_RANK:
            raise QuantError(f"The option rank of {self.name} must be from 1 to {MOST_RANK}, not {self.rank}.")

    def objection(self, inputs: Hessian | None) -> str | None:
        if inputs is None or not inputs.samples:
            return f"it needs a calibration in which this layer ran. {_ADVICE}"
        if len(inputs.stored) > 1:
            return "the calibration had too little memory for this layer's full statistics. Calibrate again with more."
        if inputs.samples < (needed := _SAMPLES_PER_DIRECTION * self.rank):
            return f"a rank of {self.rank} needs {needed} samples, and the calibration has {inputs.samples}. {_ADVICE}"
        if (components := components_of(inputs)) is None:
            return "its calibration statistics are zero or not finite. Check that the model works, and calibrate again."
        if (missed := components.missed(self.rank)) > _MAX_DROPPED_SHARE:
            return f"a rank of {self.rank} would drop {missed:.0%} of the layer's input. Give a higher rank. {_ADVICE}"
        return None

    def solve(self, weight: Tensor, dtype: torch.dtype) -> Packed:
        return self.pack_calibrated(weight, dtype, None)[0]

    def pack_calibrated(self, weight: Tensor, dtype: torch.dtype, inputs: Hessian | None) -> tuple[Packed, Rounding]:
        self.require_statistics("this layer", inputs)
        components = components_of(inputs) if inputs else None
        assert components is not None
        down = components.directions[: self.rank].to(weight.device)
        with torch.no_grad(), without_tf32():
            up = (weight.float() @ down.T).to(FACTOR_DTYPE)
        if not up.isfinite().all():
            raise QuantError(f"A weight is too large for the float16 factors of {self.name}. Choose another method.")
        return self._packed(up, down.to(FACTOR_DTYPE).contiguous(), dtype), Rounding.CALIBRATED

    def _packed(self, up: Tensor, down: Tensor, dtype: torch.dtype) -> Packed:
        shape = (len(up), down.shape[1])
        return Packed(LOW_RANK, shape, dtype, up, {"down": down}, method=self.name, options=dataclasses.asdict(self))

    def empty(self, shape: tuple[int, int], dtype: torch.dtype) -> Packed:
        up = torch.empty(shape[0], self.rank, dtype=FACTOR_DTYPE, device="meta")
        return self._packed(up, up.new_empty(self.rank, shape[1]), dtype)

    def weight_bytes(self, rows: int, columns: int) -> int:
        return FACTOR_DTYPE.itemsize * self.rank * (rows + columns)
