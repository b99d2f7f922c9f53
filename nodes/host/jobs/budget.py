"""What a model will weigh once it is quantized, and the check that this is within Fit to Memory's size."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

from comfy_kitchen.tensor import QuantizedTensor

from quant_core.errors import QuantError, format_size
from quant_core.fitting.fit import planned_bytes
from quant_core.planning import Decision, Rule
from quant_core.tensor import true_bytes

from ..runtime.adapters import merged_dtype, merged_shape
from ..runtime.model import compute_dtype
from ..runtime.tree import Tree


def tensor_sizes(patcher: Any, tree: Tree) -> dict[str, int]:
    """The bytes of each tensor if it is not packed."""
    sizes, dtype = {}, compute_dtype(patcher)
    for key, tensor in tree.model.state_dict().items():
        sizes[key] = true_bytes(tensor)
        if key in patcher.patches and not isinstance(tensor, QuantizedTensor):  # Merging may widen it.
            shape = merged_shape(key, tensor, patcher.patches[key])
            sizes[key] = math.prod(shape) * merged_dtype(tensor, dtype).itemsize
    return sizes


def check_budget(patcher: Any, tree: Tree, work: Mapping[str, Decision], rules: Sequence[Rule]) -> None:
    """`work` is by the weight's key. Rules that were fitted to one model can be connected to another."""
    if not (budgets := [rule.budget for rule in rules if rule.budget]):
        return
    size = sum(
        planned_bytes(work[key], own) if key in work else own for key, own in tensor_sizes(patcher, tree).items()
    )
    if size > min(budgets):
        raise QuantError(
            f"Fit to Memory made these rules for {format_size(min(budgets))}, but this model would take "
            f"{format_size(size)}. It differs from the calibrated one in its weight_dtype, its LoRAs, or in being "
            "quantized already. Calibrate it as it is loaded here, or an int8 copy of it, and fit again."
        )
