"""A tiny Flux as other programs store it, through Load Prequantized."""

import json

import families
import host
import loras
import producers
import pytest
import torch
from safetensors.torch import load_file, save_file
from toy import DATA, error

from quant_core import QuantError
from quant_core.cli import main
from quant_core.sources import open_source

INT4 = {"weights": {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64, "symmetric": False}}


@pytest.fixture
def models(folder):
    return folder / "diffusion_models"


@pytest.fixture
def tensors(flux, models):
    return load_file(models / "flux.safetensors")


def split(tensors, everything=False):
    weights = {key: value for key, value in tensors.items() if value.ndim == 2 and (everything or "_blocks." in key)}
    return weights, {key: value for key, value in tensors.items() if key not in weights}


def write(dialect, models, weights, others):
    """The name to load, and the decoded weights."""
    if dialect == "gguf":
        kinds = dict(zip(weights, ["Q4_0", "Q8_0", "Q5_1", "Q4_1", "Q5_0"] * 9, strict=False))
        return "m.GGUF", producers.write_gguf(models / "m.GGUF", weights | others, kinds)
    if dialect == "compressed-tensors":
        return "my model/model.safetensors", producers.write_compressed_tensors(
            models / "my model", weights, others, INT4
        )
    if dialect == "plain fp8":
        stored = {key: value.to(torch.float8_e4m3fn) for key, value in weights.items()}
        metadata, decoded = {}, {key: value.float() for key, value in stored.items()}
    elif dialect == "torchao":
        stored, metadata, decoded = producers.torchao(weights, others)
    elif dialect == "comfyui nvfp4":
        stored, metadata, decoded = producers.kitchen(weights, "TensorCoreNVFP4Layout", {"format": "nvfp4"})
    elif dialect == "comfyui int8":
        marker = {"format": "int8_tensorwise", "full_precision_matrix_mult": True}
        stored, metadata, decoded = producers.kitchen(weights, "TensorWiseINT8Layout", marker, per_channel=True)
    else:
        stored, metadata, decoded = getattr(producers, dialect)(weights)
    if dialect == "executorch":
        torch.save(stored | others, models / "m.pth")
        return "m.pth", decoded
    save_file(stored | others, models / "模型.sft", metadata or None)
    return "模型.sft", decoded


def listed(node="QuantCoreLoadPrequantized", field="model_name"):
    options = host.stock.NODE_CLASS_MAPPINGS[node].INPUT_TYPES()["required"][field][1]["options"]
    return [name.replace("\\", "/") for name in options]


def twin_of(models, tensors):
    save_file({key: value.float().contiguous() for key, value in tensors.items()}, models / "twin.safetensors")
    return host.load_stock("twin.safetensors")


DIALECTS = ["comfyui nvfp4", "comfyui int8", "plain fp8", "bitsandbytes", "torchao", "compressed-tensors", "gguf"]


@pytest.mark.parametrize("dialect", [*DIALECTS, "fouroversix", "executorch"])
def test_it_samples_like_its_decoded_twin_takes_a_lora_and_is_saved(flux, models, tensors, dialect):
    weights, others = split(tensors)
    name, decoded = write(dialect, models, weights, others)
    assert name in listed()
    model, twin, lora = host.load_prequantized(name), twin_of(models, others | decoded), loras.make(flux, size=0.5)
    # ExecuTorch rounds activations, and compressed-tensors decodes in bfloat16.
    limit = {"executorch": 0.03, "compressed-tensors": 0.01}.get(dialect, 1e-4)
    result, patched = host.sample(model), loras.apply(model, lora)
    assert error(result, host.sample(twin)) < limit and model.model_size() < 0.45 * twin.model_size()
    assert error(host.sample(patched), host.sample(loras.apply(twin, lora))) < limit
    assert torch.equal(host.sample(host.load_prequantized(host.save(model))), result)
    merged = host.load_prequantized(host.save(patched))
    assert error(host.sample(merged), host.sample(patched)) < 0.6 * error(result, host.sample(patched))
    assert merged.model_size() < 0.45 * twin.model_size()


