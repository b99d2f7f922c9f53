"""The input of Auto Quantize, described once. It holds no module, so ComfyUI stays free to move the weights."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from quant_core.calibration import Calibration
from quant_core.calibration.record import blank_record
from quant_core.fitting.fit import rules_for
from quant_core.layouts.integer import INT8
from quant_core.planning import Layer, Plan, Reason, Rule, make_plan
from quant_core.planning.plan import DEFAULT_METHOD, KEEP
from quant_core.tensor import is_packed, true_bytes, unwrap

from ...runtime.adapters import pair_values
from ...runtime.model import compute_dtype
from ..budget import tensor_sizes
from ..identity import Outline, Sources, running_settings
from ..survey import Survey, survey

_FINE_BITS = 7.9
"""A layer with fewer is left as it is: rounding it again would add to its error."""


@dataclass(frozen=True)
class Source:
    patcher: Any
    model: Calibration
    """Its layers and their true sizes, without statistics. Those of 8 bits count as not quantized."""
    settled: frozenset[str]
    """The layers that are int8 already, and have no patch to merge."""
    coarse: tuple[str, ...]
    """Those of fewer than 8 bits."""
    files: Sources
    identity: str | None

    @classmethod
    def of(cls, patcher: Any) -> "Source":
        found, files = survey(patcher), Sources(patcher)
        sizes, records, settled, coarse = tensor_sizes(patcher, found.tree), {}, set(), []
        for layer in found.layers:
            key, weight = found.keys[layer.name], found.modules[layer.name].weight
            if is_packed(weight) and key in sizes:  # If it is left as it is, its LoRAs stay beside it.
                sizes[key] += pair_values(patcher.patches.get(key, ()), layer.shape) * compute_dtype(patcher).itemsize
            if layer.is_quantized and not layer.skip_reason:
                if not is_packed(weight) or 8 * true_bytes(weight) < _FINE_BITS * math.prod(layer.shape):
                    layer = replace(layer, skip_reason=Reason.QUANTIZED)
                    coarse.append(layer.name)
                else:
                    layer = replace(layer, is_quantized=False)
                    if unwrap(weight).layout == INT8 and key not in patcher.patches:
                        settled.add(layer.name)
            records[layer.name] = replace(blank_record(layer, weight, sizes.get(key, 0)), size=sizes.get(key, 0))
        tree = found.tree.model
        identity = files.identify(tree.state_dict(), patcher.patches, Outline(running_settings(patcher, tree)))
        model = Calibration(records, sum(sizes.values()), found.preset.name)
        return cls(patcher, model, frozenset(settled), tuple(coarse), files, identity)

    @property
    def is_mapped(self) -> bool:
        """Whether its weights are read from a file as they are needed, and so may exceed RAM."""
        return self.patcher.is_dynamic() or hasattr(self.patcher.model, "quant_core_files")

    def plan(self, chosen: Mapping[str, Rule], rules: Sequence[Rule], found: Survey) -> Plan:
        """The plan that the user's rules and the choices make."""

        def opened(layer: Layer) -> Layer:
            stays = layer.name in self.settled and chosen.get(layer.name, Rule("")).method == KEEP
            return layer if stays else self.model.layers[layer.name].layer

        every = [*rules, *rules_for(chosen, 0)]
        plan = make_plan(
            list(map(opened, found.layers)), Rule(DEFAULT_METHOD), every, found.preset, self.patcher.load_device
        )
        # The planner gives every token table int8.
        tables = {d.layer.name: chosen[d.layer.name] for d in plan.work if d.layer.is_table and d.layer.name in chosen}
        decisions = [
            replace(d, method=rule.method, backend=rule.backend()) if (rule := tables.get(d.layer.name)) else d
            for d in plan.decisions
        ]
        return replace(plan, decisions=decisions)
