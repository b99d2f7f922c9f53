"""`from_pretrained` and `save_pretrained` of transformers and diffusers."""

import copy
import json
import os
import subprocess
import sys
from pathlib import Path

import diffusers
import pretrained
import pytest
import torch
import transformers
from pretrained import output, packed, same_bytes, saved
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from toy import METHODS, error

import quant_core
from quant_core import MixedQuantizeConfig, QuantError, QuantizeConfig
from quant_core.integrations import diffusers as for_diffusers
from quant_core.integrations import transformers as for_transformers

MODELS = {"llama": pretrained.llama, "t5": pretrained.t5, "clip": pretrained.clip, "flux": pretrained.flux}
ONE_OF_EACH_LIBRARY = ["llama", "flux"]


class Source:
    """A float model in a folder."""

    def __init__(self, model, folder, **options):
        self.model, self.folder = model, saved(model, folder, **options)
        self.open = type(model).from_pretrained
        self.config = (for_diffusers if isinstance(model, diffusers.ModelMixin) else for_transformers).QuantCoreConfig

    def quantized(self, method="int8", calibration=None, **options):
        return self.open(self.folder, quantization_config=self.config(method, calibration), **options)


@pytest.fixture
def source(request, tmp_path):
    return Source(MODELS[request.param](), tmp_path / "float", max_shard_size="3MB")


def sources(*names):
    return pytest.mark.parametrize("source", names, indirect=True)


def names_of(model):
    return [key.removesuffix(".weight") for key in packed(model)]


@sources(*ONE_OF_EACH_LIBRARY)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.quick("dtype0-llama|dtype1-flux")
def test_loading_gives_the_bytes_of_quantize_model(source, dtype):
    model = source.quantized("w4a8", dtype=dtype)
    expected = source.open(source.folder, dtype=dtype)
    QuantizeConfig("w4a8", target_modules=names_of(model)).quantize_model(expected)
    assert len(packed(model)) >= 14 and same_bytes(model, expected)
    assert torch.equal(output(model), output(expected))


@sources(*MODELS)
def test_the_preset_and_the_model_say_what_stays_in_float(source):
    model = source.quantized()
    linears = {name for name, module in model.named_modules() if isinstance(module, torch.nn.Linear)}
    expected = {
        "LlamaForCausalLM": {"lm_head"},
        "T5EncoderModel": {"encoder.block.0.layer.1.DenseReluDense.wo"},
        "CLIPTextModel": set(),
        "FluxTransformer2DModel": {name for name in linears if "transformer_blocks." not in name},
    }
    assert linears - set(names_of(model)) == expected[type(model).__name__]
    assert 0 < error(output(model), output(source.model)) < 0.05


def test_what_a_model_of_diffusers_keeps_in_float32_is_quantized_only_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(diffusers.FluxTransformer2DModel, "_keep_in_fp32_modules", ["to_q"])
    source = Source(pretrained.flux(), tmp_path)
    weight = source.quantized(dtype=torch.bfloat16).transformer_blocks[0].attn.to_q.weight
    assert type(weight) is torch.nn.Parameter and weight.dtype == torch.float32
    named = source.quantized(QuantizeConfig("int8", target_modules=["to_q", "context_embedder"]))
    assert {name.rpartition(".")[2] for name in names_of(named)} == {"to_q", "context_embedder"}


@sources("llama")
def test_a_mixed_config_with_a_calibration(source):
    calibration = quant_core.calibrate(source.model, [torch.randint(512, (4, 64))], probes=0)
    attention = QuantizeConfig("w4a8", target_modules=["q_proj", "o_proj"])
    mixed = MixedQuantizeConfig([attention, QuantizeConfig("w6a8", target_modules=["up_proj"])])
    model = source.quantized(mixed, calibration)
    assert same_bytes(model, mixed.quantize_model(source.model, calibration=calibration))
    assert not same_bytes(model, source.quantized(mixed))
    assert model.config.quantization_config.calibration is None


@sources(*ONE_OF_EACH_LIBRARY)
def test_bad_input_is_named(source, tmp_path):
    other = type(source.model)(source.model.config) if hasattr(source.model, "lm_head") else pretrained.flux()
    with quant_core.calibrating(other) as recording:
        output(other)
    with pytest.raises(QuantError, match="another model"):
        source.quantized("w4a8", recording.result())
    with pytest.raises(QuantError, match="no layer"):
        source.quantized(QuantizeConfig("int8", target_modules=["to_nowhere"]))
    with pytest.raises(QuantError, match="Unknown method"):
        source.config("w4a9")
    with pytest.raises(QuantError, match="dequant_once"):
        source.config(QuantizeConfig("int8", mode="dequant_once"))
    name = names_of(source.quantized())[3]
    source.model.get_submodule(name).weight.data[0, 0] = torch.nan
    with pytest.raises(QuantError, match=f"{name} holds NaN"):
        Source(source.model, tmp_path / "damaged").quantized()


