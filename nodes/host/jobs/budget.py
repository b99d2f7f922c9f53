"""What a model will weigh once it is quantized, and the check that this is within Fit to Memory's size."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from comfy_kitchen.tensor import QuantizedTensor

from quant_core.errors import QuantError, format_size
from quant_core.fitting.fit import planned_bytes
from quant_core.planning import Names, Plan, Recipe, Rule
from quant_core.tensor import true_bytes

from ..runtime.adapters import merged_dtype, merged_shape
from ..runtime.model import compute_dtype
from ..runtime.tree import Tree
from .survey import Survey


def tensor_sizes(patcher: Any, tree: Tree) -> dict[str, int]:
    """The bytes of each tensor if it is not packed."""
    sizes, dtype = {}, compute_dtype(patcher)
    for key, tensor in tree.model.state_dict().items():
        sizes[key] = true_bytes(tensor)
        if key in patcher.patches and not isinstance(tensor, QuantizedTensor):  # Merging may widen it.
            shape = merged_shape(key, tensor, patcher.patches[key])
            sizes[key] = math.prod(shape) * merged_dtype(tensor, dtype).itemsize
    return sizes


def check_budget(patcher: Any, found: Survey, plan_for: Callable[[Rule], Plan], recipe: Recipe) -> list[str]:
    """Rules that were fitted to one model can be connected to another. Gives warnings.

    `plan_for` makes the plan from a main rule.
    """
    if not (budgets := [rule.budget for rule in recipe.rules if rule.budget]):
        return []
    sizes, budget = tensor_sizes(patcher, found.tree), min(budgets)

    def size_under(main: Rule) -> int:
        work = {found.keys[decision.layer.name]: decision for decision in plan_for(main).work}
        return sum(planned_bytes(work[key], own) if key in work else own for key, own in sizes.items())

    if (size := size_under(recipe.main)) <= budget:
        return []
    if size_under(replace(recipe.main, excludes=Names())) <= budget:
        return [
            f"exclude_modules takes the model to {format_size(size)}, past the {format_size(budget)} that Fit to "
            "Memory planned for. To keep the size, give Fit to Memory a rule that keeps those layers."
        ]
    raise QuantError(
        f"Fit to Memory made these rules for {format_size(budget)}, but this model would take "
        f"{format_size(size)}. It differs from the calibrated one in its weight_dtype, its LoRAs, or in being "
        "quantized already. Calibrate it as it is loaded here, or an int8 copy of it, and fit again."
    )
