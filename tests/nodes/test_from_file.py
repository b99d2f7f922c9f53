"""Load and Quantize, its cache, and `quant-core quantize` beside the nodes."""

import os

import families
import host
import loras
import pytest
import torch
from safetensors.torch import load_file, save_file
from toy import error

from quant_core import QuantError, iter_dequantized
from quant_core.cli import main


@pytest.fixture
def models(folder, flux):
    return folder / "diffusion_models"


@pytest.fixture
def entries(folder, monkeypatch):
    path = folder / "quant_core_cache"
    monkeypatch.setitem(host.folder_paths.folder_names_and_paths, path.name, ([str(path)], set()))
    return path


def from_file(name="flux.safetensors", method="comfy_kitchen_int8_w8a8", size_gb=None, options=None, **inputs):
    cache = None if size_gb is None else host.run("DiskCache", size_gb=size_gb)[0]
    method = {"method": method, **(options or {})}
    return host.run("LoadAndQuantize", model_name=name, method=method, cache=cache, **inputs).result


@pytest.mark.parametrize("method", ["comfy_kitchen_int8_w8a8", "fouroversix_nvfp4", "bitsandbytes_nf4"])
def test_it_equals_loading_and_then_quantizing(flux, models, method):
    inputs = {"exclude_modules": "txt_attn", "rules": host.rules(("img_mlp.0", "torchao_int8_w8a16"))}
    expected, expected_report = host.quantize_with_report(flux, method, **inputs)
    model, report = from_file(method=method, **inputs)
    assert report == expected_report and torch.equal(host.sample(model), host.sample(expected))
    lora = loras.make(flux, "lora", size=0.3)
    assert torch.equal(host.sample(loras.apply(model, lora)), host.sample(loras.apply(expected, lora)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float8_e4m3fn])
def test_the_result_does_not_depend_on_the_file(folder, dtype):
    path = folder / "diffusion_models" / "m.safetensors"
    tensors = families.random_weights(families.model_on_meta(families.flux()).diffusion_model, torch.float32)
    save_file({key: value.to(dtype) if value.ndim == 2 else value for key, value in tensors.items()}, path)
    model = from_file(path.name)[0]
    expected = host.sample(model)
    assert error(expected, host.sample(host.load_stock(path.name))) < 0.1
    with path.open("r+b") as file:
        file.write(bytes(path.stat().st_size))
    assert torch.equal(host.sample(model), expected)


@pytest.mark.parametrize("prefix", ["", "transformer."])
def test_diffusers_names(flux, models, prefix):
    converted = families.to_diffusers(load_file(models / "flux.safetensors"))
    save_file({prefix + key: value for key, value in converted.items()}, models / "d.safetensors")
    model, expected = (
        from_file("d.safetensors", exclude_modules="txt_attn")[0],
        host.quantize(flux, exclude_modules="txt_attn"),
    )
    assert torch.equal(host.sample(model), host.sample(expected))


@pytest.mark.parametrize("method", ["comfy_kitchen_int8_w8a8", "bitsandbytes_nf4"])
def test_a_cached_model_is_the_same_and_is_not_packed_again(models, entries, method, monkeypatch):
    model, report = from_file(method=method, size_gb=1)
    monkeypatch.delattr(host.pack_module("host.jobs.packing"), "run")
    again, second_report = from_file(method=method, size_gb=1)
    assert torch.equal(host.sample(again), host.sample(model))
    assert second_report == report.replace("saved for the next start", "loaded from the disk cache") != report


def test_another_recipe_or_source_misses_the_cache(models, entries):
    changes = [{}, {"options": {"convrot": False}}, {"exclude_modules": "qkv"}, {"protect_sensitive": False}]
    for inputs in [*changes, {"rules": host.rules(("proj", "keep"))}]:
        assert "Cache: saved" in from_file(size_gb=1, **inputs)[1]
    assert "Cache: loaded" in from_file(size_gb=1, options={"convrot": True})[1]
    (path := models / "flux.safetensors").touch()
    assert "Cache: loaded" in from_file(size_gb=1)[1]
    before = path.stat()
    path.write_bytes(flip(path.read_bytes()))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "Cache: saved" in from_file(size_gb=1)[1]


