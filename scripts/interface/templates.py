"""The workflows in `example_workflows/`. `python scripts/dev.py templates` builds them in the real interface."""

from .graphs import MODEL as MODEL_FILE
from .graphs import (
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

FOUR_BITS = "comfy_kitchen_int4_w4a8"
SAVED = "quantized_00001_.safetensors"
_SAMPLING = SCENE | SAMPLER
_FILES = """

**Files.** This is set up for [Z-Image Turbo](https://huggingface.co/Comfy-Org/z_image_turbo). For another model, choose
its files in the loaders and use the sampler settings that it needs."""

TEMPLATES: dict[str, list[Column]] = {
    "Quantize and generate": [
        note(
            """## Make a model smaller, and use it

Press **Run**. Quantize Model stores the weights in 8 bits instead of 16, so the model takes half the memory.

Then read its report:

- **Size** is the memory that the model now takes.
- **Weight error** is how far rounding moved the weights. About 1% is usual at 8 bits.
- The **map** has a cell for each layer. Grey layers were left alone; point at one to see why.

Still too large for your card? Set **method** to `comfy_kitchen_int4_w4a8`, which gives about a quarter of the
size. It is made for the RTX 20 series and later, and for AMD. It changes the picture more; the template *Calibrate and
save* wins most of that back."""
            + _FILES
        ),
        loaders(),
        prompt(),
        {"quantize": ours("QuantizeModel", model=["model", 0])},
        *generate("quantize"),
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
        loaders(),
        prompt(),
        {
            "first": ours("MixedQuantRules", target_modules="layers.0", method="keep"),
            "second": ours(
                "MixedQuantRules",
                rules=["first", 0],
                target_modules="layers.*.feed_forward",
                exclude_modules="layers.0",
                method=FOUR_BITS,
            ),
        },
        {"quantize": ours("QuantizeModel", model=["model", 0], rules=["second", 0])},
        *generate("quantize"),
    ],
    "Save and reload, step 1": [
        note(
            """## Quantize once, and keep the result

Press **Run**. The model goes to `output/diffusion_models` and its text encoder to `output/clip`. Each save node then
offers its file for download, and says which loaders open it.

The loaders list those folders too, after you press **R** to refresh. The template *Save and reload, step 2* uses both
files.

To keep a LoRA in the file, load it before Quantize Model."""
            + _FILES
        ),
        {"model": load_model(), "clip": load_encoder()},
        {"quantize": ours("QuantizeModel", model=["model", 0])},
        {"save": ours("SaveQuantized", model=["quantize", 0])},
        {"encoder": ours("QuantizeTextEncoder", clip=["clip", 0])},
        {"save_encoder": ours("SaveQuantizedTextEncoder", clip=["encoder", 0])},
    ],
    "Save and reload, step 2": [
        note(
            """## Use files that are already quantized

Run *Save and reload, step 1* first, and press **R** to refresh the lists. Or choose files that you downloaded: these
loaders also read GGUF, bitsandbytes, torchao and compressed-tensors files.

The weights stay packed, so the float model is never in memory. A LoRA goes between Load Prequantized and the sampler,
and keeps its full strength."""
            + _FILES
        ),
        {"clip": ours("LoadPrequantizedTextEncoder", clip_name=SAVED, type="lumina2")},
        prompt() | {"vae": load_vae()},
        {"model": ours("LoadPrequantized", model_name=SAVED)},
        *generate("model"),
    ],
    "Model too large for RAM": [
        note(
            """## When the float model does not fit in RAM

Load and Quantize takes the place of both Load Diffusion Model and Quantize Model. It reads one layer at a time from the
file, so only the small model has to fit.

The method here is 4-bit, for about a quarter of the size. If you have the room, `comfy_kitchen_int8_w8a8` stays much
closer to the original.

Quantized Model Cache keeps the result in `models/quant_core_cache`, so that the next start is a plain load. Delete that
node if you cannot spare the disk space."""
            + _FILES
        ),
        {"cache": node("QuantCoreDiskCache"), "clip": load_encoder(), "vae": load_vae()},
        prompt(),
        {"quantize": ours("LoadAndQuantize", model_name=MODEL_FILE, method=FOUR_BITS, cache=["cache", 0])},
        *generate("quantize"),
    ],
    "Quantize the text encoder": [
        note(
            """## The text encoder is large too

Many text encoders take as much memory as the model that they serve. Quantize Text Encoder goes between the loader and
the prompt, and halves that.

It saves memory, not time. You can use it together with Quantize Model."""
            + _FILES
        ),
        loaders(),
        {"encoder": ours("QuantizeTextEncoder", clip=["clip", 0])},
        prompt("encoder"),
        *generate("model"),
    ],
    "Calibrate and save": [
        note(
            """## A better picture at the same size

Calibrate samples once with the float model and notes what each layer sees. Quantize Model then rounds so as to keep
each layer's output. That takes longer, and helps most at 3 to 6 bits.

Calibrate has a prompt of its own, so that editing yours does not calibrate again. Make it like your usual ones.

The report shows a larger weight error than without. That is expected: it is the picture that gets closer.

The calibration is saved for the template *Reuse a calibration*."""
            + _FILES
        ),
        loaders(),
        prompt() | calibration_prompt(),
        {"calibrate": calibrate()},
        {"quantize": ours("QuantizeModel", model=["model", 0], method=FOUR_BITS, calibration=["calibrate", 0])},
        {"save": ours("SaveCalibration", calibration=["calibrate", 0])},
        *generate("quantize"),
    ],
    "Reuse a calibration": [
        note(
            """## Calibrated, without the float model

Run *Calibrate and save* once, or take its file from a larger machine and put it in `models/calibrations`. Press **R**
to refresh the list, and choose the file in Load Calibration.

Load and Quantize then makes the calibrated model one layer at a time. A calibration of another model is refused."""
            + _FILES
        ),
        {"clip": load_encoder(), "vae": load_vae()},
        prompt(),
        {"calibration": ours("LoadCalibration", calibration_name="calibration_00001_.safetensors")},
        {"quantize": ours("LoadAndQuantize", model_name=MODEL_FILE, method=FOUR_BITS, calibration=["calibration", 0])},
        *generate("quantize"),
    ],
    "Calibrate and fit": [
        note(
            """## The best model of a given size

Set **size_gb** to what the weights may take. Choose less than your card has, since sampling needs room too.

Calibrate samples once and measures how much each layer matters. Fit to Memory then gives more bits to those that matter
most, and Quantize Model's map shows what each one got.

Calibrate has a prompt of its own, so that editing yours does not calibrate again. A new size does not either.

**stock_formats_only** is off, so that each layer can get anything from 3 to 8 bits. Turn it on for a saved file that
opens without this pack."""
            + _FILES
        ),
        loaders(),
        prompt() | calibration_prompt(),
        {"calibrate": calibrate()},
        {"fit": ours("FitToMemory", calibration=["calibrate", 0], size_gb=4.5, stock_formats_only=False)},
        {"quantize": ours("QuantizeModel", model=["model", 0], rules=["fit", 0], calibration=["calibrate", 0])},
        *generate("quantize"),
    ],
    "Compare with the original": [
        note(
            """## See what a method costs

Press **Run**. Compare Models samples the float model and the quantized one from the same seed. The picture shows the
first, the second, and their difference.

- **PSNR** says how alike the two are. Higher is closer.
- **Time per step** says whether the method is faster on this machine.
- **Worst layers** are those to give more bits, with Mixed Quant Rules.

Then choose another **method**, and run again."""
            + _FILES
        ),
        loaders(),
        prompt(),
        {"quantize": ours("QuantizeModel", model=["model", 0])},
        {"compare": ours("CompareModels", reference=["model", 0], model=["quantize", 0], vae=["vae", 0], **_SAMPLING)},
        {"picture": node("SaveImage", (900, 420), images=["compare", 1], filename_prefix="quant_core_comparison")},
    ],
    "Calibrate the text encoder": [
        note(
            """## A 4-bit text encoder that loses less

Put your own prompts into Calibrate Text Encoder, one a line. A hundred varied ones gain far more than the four that are
there.

The result is saved in `output/clip`. Open it with Load Prequantized Text Encoder."""
            + _FILES
        ),
        {"clip": load_encoder()},
        {"calibrate": ours("CalibrateTextEncoder", (PANEL_WIDTH, 300), clip=["clip", 0])},
        {"encoder": ours("QuantizeTextEncoder", clip=["clip", 0], method=FOUR_BITS, calibration=["calibrate", 0])},
        {"save": ours("SaveQuantizedTextEncoder", clip=["encoder", 0], filename_prefix="clip/calibrated")},
    ],
    "Check this machine": [
        note(
            """## Which methods are fast here?

Press **Run**. This needs no model, and takes under a minute.

The report says what to use on this card, and ends with a block of text to paste into a bug report. From then on, the
line below each node's **method** goes by what was measured."""
        ),
        {"check": ours("CheckMachine")},
    ],
    "Change the method of a file": [
        note(
            """## From one method to another

Quantize Model leaves quantized layers alone. Dequantize Once makes them float again, so that another method can take
them. This needs RAM for the whole float model.

The error of the first rounding stays, and the second adds to it. If you have the original file, start from that.

Choose your file in Load Prequantized. The one named here is made by *Save and reload, step 1*."""
        ),
        {"model": ours("LoadPrequantized", model_name=SAVED)},
        {
            "float": ours("DequantizeOnce", model=["model", 0]),
            "quantize": ours("QuantizeModel", model=["float", 0], method=FOUR_BITS),
        },
        {"save": ours("SaveQuantized", model=["quantize", 0], filename_prefix="diffusion_models/converted")},
    ],
}
