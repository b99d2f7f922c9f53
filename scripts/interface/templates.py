"""Defines the workflows in `example_workflows/`. `python scripts/dev.py templates` builds them in the browser."""

from . import family_templates
from .graphs import (
    GGUF,
    PANEL_WIDTH,
    SAMPLER,
    SCENE,
    Column,
    calibrate,
    calibration_prompt,
    generate,
    load_encoder,
    load_model,
    load_vae,
    loaders,
    node,
    note,
    ours,
    prompt,
)
from .graphs import MODEL as MODEL_FILE

FOUR_BITS = "comfy_kitchen_int4_w4a8"
SAVED = "quantized_00001_.safetensors"
PUBLISH = "Publish a set"
_FILES = """

**Files.** This is set up for [Z-Image Turbo](https://huggingface.co/Comfy-Org/z_image_turbo). For another model, choose
its files in the loaders and use the sampler settings that it needs."""

TEMPLATES: dict[str, list[Column]] = {
    "Auto Quantize": [
        note(
            """## The best quality that runs fast here

Press **Run**. There is nothing to set.

The first run calibrates, which takes minutes; the node says which stage it is in. The result is cached, so later runs
only load it, also after a restart.

The report on the node says how large the model is, how close to the original, how fast here, and which loader opens
it once you save it.

A LoRA may go before or after the node. Either way it is not merged into the quantized weights, so changing its strength
does not quantize again."""
            + _FILES
        ),
        loaders(),
        prompt() | {"quantize": ours("AutoQuantize", model=["model", 0], clip=["clip", 0])},
        *generate("quantize"),
    ],
    "Wan 2.2 video": family_templates.WAN,
    "SDXL checkpoint": family_templates.SDXL,
    "Check this machine": [
        note(
            """## Which methods are fast here?

Press **Run**. This needs no model, and takes under a minute.

The report says what to use on this card, and ends with a block of text to paste into a bug report. From then on, the
speeds in each node's **method** list are the measured ones."""
        ),
        {"check": ours("CheckMachine")},
    ],
    "Save and reload, step 1": [
        note(
            """## Save files to keep or share

Press **Run**. The model goes to `output/diffusion_models` and its text encoder to `output/clip`. Each save node then
offers its file for download, and says which loaders open it.

Set **size_gb** to make a file for a card with more or less VRAM. The template *Save and reload, step 2* uses both
files."""
            + _FILES
        ),
        {"model": load_model(), "clip": load_encoder()},
        {"quantize": ours("AutoQuantize", model=["model", 0], clip=["clip", 0])},
        {"save": ours("SaveQuantized", model=["quantize", 0])},
        {"encoder": ours("AutoQuantizeTextEncoder", clip=["clip", 0])},
        {"save_encoder": ours("SaveQuantizedTextEncoder", clip=["encoder", 0])},
    ],
    "Save and reload, step 2": [
        note(
            """## Use files that are already quantized

Run *Save and reload, step 1* first, and press **R** to refresh the lists. Or choose files that you downloaded: these
loaders also read GGUF, bitsandbytes, torchao and compressed-tensors files.

The weights stay quantized, so the float model is never in memory. A LoRA goes between Load Prequantized and the
sampler, and keeps its full strength."""
            + _FILES
        ),
        {"clip": ours("LoadPrequantizedTextEncoder", clip_name=SAVED, type="lumina2")},
        prompt() | {"model": ours("LoadPrequantized", model_name=SAVED)},
        *generate("model"),
    ],
    "Compare with the original": [
        note(
            """## See what a method costs

Press **Run**. Compare Models samples the float model and the quantized one from the same seeds. The saved pictures
show the float model's picture, the quantized model's, and their difference.

- **PSNR** says how alike the two are. Higher is closer.
- **Time per step** says whether the method is faster on this machine.
- **Worst layers** are those to give more bits, with Mixed Quant Rules.

Drag the line over the picture on the node. Then choose another **method**, and run again: the float model is not
sampled a second time."""
            + _FILES
        ),
        loaders(),
        prompt() | {"vae": load_vae(), "quantize": ours("QuantizeModel", model=["model", 0])},
        {
            "compare": ours(
                "CompareModels",
                reference=["model", 0],
                model=["quantize", 0],
                vae=["vae", 0],
                **SCENE,
                **SAMPLER,
                seeds=2,
            )
        },
        {"picture": node("SaveImage", (700, 340), images=["compare", 1], filename_prefix="quant_core_comparison")},
    ],
    "Compare with a GGUF": [
        note(
            """## Is it better than the file that you have?

Choose the float model in Load Diffusion Model, and your GGUF of the same model in Load Prequantized. Another pack's
GGUF loader works for **compare_with** too. Press **Run**.

Auto Quantize measures its result and your file on the same prompts. Its report says which is closer to the float model,
and gives the size and the seconds per step of each. Only one model is in VRAM at a time.

To compare at the same size, set **size_gb** to the size of your file."""
            + _FILES
        ),
        loaders() | {"gguf": ours("LoadPrequantized", model_name=GGUF)},
        prompt() | {"quantize": ours("AutoQuantize", model=["model", 0], clip=["clip", 0], compare_with=["gguf", 0])},
        *generate("quantize"),
    ],
    PUBLISH: [
        note(
            """## A folder that is ready to upload

Give the set a **name**. For the model card, give the original model's repository on Hugging Face as **base_model**,
and its **license**. Then press **Run**.

The node calibrates once, and writes files of 8, 6.5 and 4.5 bits per weight that
a current ComfyUI opens without custom nodes, with a model card and a sheet of pictures. They go to
`output/diffusion_models`, in a folder of that name.

After Cancel, press **Run** again: the node makes only the files that are missing. It overwrites nothing and
uploads nothing."""
            + _FILES
        ),
        loaders() | {"vae": load_vae()},
        {"publish": ours("Publish", model=["model", 0], clip=["clip", 0], vae=["vae", 0])},
    ],
    "Mixed rules": [
        note(
            """## A method for each part of the model

Each Mixed Quant Rules node is one rule:

1. The first block stays in float.
2. The other feed-forward layers, which hold most of the weights, go to 4 bits.

All other layers get Quantize Model's own method. Rules must not overlap, so the second excludes the first block.

Layer names differ between models. To find yours, run once without the rules, click a cell of the map, press
**Copy name**, **Copy row** or **Copy block**, and paste that into `target_modules`."""
            + _FILES
        ),
        {"first": ours("MixedQuantRules", target_modules="layers.0", method="keep")},
        loaders()
        | {
            "second": ours(
                "MixedQuantRules",
                rules=["first", 0],
                target_modules="layers.*.feed_forward",
                exclude_modules="layers.0",
                method=FOUR_BITS,
            ),
        },
        prompt() | {"quantize": ours("QuantizeModel", model=["model", 0], rules=["second", 0])},
        *generate("quantize"),
    ],
    "Calibrate and fit": [
        note(
            """## Auto Quantize's steps, one by one

Calibrate samples once with your own prompt and settings. Fit to Memory gives more bits to the layers that matter most,
within **size_gb**. Quantize Model uses the calibration to keep each layer's output close to the original's.

Calibrate has a prompt of its own, so that editing yours does not calibrate again. Nor does a new size.

The calibration is saved for the template *Reuse a calibration*, and for the command line."""
            + _FILES
        ),
        loaders(),
        calibration_prompt() | prompt(),
        {"calibrate": calibrate()},
        {
            "save": ours("SaveCalibration", (PANEL_WIDTH, 220), calibration=["calibrate", 0]),
            "fit": ours("FitToMemory", calibration=["calibrate", 0], size_gb=4.5, stock_formats_only=False),
        },
        {"quantize": ours("QuantizeModel", model=["model", 0], rules=["fit", 0], calibration=["calibrate", 0])},
        *generate("quantize"),
    ],
    "Reuse a calibration": [
        note(
            """## Calibrated, straight from the file

Run *Calibrate and fit* once, or take its file from another machine and put it in `models/calibrations`. Press **R**
to refresh the list, and choose the file in Load Calibration.

Load and Quantize then makes the calibrated model one layer at a time. Quantized Model Cache stores it for the next
start."""
            + _FILES
        ),
        {"cache": ours("DiskCache")},
        {
            "clip": load_encoder(),
            "noted": ours("LoadCalibration", calibration_name="calibration_00001_.safetensors"),
        },
        prompt()
        | {
            "quantize": ours(
                "LoadAndQuantize", model_name=MODEL_FILE, method=FOUR_BITS, cache=["cache", 0], calibration=["noted", 0]
            )
        },
        *generate("quantize"),
    ],
    "Calibrate the text encoder": [
        note(
            """## A text encoder in a method of your choice

Put your own prompts into Calibrate Text Encoder, one per line. A hundred varied prompts work much better than the
four examples.

The result is saved in `output/clip`. Open it with Load Prequantized Text Encoder."""
            + _FILES
        ),
        {"clip": load_encoder()},
        {"calibrate": ours("CalibrateTextEncoder", (PANEL_WIDTH, 300), clip=["clip", 0])},
        {"encoder": ours("QuantizeTextEncoder", clip=["clip", 0], method=FOUR_BITS, calibration=["calibrate", 0])},
        {"save": ours("SaveQuantizedTextEncoder", clip=["encoder", 0], filename_prefix="clip/calibrated")},
    ],
    "Change the method of a file": [
        note(
            """## From one method to another

Quantize Model leaves quantized layers alone. Dequantize Once makes them float again, so that another method can
quantize them. This needs RAM for the whole float model. For an 8-bit file, Auto Quantize does the same with less RAM.

The error of the first rounding stays, and the second adds to it. If you have the original file, start from that.

Choose your file in Load Prequantized. The one named here is made by *Save and reload, step 1*."""
        ),
        {"model": ours("LoadPrequantized", model_name=SAVED)},
        {"float": ours("DequantizeOnce", (260, 0), model=["model", 0])},
        {"quantize": ours("QuantizeModel", model=["float", 0], method=FOUR_BITS)},
        {"save": ours("SaveQuantized", model=["quantize", 0], filename_prefix="diffusion_models/converted")},
    ],
}
