import errno
import json
import os
import subprocess
import sys
from pathlib import Path

import host
import loras
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from toy import MAIN_METHODS, METHODS, ONE_OF_EACH, STOCK_METHODS, error

from quant_core import QuantError


def in_fresh_process(loader, folder, names):
    script = Path(host.__file__).with_name("fresh_process.py")
    subprocess.run([sys.executable, script, loader, folder, *names], check=True, cwd=folder)
    return torch.load(folder / "results.pt")


def metadata_of(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


@pytest.mark.ci
def test_every_method_reloads_in_a_fresh_process(flux, folder):
    models = {method: host.quantize(flux, method) for method in METHODS}
    chain = host.rules(("qkv", "bitsandbytes_nf4"), ("*_mlp", "torchao_int8_w8a8"), ("linear1", "fouroversix_mxfp4"))
    models["mixed"] = host.quantize(flux, rules=chain)
    models["mixed_stock"] = host.quantize(flux, rules=host.rules(("*_mlp", "fouroversix_nvfp4")))
    models["unprotected_stock"] = host.quantize(flux, "fouroversix_nvfp4", protect_sensitive=False)
    models["unprotected"] = host.quantize(flux, "torchao_int8_w8a16", protect_sensitive=False)
    models["narrowed"] = host.quantize(flux, rules=host.rules(("txt_in", "fouroversix_nvfp4")))
    models["threshold"] = host.quantize(flux, "bitsandbytes_int8", options={"threshold": 0.0})
    names = {label: host.save(model, f"diffusion_models/{label}") for label, model in models.items()}

    with_pack, without = (in_fresh_process(loader, folder, names.values()) for loader in ("pack", "stock"))
    for label, name in names.items():
        expected = host.sample(models[label])
        assert torch.equal(with_pack[name], expected), label
        if label in STOCK_METHODS or label.endswith("stock"):
            assert torch.equal(without[name], expected), label
        else:
            assert "Load Prequantized" in without[name], label


def test_the_header(flux, folder):
    name = host.save(host.quantize(flux, "fouroversix_nvfp4", options={"scale_rule": "mae"}))
    metadata = metadata_of(folder / "diffusion_models" / name)
    header = json.loads(metadata["quant_core"])
    assert metadata["by"] == "me" and header["format_version"] == 1 and len(header["layers"]) == 13
    assert header["layers"]["single_blocks.0.linear2"] == {
        "method": "fouroversix_nvfp4",
        "options": {"scale_rule": "mae", "scale_search": False},
        "shape": [256, 1280],
        "dtype": "float32",
    }


@pytest.mark.parametrize("method", ["bitsandbytes_nf4", "torchao_int8_w8a16"])
def test_the_sources_quantization_entries_are_dropped(flux, folder, method):
    loaded = host.load_prequantized(host.save(host.quantize(flux, method)))
    again = host.quantize(host.dequantize(loaded))
    name = host.save(again)
    assert metadata_of(folder / "diffusion_models" / name).keys() == {"by", "format", "quant_core"}
    assert torch.equal(host.sample(host.load_stock(name)), host.sample(again))


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.quick(MAIN_METHODS)
def test_a_loaded_model_saves_the_same_file(flux, folder, method):
    first = host.save(host.quantize(flux, method))
    second = host.save(host.load_prequantized(first))
    files = [load_file(folder / "diffusion_models" / name) for name in (first, second)]
    assert first != second and files[0].keys() == files[1].keys()
    assert all(
        torch.equal(*(f[key].flatten().view(torch.uint8) for f in files)) for key in files[0] if "yproj" not in key
    )


@pytest.mark.parametrize("method", ONE_OF_EACH)
def test_a_lora_before_quantizing_is_in_the_file(flux, method):
    lora = loras.make(flux, size=0.3)
    patched = loras.apply(flux, lora)
    model = host.quantize(patched, method)
    assert not model.patches
    assert error(host.sample(model), host.sample(patched)) < 0.5 * error(host.sample(flux), host.sample(patched))
    assert torch.equal(host.sample(host.load_prequantized(host.save(model))), host.sample(model))


def test_a_save_never_overwrites_even_in_a_race(flux, folder, monkeypatch):
    model, taken = host.quantize(flux), folder / "diffusion_models" / "saved_00001_.safetensors"
    sync = os.fsync
    monkeypatch.setattr(os, "fsync", lambda descriptor: (sync(descriptor), taken.write_bytes(b"theirs")))
    assert host.save(model) == "saved_00002_.safetensors" and taken.read_bytes() == b"theirs"


@pytest.mark.skipif(not Path("/proc/self/fd").is_dir(), reason="lists open files through /proc")
@pytest.mark.parametrize("links", [True, False])
def test_no_file_is_open_or_mapped_when_it_is_renamed(flux, folder, links, monkeypatch):
    moves = []

    def watched(move):
        def checked(source, target):
            held = {str(path.resolve()) for path in Path("/proc/self/fd").iterdir()}
            assert str(source) not in held and str(source) not in Path("/proc/self/maps").read_text()
            assert not Path(target).exists()
            moves.append(move.__name__)
            if move.__name__ == "link" and not links:
                raise PermissionError
            return move(source, target)

        return checked

    model = host.quantize(flux)
    monkeypatch.setattr(os, "link", watched(os.link))
    monkeypatch.setattr(Path, "rename", watched(Path.rename))
    host.save(host.load_prequantized(host.save(model)))
    assert moves == (["link"] if links else ["link", "rename"]) * 2 and len(files_in(folder)) == 3


@pytest.mark.parametrize(
    "prefix", ["../up", "a/../../up", "/etc/x", "C:\\x", "C:x", "..\\up", "", "a/", "a?b", "nul/x", "a\0", "x" * 300]
)
def test_a_bad_prefix_is_refused(flux, folder, prefix):
    with pytest.raises(QuantError, match="filename_prefix"):
        host.save(host.quantize(flux), prefix)
    assert files_in(folder) == ["diffusion_models/flux.safetensors"]


def test_a_link_out_of_the_output_folder_is_refused(flux, folder, tmp_path_factory):
    outside = tmp_path_factory.mktemp("outside")
    try:
        (folder / "link").symlink_to(outside, target_is_directory=True)
    except OSError:
        pytest.skip("this account cannot make links")
    with pytest.raises(QuantError, match="outside"):
        host.save(host.quantize(flux), "link/x")
    assert not files_in(outside)


def test_names_with_spaces_and_other_scripts(flux):
    name = host.save(host.quantize(flux), " diffusion_models\\模型 v1.2 (é).safetensors ")
    assert name == "模型 v1.2 (é)_00001_.safetensors" and host.load_prequantized(name)


@pytest.mark.parametrize("fault", ["no room at the start", "disk fills up", "cancel"])
def test_a_failed_save_leaves_nothing(flux, folder, fault, monkeypatch):
    import shutil

    from quant_core.checkpoints import files

    model, write, calls = host.quantize(flux), files.write_tensor, []

    def failing(*args):
        calls.append(1)
        if len(calls) == 20 and fault == "cancel":
            host.management.interrupt_current_processing()
        elif len(calls) == 20:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(*args)

    monkeypatch.setattr(files, "write_tensor", failing)
    if fault == "no room at the start":
        usage = shutil.disk_usage(folder)._replace(free=1000)
        monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    cancelled = host.management.InterruptProcessingException
    with pytest.raises(cancelled) if fault == "cancel" else pytest.raises(QuantError, match="disk space"):
        host.save(model)
    assert len(calls) == (0 if fault == "no room at the start" else 20)
    assert files_in(folder) == ["diffusion_models/flux.safetensors"]


def test_a_float_model_is_not_saved(flux):
    with pytest.raises(QuantError, match="Quantize Model"):
        host.save(flux)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda t: t.pop("single_blocks.0.linear1.weight_scale"), "linear1.weight_scale.*missing"),
        (lambda t: t.pop("single_blocks.0.linear1.comfy_quant"), "linear1"),
        (lambda t: t.pop("final_layer.linear.bias"), "lacks final_layer.linear.bias"),
        (lambda t: t.update({"stray.scale": torch.ones(3)}), "stray.scale"),
        (lambda t: t.update({"single_blocks.0.linear1.up": torch.ones(3)}), "holds single_blocks.0.linear1.up"),
        (lambda t: t.update({"txt_in.weight_scale": torch.ones(1)}), "txt_in .*float"),
        (lambda t: t.clear(), "recognise"),
    ],
)
def test_a_damaged_file_is_refused(flux, folder, damage, message):
    tensors = load_file(folder / "diffusion_models" / host.save(host.quantize(flux)))
    damage(tensors)
    save_file(tensors, folder / "diffusion_models" / "damaged.safetensors")
    with pytest.raises(QuantError, match=message):
        host.load_prequantized("damaged.safetensors")


def test_a_cut_or_absent_file_is_refused(flux, folder):
    data = (folder / "diffusion_models" / "flux.safetensors").read_bytes()
    (folder / "diffusion_models" / "cut.safetensors").write_bytes(data[:-10])
    with pytest.raises(QuantError, match=r"cut\.safetensors.*cut off"):
        host.load_prequantized("cut.safetensors")
    with pytest.raises(QuantError, match="not in"):
        host.load_prequantized("absent.safetensors")