def flip(data):
    return data[: len(data) // 2] + bytes([data[len(data) // 2] ^ 1]) + data[len(data) // 2 + 1 :]


@pytest.mark.parametrize("ending", ["safetensors", "json"])
@pytest.mark.parametrize("damage", [flip, lambda data: data[:-9], None])
def test_a_damaged_entry_is_rebuilt(models, entries, ending, damage):
    from_file(size_gb=1)
    [path] = entries.glob(f"*.qc-*.{ending}")
    whole = path.read_bytes()
    path.unlink() if damage is None else path.write_bytes(damage(whole))
    assert "Cache: saved" in from_file(size_gb=1)[1] and not path.exists()
    assert "Cache: loaded" in from_file(size_gb=1)[1]


def test_the_cache_keeps_to_its_limit_and_clears_up_after_a_crash(models, entries):
    from_file(size_gb=1)
    [first] = entries.glob("*.safetensors")
    limit = 2.5 * first.stat().st_size / 2**30
    left, mine = entries / f".{'0' * 32}.part", entries / "mine.safetensors"
    for path in (left, mine):
        path.write_bytes(b"x")
        os.utime(path, (0, 0))
    for options in ({"convrot": False}, {}, {"convrot_groupsize": 64}):
        from_file(size_gb=limit, options=options)
    assert mine.exists() and not left.exists() and len(list(entries.glob("*.qc-*.json"))) == 2
    assert "not cached" in from_file(method="bitsandbytes_nf4", size_gb=limit / 100)[1]
    assert len(list(entries.glob("*.qc-*.json"))) == 2


def test_a_cache_that_cannot_be_written_is_only_a_warning(models, entries):
    entries.write_text("a file is in the way")
    assert "not cached" in from_file(size_gb=1)[1]


def test_bad_input(models):
    with pytest.raises(QuantError, match="no layer"):
        from_file(target_modules="nothing")
    with pytest.raises(QuantError, match="not in"):
        from_file("other.safetensors")


def command(models, source, *arguments):
    assert main(["quantize", str(models / source), str(models / "out.safetensors"), *map(str, arguments)]) == 0
    return "out.safetensors"


@pytest.mark.parametrize("method", ["comfy_kitchen_int8_w8a8", "fouroversix_nvfp4"])
def test_the_command_writes_what_the_nodes_write(flux, models, method):
    (models / "rules.txt").write_text("keep: txt_attn\ncomfy_kitchen_int8_w8a8: img_in")
    name = command(models, "flux.safetensors", "--method", method, "--rules", models / "rules.txt")
    model = host.quantize(flux, method, rules=host.rules(("txt_attn", "keep"), ("img_in", "comfy_kitchen_int8_w8a8")))
    expected, written = dict(iter_dequantized(models / host.save(model))), dict(iter_dequantized(models / name))
    assert written.keys() == expected.keys() and all(torch.equal(written[k].float(), expected[k]) for k in expected)
    assert torch.equal(host.sample(host.load_stock(name)), host.sample(model))


@pytest.mark.parametrize("form", ["plain", "all in one", "diffusers"])
@pytest.mark.parametrize("method", ["bitsandbytes_nf4", "torchao_int8_w8a16", "comfy_kitchen_int8_w8a8"])
def test_comfyui_reads_the_commands_file_rightly_or_names_the_node(flux, models, method, form, capsys):
    tensors, vae = load_file(models / "flux.safetensors"), {"vae.decoder.mid.0.q.weight": torch.randn(256, 256)}
    if form == "all in one":
        tensors = {f"model.diffusion_model.{key}": value for key, value in tensors.items()} | vae
    save_file(families.to_diffusers(tensors) if form == "diffusers" else tensors, models / "in.safetensors", {"a": "b"})
    name = command(models, "in.safetensors", "--method", method)
    result = host.sample(host.load_prequantized(name))
    assert 0 < error(result, host.sample(flux)) < 0.3
    if "without this pack" in capsys.readouterr().out:
        assert torch.equal(host.sample(host.load_stock(name)), result) and form != "diffusers"
    else:
        with pytest.raises(KeyError, match="Load Prequantized"):
            host.load_stock(name)
    if form == "all in one":
        assert all(torch.equal(load_file(models / name)[key], value) for key, value in vae.items())