@pytest.mark.parametrize("dialect", DIALECTS)
def test_diffusers_names_are_joined_without_rounding_again(flux, models, tensors, dialect):
    weights, others = split(families.to_diffusers(tensors), everything=True)
    others["transformer_blocks.0.attn.add_k_proj.weight"] = weights.pop("transformer_blocks.0.attn.add_k_proj.weight")
    name, decoded = write(dialect, models, weights, others)
    model, twin, lora = host.load_prequantized(name), twin_of(models, others | decoded), loras.make(flux, size=0.5)
    limit = 0.01 if dialect == "compressed-tensors" else 1e-4
    result = host.sample(model)
    assert error(result, host.sample(twin)) < limit and model.model_size() < 0.35 * twin.model_size()
    assert error(host.sample(loras.apply(model, lora)), host.sample(loras.apply(twin, lora))) < limit
    assert torch.equal(host.sample(host.load_prequantized(host.save(model))), result)
    assert host.sample(host.load_prequantized(host.save(loras.apply(model, lora)))).isfinite().all()


@pytest.mark.parametrize("gone", ["to_q", "to_k", "to_v"])
def test_a_missing_part_of_a_joined_layer_is_refused(models, tensors, gone):
    converted = families.to_diffusers(tensors)
    del converted[f"transformer_blocks.0.attn.{gone}.weight"]
    save_file(converted, models / "m.safetensors")
    with pytest.raises(QuantError, match=r"m\.safetensors.*img_attn\.qkv"):
        host.load_prequantized("m.safetensors")


@pytest.mark.parametrize("prefix", ["model.diffusion_model.", "diffusion_model.", "transformer.", "model.", "net."])
def test_shards_under_a_prefix(models, tensors, prefix):
    weights, others = split(tensors)
    stored, _, decoded = producers.bitsandbytes(weights)
    producers.write_shards(
        models / "a b" / "transformer", {prefix + k: v for k, v in (stored | others).items()}, "utf-8-sig"
    )
    assert listed() == ["a b/transformer", "flux.safetensors"]
    model = host.load_prequantized("a b/transformer")
    assert error(host.sample(model), host.sample(twin_of(models, others | decoded))) < 1e-4


def test_an_all_in_one_checkpoint_as_forge_saves_it(folder, models, tensors):
    weights, others = split(tensors, everything=True)
    stored, _, decoded = producers.bitsandbytes(weights)
    parts = {"vae.decoder.conv_in.weight": torch.ones(2), "text_encoders.clip_l.logit_scale": torch.ones(())}
    stored = {f"model.diffusion_model.{key}": value for key, value in (stored | others).items()}
    save_file(stored | parts, folder / "checkpoints" / "forge.safetensors")
    assert "checkpoints/forge.safetensors" in listed()
    model, report = host.run("LoadPrequantized", model_name="checkpoints/forge.safetensors").result
    assert "text_encoders, vae" in report
    assert error(host.sample(model), host.sample(twin_of(models, others | decoded))) < 1e-4


def test_a_converted_file_opens_in_the_stock_loader(models, tensors):
    name, decoded = write("fouroversix", models, *split(tensors))
    assert main(["convert", str(models / name), str(models / "stock.safetensors"), "--dialect", "comfyui"]) == 0
    assert (
        error(host.sample(host.load_stock("stock.safetensors")), host.sample(twin_of(models, tensors | decoded))) < 1e-4
    )


def test_a_gguf_of_a_model_with_convolutions_and_bare_tables(models):
    family = families.FAMILIES["wan"]
    tensors = families.random_weights(families.model_on_meta(family).diffusion_model)
    kinds = {key: "Q8_0" for key, value in tensors.items() if value.ndim > 1}
    decoded = producers.write_gguf(models / "wan.gguf", tensors, kinds, "wan")
    results = [
        host.sample(model, latent=family.latent, positive=host.conditioning(family.context))
        for model in (host.load_prequantized("wan.gguf"), twin_of(models, decoded))
    ]
    assert error(*results) < 1e-4


@pytest.mark.parametrize(("key", "message"), [("a.lora_up.weight", "a LoRA"), ("decoder.conv_in.weight", "a VAE")])
def test_a_lora_or_a_vae_picked_by_mistake(models, key, message):
    save_file({key: torch.ones(2, 2)}, models / "wrong.safetensors")
    with pytest.raises(QuantError, match=rf"wrong\.safetensors.*{message}"):
        host.load_prequantized("wrong.safetensors")


def test_a_name_cannot_leave_the_model_folders():
    with pytest.raises(QuantError, match="not in"):
        host.load_prequantized(str(DATA / "format_1" / "model.safetensors"))


def loaded_by_each_node(name):
    method = {"method": "comfy_kitchen_int8_w8a8"}
    yield host.run("LoadPrequantized", model_name=name).result
    yield host.run("LoadAndQuantize", model_name=name, method=method).result


