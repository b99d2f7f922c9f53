"""Fit to Memory."""

from typing import Any

import comfy.model_management
from comfy_api.latest import io

from quant_core.planning.fit import ALL_FORMATS, STOCK_FORMATS, fit_to_memory

from . import inputs
from .host.progress import progress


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
                inputs.Calibration.Input("calibration", tooltip="Give the same one to the node that quantizes."),
                io.Float.Input(
                    "size_gb",
                    default=8.0,
                    min=0.0,
                    max=4096.0,
                    step=0.001,  # The interface rounds what is typed to this many decimals.
                    round=0.000001,
                    tooltip="The most that the weights may take, in GiB. Sampling needs room on the card beside them.",
                ),
                inputs.rules_input("Rules to keep. Only the layers that they leave free are planned."),
                io.Boolean.Input(
                    "stock_formats_only",
                    default=True,
                    optional=True,
                    tooltip="Off also allows NF4, which is smaller, but then the saved file needs Load Prequantized.",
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
        budget, formats = inputs.gib_to_bytes("size_gb", size_gb), STOCK_FORMATS if stock_formats_only else ALL_FORMATS
        device = comfy.model_management.get_torch_device()
        with progress(len(calibration.layers)) as advance:
            fit = fit_to_memory(calibration, budget, rules or (), formats, device, lambda share: advance())
        return io.NodeOutput(fit.rules, fit.report, ui={"text": [fit.report]})
