"""The extension that ComfyUI loads. It lists the nodes and sets up what they share."""

from pathlib import Path

import folder_paths
from comfy_api.latest import ComfyExtension, io

from quant_core.checkpoints.parts import remove_parts_on_sigterm
from quant_core.kernels import measurements

from .auto_quantize import AutoQuantize
from .auto_quantize_text_encoder import AutoQuantizeTextEncoder
from .calibrate import Calibrate
from .calibrate_text_encoder import CalibrateTextEncoder
from .check_machine import CheckMachine
from .compare_models import CompareModels
from .dequantize_once import DequantizeOnce
from .disk_cache import DiskCache
from .fit_to_memory import FitToMemory
from .load_and_quantize import LoadAndQuantize
from .load_calibration import LoadCalibration
from .load_prequantized import LoadPrequantized
from .load_prequantized_text_encoder import LoadPrequantizedTextEncoder
from .mixed_quant_rules import MixedQuantRules
from .publish import Publish
from .quantize_model import QuantizeModel
from .quantize_text_encoder import QuantizeTextEncoder
from .save_calibration import SaveCalibration
from .save_quantized import SaveQuantized
from .save_quantized_text_encoder import SaveQuantizedTextEncoder
from .ui.routes import add_routes


class QuantCoreExtension(ComfyExtension):
    async def on_load(self) -> None:
        add_routes()
        remove_parts_on_sigterm()
        measurements.keep_in(Path(folder_paths.get_user_directory()) / "quant_core" / "measurements.json")

    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [
            AutoQuantize,
            AutoQuantizeTextEncoder,
            QuantizeModel,
            MixedQuantRules,
            DequantizeOnce,
            SaveQuantized,
            LoadPrequantized,
            LoadAndQuantize,
            DiskCache,
            QuantizeTextEncoder,
            SaveQuantizedTextEncoder,
            LoadPrequantizedTextEncoder,
            Calibrate,
            CalibrateTextEncoder,
            SaveCalibration,
            LoadCalibration,
            FitToMemory,
            CompareModels,
            CheckMachine,
            Publish,
        ]