def test_tensors_that_the_model_does_not_use_are_a_note(flux, models, tensors):
    extra = {"last.up.weight": torch.ones(8, 32), "spare.norm.scale": torch.ones(8), "step": torch.tensor(5)}
    extra["double_blocks.0.img_attn.comfy_attention.config"] = torch.tensor(list(b"{}"), dtype=torch.uint8)
    save_file(tensors | extra, models / "m.safetensors")
    for model, report in loaded_by_each_node("m.safetensors"):
        assert "Not used" in report and "last.up.weight" in report
        assert error(host.sample(model), host.sample(flux)) < 0.05


@pytest.mark.parametrize(("name", "in_int8"), [("wan", 0.05), ("sd3", 0.05), ("krea2", 0.15)])
def test_shapes_that_gguf_folded_or_trimmed(models, name, in_int8):
    """ComfyUI configures each model from such a tensor: `patch_embedding`, `pos_embed` or `projector`."""
    family = families.FAMILIES[name]
    tensors = families.random_weights(families.model_on_meta(family).diffusion_model)
    stored = {
        key: value.flatten(0, 1) if value.ndim == 5 or len(value) == 1 < value.ndim else value
        for key, value in tensors.items()
    }
    assert sum(stored[key].shape != value.shape for key, value in tensors.items()) > (name == "wan")
    producers.write_gguf(models / "m.gguf", stored, {}, name)
    inputs = {"latent": family.latent, "positive": host.conditioning(family.context)}
    expected = host.sample(twin_of(models, tensors), **inputs)
    for (model, _), limit in zip(loaded_by_each_node("m.gguf"), (1e-5, in_int8), strict=True):
        assert error(host.sample(model, **inputs), expected) < limit


def test_a_transposed_tensor_is_not_taken_for_a_folded_one(models):
    tensors = families.random_weights(families.model_on_meta(families.FAMILIES["wan"]).diffusion_model)
    tensors["blocks.0.modulation"] = tensors["blocks.0.modulation"][0].t().contiguous()
    save_file(tensors, models / "m.safetensors")
    with pytest.raises(QuantError, match=r"blocks\.0\.modulation .*\(256, 6\)"):
        host.load_prequantized("m.safetensors")


def test_a_large_float_file_stays_mapped(models):
    name = families.write(families.flux(width=512, depth=3), models / "large.safetensors")
    size, expected = (models / name).stat().st_size, host.sample(host.load_stock(name))
    model = host.load_prequantized(name)
    weights = [weight for weight in model.model.diffusion_model.parameters() if weight.ndim == 2]
    starts = [weight.data_ptr() for weight in weights]
    assert size > 64 << 20 and max(starts) - min(starts) < size and {w.dtype for w in weights} == {torch.bfloat16}
    assert error(host.sample(model), expected) < 1e-5


@pytest.mark.slow
def test_sdxls_projections_stored_as_convolutions(models):
    tensors = families.random_weights(families.model_on_meta(families.FAMILIES["sdxl"]).diffusion_model)
    keys = [key for key in tensors if key.endswith(("proj_in.weight", "proj_out.weight"))]
    save_file(tensors | {key: tensors[key][..., None, None] for key in keys}, models / "m.safetensors")
    loaded = host.load_prequantized("m.safetensors").model.diffusion_model.state_dict()
    assert keys and all(torch.equal(loaded[key].bfloat16(), tensors[key]) for key in keys)


def test_a_saved_file_names_its_source_and_drops_its_workflow(models):
    name = families.write(families.flux(), models / "base.safetensors", prompt="secret", by="me")
    for load in (host.load_stock, host.load_prequantized):
        metadata = open_source(models / host.save(host.quantize(load(name)))).metadata
        assert json.loads(metadata["quant_core"])["source"] == {"name": name}
        assert metadata["by"] == "me" and "prompt" not in metadata


@pytest.mark.parametrize(
    ("change", "word"),
    [
        (lambda key: key.replace("img_mlp.0.", "img_mlp.0.inner."), "instead"),
        (lambda key: key.replace("img_in.", "other."), "family's layers"),
        (lambda key: key.replace("_blocks.", "_stages."), "No model"),
    ],
)
def test_a_whole_file_in_an_unknown_layout_is_not_to_be_downloaded_again(models, tensors, change, word):
    save_file({change(key): value for key, value in tensors.items()}, models / "m.safetensors")
    with pytest.raises(QuantError, match=word) as caught:
        host.load_prequantized("m.safetensors")
    assert not any(useless in str(caught.value).lower() for useless in ("download it", "update", "incomplete"))