def test_a_model_whose_layers_are_all_protected_is_refused(tmp_path):
    with pytest.raises(QuantError, match=r"small.*target_modules"):
        Source(pretrained.llama(width=32), tmp_path).quantized()


def test_a_fused_weight_that_transformers_splits_on_loading(tmp_path):
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    source = Source(
        transformers.NomicBertModel(transformers.NomicBertConfig(vocab_size=64, **sizes)), tmp_path / "float"
    )
    assert any("Wqkv" in key for key in load_file(source.folder / "model.safetensors"))
    config = QuantizeConfig("int8", target_modules=["k_proj"])
    model = source.quantized(config)
    assert same_bytes(model, config.quantize_model(source.model))
    assert same_bytes(source.open(saved(model, tmp_path / "saved")), model)


@sources(*MODELS)
@pytest.mark.quick("llama|clip|flux")
def test_a_saved_folder_opens_bit_for_bit_without_decoding(source, tmp_path, monkeypatch):
    model = source.quantized(dtype=torch.bfloat16)
    folder = saved(model, tmp_path / "saved", max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert json.loads((folder / "config.json").read_text())["quantization_config"]["quant_method"] == "quant_core"
    with monkeypatch.context() as patch:
        patch.setattr(quant_core.tensor, "decode", lambda *args: pytest.fail("a float weight was made"))
        opened, notes = source.open(folder, output_loading_info=True)
    assert not any(notes.values())
    assert same_bytes(opened, model) and torch.equal(output(opened), output(model))
    assert same_bytes(source.open(saved(copy.deepcopy(opened), folder)), model)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.quick("fouroversix_nvfp4$|nf4|torchao_int8_w8a16|compressed_tensors_int4")
def test_every_method_survives_a_folder(method, tmp_path):
    source = Source(pretrained.llama(layers=1, attention_bias=True), tmp_path / "float")
    model = source.quantized(method)
    opened = source.open(saved(model, tmp_path / "saved", max_shard_size="200KB"))
    assert {weight.method for weight in packed(opened).values()} == {method}
    assert torch.equal(output(opened), output(model))
    assert opened.lm_head.weight is opened.model.embed_tokens.weight


@sources("llama")
def test_a_saved_folder_opens_in_another_class_and_with_load_prequantized(source, tmp_path):
    model = source.quantized()
    folder = saved(model, tmp_path / "saved", max_shard_size="500KB")
    assert same_bytes(transformers.AutoModel.from_pretrained(folder), model.model)
    with torch.device("meta"):
        assert same_bytes(quant_core.load_prequantized(pretrained.llama(), folder), model)


def test_a_saved_folder_has_the_published_names(tmp_path):
    """transformers renames a ViT's tensors as it loads them."""
    sizes = {"hidden_size": 256, "intermediate_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    source = Source(transformers.ViTModel(transformers.ViTConfig(image_size=32, **sizes)), tmp_path / "float")
    published = set(load_file(source.folder / "model.safetensors"))
    assert published != set(source.model.state_dict())
    model = source.quantized()
    for name in ("first", "second"):
        opened = source.open(saved(model, tmp_path / name))
        assert {key for key, _ in quant_core.iter_dequantized(tmp_path / name)} == published
        assert same_bytes(opened, model)
        model = opened


def test_without_the_integration_the_load_stops(tmp_path, monkeypatch):
    folders = {}
    for name, method in (("llama", "int8"), ("llama", "compressed_tensors_int4"), ("t5", "fp8"), ("flux", "int8")):
        source = Source(MODELS[name](), tmp_path / "float" / name)
        folders[saved(source.quantized(method), tmp_path / f"{name}-{method}")] = source.open
    for library in (transformers, diffusers):
        monkeypatch.delitem(library.quantizers.auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "quant_core")
        monkeypatch.delitem(library.quantizers.auto.AUTO_QUANTIZER_MAPPING, "quant_core")
    for folder, load in folders.items():
        with pytest.raises((RuntimeError, ValueError), match=r"mismatch|quant_core"):
            load(folder)


@sources(*ONE_OF_EACH_LIBRARY)
def test_a_folder_that_has_lost_a_scale_is_refused(source, tmp_path):
    (path,) = saved(source.quantized(), tmp_path / "saved").glob("*.safetensors")
    with safe_open(path, "pt") as file:
        metadata, tensors = file.metadata(), {key: file.get_tensor(key).clone() for key in file.keys()}  # noqa: SIM118
    del tensors[next(key for key in tensors if key.endswith("weight_scale"))]
    save_file(tensors, path, metadata)
    with pytest.raises(QuantError, match="weight_scale"):
        source.open(path.parent)


@pytest.mark.parametrize("by_backend", [False, True])
@pytest.mark.quick("True")
def test_a_pipeline_takes_it_for_its_transformer_and_text_encoder(by_backend, tmp_path):
    folder, names = saved(pretrained.flux_pipeline(), tmp_path / "float"), ["transformer", "text_encoder_2"]
    configs = [for_diffusers.QuantCoreConfig("w6a8"), for_transformers.QuantCoreConfig("w6a8")]
    config = (
        diffusers.PipelineQuantizationConfig("quant_core", {"method": "w6a8"}, names)
        if by_backend
        else diffusers.PipelineQuantizationConfig(quant_mapping=dict(zip(names, configs, strict=True)))
    )
    pipeline = diffusers.FluxPipeline.from_pretrained(folder, quantization_config=config)
    assert packed(pipeline.transformer) and packed(pipeline.text_encoder_2) and not packed(pipeline.text_encoder)
    picture = pretrained.picture(pipeline)
    assert 0 < error(picture, pretrained.picture(diffusers.FluxPipeline.from_pretrained(folder))) < 0.05
    opened = diffusers.FluxPipeline.from_pretrained(saved(pipeline, tmp_path / "saved"))
    assert torch.equal(pretrained.picture(opened), picture)


def test_from_single_file(tmp_path):
    source = Source(pretrained.flux(), tmp_path)
    model = diffusers.FluxTransformer2DModel.from_single_file(
        str(tmp_path / "diffusion_pytorch_model.safetensors"), config=str(tmp_path), quantization_config=source.config()
    )
    assert same_bytes(model, source.quantized())


@sources(*ONE_OF_EACH_LIBRARY)
def test_the_footprint_is_that_of_the_codes_and_scales(source):
    model = source.quantized()
    weights = [source.model.get_parameter(key) for key in packed(model)]
    saving = sum(3 * weight.numel() - 4 * len(weight) for weight in weights)  # A byte each, and a float32 for a row.
    footprint = model.get_memory_footprint()
    assert footprint == source.model.get_memory_footprint() - saving and isinstance(footprint, int)


@sources(*ONE_OF_EACH_LIBRARY)
def test_dequantize_gives_a_float_model(source, tmp_path):
    model = source.quantized("bitsandbytes_nf4")
    expected = output(model)
    opened = source.open(saved(model.dequantize(), tmp_path / "saved"))
    assert not packed(opened) and error(output(opened), expected) < 1e-4


@sources(*ONE_OF_EACH_LIBRARY)
@pytest.mark.parametrize("is_saved", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.quick("dtype1-(False-flux|True-llama)")
def test_a_device_map_with_a_disk_holds_the_codes_there(source, is_saved, dtype, tmp_path):
    whole = source.quantized("int8", dtype=dtype)
    on_disk = "model.layers.1" if hasattr(whole, "lm_head") else "transformer_blocks"
    places = pretrained.device_map(whole, {on_disk: "disk"})
    options = {"device_map": places, "offload_folder": tmp_path / "offload", "dtype": dtype}
    model = (
        source.open(saved(whole, tmp_path / "saved"), **options) if is_saved else source.quantized("int8", **options)
    )
    assert torch.equal(output(model), output(whole))
    assert packed(model).keys() == packed(whole).keys()
    assert all(weight.codes.is_meta == key.startswith(on_disk) for key, weight in packed(model).items())
    codes = sum(weight.nbytes for key, weight in packed(whole).items() if key.startswith(on_disk))
    written = sum(file.stat().st_size for file in (tmp_path / "offload").iterdir())
    assert written < 0.1 * codes if is_saved else codes < written < 1.1 * codes
    if hasattr(whole, "lm_head"):
        assert same_bytes(source.open(saved(model, tmp_path / "again")), whole)


@sources(*ONE_OF_EACH_LIBRARY)
@pytest.mark.quick("flux")
def test_an_automatic_device_map_counts_the_quantized_size(source, tmp_path):
    size = source.quantized("int8").get_memory_footprint()
    assert 1.6 * size < source.model.get_memory_footprint()
    for share, expected in ((1.6, {"cpu"}), (0.9, {"cpu", "disk"})):
        options = {"max_memory": {"cpu": int(share * size)}, "offload_folder": tmp_path / "offload"}
        model = source.quantized("int8", device_map="auto", **options)
        assert set(getattr(model, "hf_device_map", {"": "cpu"}).values()) == expected


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("library", ["transformers", "diffusers"])
def test_the_peak_of_private_memory_is_the_result_and_about_one_layer(library, tmp_path):
    """At two sizes, ten times apart. The largest layer takes 8 MiB in the Llama, and 6 MiB in the Flux."""
    build = (lambda n: pretrained.llama(n, 1024)) if library == "transformers" else (lambda n: pretrained.flux(n, 4))
    folders = [saved(build(count).bfloat16(), tmp_path / str(count)) for count in (1, 2, 20)]
    script = Path(pretrained.__file__).with_name("pretrained_memory.py")
    variables = os.environ | {"PYTHONPATH": str(Path(quant_core.__file__).parent.parent)}
    run = subprocess.run([sys.executable, script, library, *folders], env=variables, capture_output=True, check=True)
    results = json.loads(run.stdout.splitlines()[-1])
    assert results[1]["size"] > 8 * results[0]["size"]
    for result in results:
        assert max(result["quantizing"], result["opening"]) < result["size"] + (40 << 20)
