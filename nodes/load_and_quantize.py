"""The Load and Quantize node, which quantizes a model from its file, one layer at a time."""

from typing import Any

from comfy_api.latest import io

from quant_core.planning import Recipe

from .host.files.model_files import fingerprint, model_names
from .host.jobs.quantize import load_and_quantize
from .ui import inputs
from .ui.panel import with_report


class LoadAndQuantize(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreLoadAndQuantize",
            display_name="Load and Quantize",
            search_aliases=["low ram", "large model", "streaming loader", "quantize on load"],
            category=inputs.CATEGORY,
            description="Quantizes a diffusion model straight from its file. The float model need not fit in RAM.",
            inputs=[
                io.Combo.Input(
                    "model_name",
                    model_names("diffusion_models"),
                    tooltip=inputs.MODEL_FILE_HELP,
                ),
                *inputs.quantize_inputs(inputs.cache_input()),
            ],
            hidden=list(inputs.HIDDEN),
            outputs=[
                io.Model.Output(tooltip=inputs.QUANTIZED_OUTPUT_HELP),
                inputs.report_output(),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(
        cls,
        model_name: str,
        target_modules: str = "",
        exclude_modules: str = "",
        protect_sensitive: bool = True,
        compute_device: str = "auto",
        method: dict[str, Any] | None = None,
        rules: Any = None,
        cache: Any = None,
        calibration: Any = None,
    ) -> io.NodeOutput:
        rule = inputs.parse_rule(inputs.as_sent(cls, method), target_modules, exclude_modules)
        recipe = Recipe(rule, inputs.with_node_titles(rules), protect_sensitive)
        return with_report(*load_and_quantize(model_name, recipe, inputs.on_cpu(compute_device), calibration, cache))

    @classmethod
    def fingerprint_inputs(cls, model_name: str | None = None, **others: object) -> str:
        return fingerprint("diffusion_models", model_name)
