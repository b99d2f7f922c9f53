"""The Fit to Memory node, which makes the rules that fit a calibrated model into a size."""

from typing import Any

import comfy.model_management
from comfy_api.latest import io

from quant_core.fit import fit_to_memory
from quant_core.planning.formats import offer
from quant_core.support.vocabulary import with_inputs

from .host.detection import has_format_of
from .host.progress import announce, progress
from .ui import inputs


class FitToMemory(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreFitToMemory",
            display_name="Fit to Memory",
            search_aliases=["fit vram", "size budget", "target size", "automatic mixed precision"],
            category=inputs.CATEGORY,
            description="Chooses each layer's precision to fit a size with the least harm to the model's output.",
            inputs=[
                inputs.Calibration.Input(
                    "calibration",
                    tooltip="Says how much each layer matters. Also connect it to the node that quantizes.",
                ),
                inputs.size_input(
                    8.0, "The most that the weights may take, in GiB. Leave some VRAM free for sampling."
                ),
                inputs.fixed_rules_input(),
                io.Boolean.Input(
                    "stock_formats_only",
                    default=True,
                    optional=True,
                    tooltip="Use only formats that this ComfyUI's own loader opens. Turn it off to allow W3A8 to W6A8, "
                    "which give better quality at the same size. The saved file may then need Load Prequantized.",
                ),
            ],
            outputs=[
                inputs.Rules.Output("rules", tooltip="For Quantize Model, Load and Quantize or Quantize Text Encoder."),
                io.String.Output("report", tooltip="The size, and the rules as text."),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls, calibration: Any, size_gb: float = 8.0, rules: Any = None, stock_formats_only: bool = True
    ) -> io.NodeOutput:
        budget, device = inputs.gib_to_bytes("size_gb", size_gb), comfy.model_management.get_torch_device()
        offered, advice = offer(device, has_format_of if stock_formats_only else None), ""
        if offered.withheld:
            advice = (
                f"Turn stock_formats_only off to allow {', '.join(rule.method for rule in offered.withheld)}, "
                "which this ComfyUI opens only with this pack."
            )
        in_float = {name for name, r in calibration.layers.items() if r.needs_own_loader and stock_formats_only}
        if any(not calibration.layers[name].layer.skip_reason for name in in_float):
            advice += " Some layers are left in float for Load CLIP. Turn stock_formats_only off to quantize them."
        announce("Trying the formats on each layer")
        with progress(len(calibration.layers)) as advance, with_inputs("size_gb"):
            fit = fit_to_memory(
                calibration,
                budget,
                inputs.with_node_titles(rules),
                offered.formats,
                device,
                lambda _: advance(),
                offered.reserve,
                advice.strip(),
                in_float,
                balance_columns=not stock_formats_only,
            )
        return io.NodeOutput(fit.rules, fit.report, ui={"text": [fit.report]})
