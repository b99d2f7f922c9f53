"""The Load Prequantized Text Encoder node, which loads quantized text encoders without dequantizing them."""

from pathlib import PureWindowsPath

from comfy_api.latest import io

from .host.files.encoder_loading import load_text_encoders
from .host.files.model_files import fingerprint, model_names
from .host.files.vision import mmproj_names
from .host.text_encoders import clip_types
from .ui import inputs
from .ui.panel import with_report

NONE = "none"


class LoadPrequantizedTextEncoder(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        names = model_names("text_encoders")
        more = "Another text encoder, quantized or float, for a model that uses several. It may also be an mmproj file."
        return io.Schema(
            node_id="QuantCoreLoadPrequantizedTextEncoder",
            display_name="Load Prequantized Text Encoder",
            search_aliases=["quantized clip loader", "gguf clip loader", "load t5"],
            category=inputs.CATEGORY,
            description="Loads up to four text encoders, and keeps the quantized ones quantized.",
            inputs=[
                io.Combo.Input("clip_name", names, tooltip="A file in models/text_encoders, or in the output folder."),
                io.Combo.Input("type", clip_types(), tooltip="The model that the text is for, as in Load CLIP."),
                *(
                    io.Combo.Input(f"clip_name{number}", [NONE, *names], default=NONE, optional=True, tooltip=more)
                    for number in (2, 3, 4)
                ),
            ],
            outputs=[
                io.Clip.Output(tooltip=inputs.QUANTIZED_OUTPUT_HELP),
                inputs.report_output(),
            ],
            has_intermediate_output=True,
        )

    @classmethod
    def fingerprint_inputs(cls, **inputs: object) -> str:
        """An mmproj file that appears beside the encoder changes the result too."""
        names = [name for key, name in inputs.items() if key.startswith("clip_name")]
        beside = set(mmproj_names(name for name in names if isinstance(name, str)))
        towers = [name for name in model_names("text_encoders") if PureWindowsPath(name).name in beside]
        return fingerprint("text_encoders", *names, *towers)

    @classmethod
    def execute(
        cls,
        clip_name: str,
        type: str = "stable_diffusion",
        clip_name2: str = NONE,
        clip_name3: str = NONE,
        clip_name4: str = NONE,
    ) -> io.NodeOutput:
        names = [clip_name, *(name for name in (clip_name2, clip_name3, clip_name4) if name and name != NONE)]
        clip, report = load_text_encoders(names, type)
        return with_report(clip, report)
