"""The Check This Machine node, which checks and times the main methods on this device."""

from pathlib import Path

import comfy.model_management
import comfyui_version
import folder_paths
import torch
from comfy_api.latest import io

from quant_core.machine import METHODS, check_machine

from .host.progress import announce, progress
from .ui import inputs

_WORKING_BYTES = 1 << 30


class CheckMachine(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="QuantCoreCheckMachine",
            display_name="Check This Machine",
            search_aliases=["benchmark", "speed test", "which method", "diagnose", "system info"],
            category=inputs.CATEGORY,
            description="Checks and times the main methods on this device, and says which to use. It needs no model.",
            inputs=[],
            outputs=[
                io.String.Output("report", tooltip="Which methods to use here, and text to paste into a bug report.")
            ],
            is_output_node=True,
        )

    @classmethod
    def fingerprint_inputs(cls) -> float:
        """NaN never equals itself, so ComfyUI runs the node every time."""
        return float("nan")

    @classmethod
    def execute(cls) -> io.NodeOutput:
        management = comfy.model_management
        device = management.get_torch_device()
        dtype = management.unet_dtype(supported_dtypes=[torch.bfloat16, torch.float16, torch.float32])
        dtype = management.unet_manual_cast(dtype, device) or dtype
        management.free_memory(_WORKING_BYTES, device)
        announce("Timing each method")
        with progress(len(METHODS)) as advance:
            report = check_machine(
                device, dtype, comfyui_version.__version__, Path(folder_paths.base_path), lambda _: advance()
            )
        return io.NodeOutput(report, ui={"text": [report]})
