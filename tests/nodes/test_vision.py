"""Encoders that read pictures, from the two files into which llama.cpp splits them."""

import comfy.sd
import encoders
import gguf
import host
import llama_cpp
import pytest
import torch
from encoders import ENCODERS, load, load_stock, load_with_report, picture, run
from toy import error

from quant_core import QuantError, iter_dequantized
from quant_core.cli import main
from quant_core.tensor import is_packed

slow = pytest.mark.slow
SPLIT = {
    "qwen25_vl": ("qwen2vl", "qwen2.5vl_merger"),
    "qwen3_vl": ("qwen3vl", "qwen3vl_merger"),
    "qwen3_vl_32b": ("qwen3vl", "qwen3vl_merger"),
    "qwen3_vl_4b": ("qwen3vl", "qwen3vl_merger"),
    "qwen35": ("qwen35", "qwen3vl_merger"),
    "gemma3": ("gemma3", "gemma3"),
    "gemma3_12b": ("gemma3", "gemma3"),
    "gemma4": ("gemma4", "gemma4v"),
    "gemma4_unified": ("gemma4", "gemma4uv"),
}
NAMES = [pytest.param(name, marks=[slow] * (name in ("qwen3_vl_4b", "qwen3_vl_32b", "gemma3_12b"))) for name in SPLIT]


@pytest.fixture
def files(folder):
    return folder / "clip"


def prepared(name, files, monkeypatch):
    """Writes the text file. Gives the weights and their float twin from the stock loader."""
    encoder = ENCODERS[name]
    tensors = llama_cpp.rounded(encoder.tensors(monkeypatch))
    llama_cpp.write_text(files / "Small-VL-Q8_0.gguf", tensors, SPLIT[name][0])
    return tensors, load_stock([encoder.write(tensors, files / "twin.safetensors")], encoder.type)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.quick("qwen|gemma3")
def test_without_and_with_its_mmproj(name, files, monkeypatch):
    (tensors, twin), kind, text = prepared(name, files, monkeypatch), ENCODERS[name].type, "Small-VL-Q8_0.gguf"
    blind, report = load_with_report([text], kind)
    assert error(run(blind), run(twin)) < 1e-3 and "only text" in report
    assert type(encoders.inner(blind).transformer).__name__ == type(encoders.inner(twin).transformer).__name__
    assert all(key.startswith("model.") for key in encoders.inner(blind).transformer.state_dict())
    with pytest.raises(QuantError, match=r"mmproj-Small-VL-Q8_0\.gguf"):
        run(blind, picture(0))

    mmproj = llama_cpp.write_mmproj(files / "mmproj-small_vl-F16.gguf", tensors, SPLIT[name][1])
    clip, report = load_with_report([text], kind)
    assert f"Vision tower: {mmproj}" in report and "Not used" not in report
    wanted = [run(twin, picture(seed)) for seed in (0, 1)]
    assert error(*wanted) > 0.05 and error(run(clip, picture(1)), wanted[1]) < 1e-3
    assert any(is_packed(w) for key, w in clip.patcher.model.named_parameters() if "vis" in key or "modal" in key)
    (files / mmproj).unlink()
    assert error(run(load(encoders.save(clip), kind), picture(1)), wanted[1]) < 1e-3


@pytest.mark.parametrize("name", ["qwen25_vl", "gemma3"])
def test_an_early_mmproj_as_a_further_name(name, files, monkeypatch):
    tensors, twin = prepared(name, files, monkeypatch)
    names = [llama_cpp.write_mmproj(files / "tower.gguf", tensors, SPLIT[name][1], swapped=True), "Small-VL-Q8_0.gguf"]
    assert error(run(load(names, ENCODERS[name].type), picture(0)), run(twin, picture(0))) < 1e-3


def test_only_its_own_mmproj_is_taken(files, monkeypatch):
    tensors, text = prepared("qwen3_vl", files, monkeypatch)[0], "Small-VL-Q8_0.gguf"
    node = host.stock.NODE_CLASS_MAPPINGS["QuantCoreLoadPrequantizedTextEncoder"]
    before = node.fingerprint_inputs(clip_name=text, type="boogu")
    other = llama_cpp.write_mmproj(files / "mmproj-F16.gguf", ENCODERS["qwen35"].tensors(monkeypatch), "qwen3vl_merger")
    llama_cpp.write_mmproj(files / "Small-Thinking-mmproj-BF16.gguf", tensors, "qwen3vl_merger")
    (files / "mmproj-Small.gguf").write_bytes(b"GGUF, still being fetched")
    assert node.fingerprint_inputs(clip_name=text, type="boogu") != before
    assert "not used: Small-Thinking-mmproj-BF16.gguf" in load_with_report([text], "boogu")[1]
    with pytest.raises(QuantError, match="qwen35"):
        load([text, other], "boogu")
    with pytest.raises(QuantError, match="text encoder"):
        load([other], "boogu")
    cut = {key: value for key, value in tensors.items() if key != "visual.blocks.1.norm1.weight"}
    with pytest.raises(QuantError, match=r"cut\.gguf.*visual\.blocks\.1\.norm1\.weight"):
        load([text, llama_cpp.write_mmproj(files / "cut.gguf", cut, "qwen3vl_merger")], "boogu")
    llama_cpp.write_mmproj(files / "mmproj-model-f16.gguf", tensors, "qwen3vl_merger")
    assert "Vision tower: mmproj-model-f16.gguf" in load_with_report([text], "boogu")[1]


def test_a_saved_qwen3_vl_without_its_tower_is_not_left_to_load_clip(files, monkeypatch):
    """Load CLIP would take it for another model."""
    twin = prepared("qwen3_vl", files, monkeypatch)[1]
    monkeypatch.setattr(llama_cpp, "_is_quantized", lambda key, value: False)
    name = llama_cpp.write_text(files / "float.gguf", ENCODERS["qwen3_vl"].tensors(monkeypatch), "qwen3vl")
    clip, report = encoders.quantize(load([name], "boogu"))
    saved = encoders.save(clip)
    assert "only with" in report and error(run(load(saved, "boogu")), run(twin)) < 0.05
    with pytest.raises(KeyError, match="Load Prequantized Text Encoder"):
        load_stock(saved, "boogu")
    with pytest.raises(QuantError, match="mmproj"):
        run(load(saved, "boogu"), picture(0))


@pytest.mark.parametrize(("name", "opens"), [("qwen25_vl", True), ("qwen3_vl", False), ("qwen35", False)])
def test_the_command_line_guards_a_ggufs_encoder_that_load_clip_would_mistake(name, opens, files, monkeypatch, capsys):
    expected, kind, written = run(prepared(name, files, monkeypatch)[1]), ENCODERS[name].type, ["int8.safetensors"]
    assert main(["quantize", str(files / "Small-VL-Q8_0.gguf"), str(files / written[0]), "--requantize"]) == 0
    assert ("without this pack" in capsys.readouterr().out) == opens
    assert error(run(load(written, kind)), expected) < 0.15
    if opens:
        assert error(run(load_stock(written, kind)), expected) < 0.15
    else:
        with pytest.raises(KeyError, match="Load Prequantized Text Encoder"):
            load_stock(written, kind)


def test_a_folded_patch_embedding(files, monkeypatch):
    encoder = ENCODERS["qwen3_vl"]
    tensors = encoder.tensors(monkeypatch)
    folded = {key: value.flatten(0, 1) if value.ndim == 5 else value for key, value in tensors.items()}
    twin = load_stock([encoder.write(tensors, files / "twin.safetensors")], "boogu")
    assert (
        error(run(load([encoder.write(folded, files / "m.safetensors")], "boogu"), picture(0)), run(twin, picture(0)))
        < 1e-5
    )


def test_qwen35s_output_is_decoded_where_a_block_spans_two_heads(files, monkeypatch):
    weight, kind = torch.randn(8, 64), gguf.GGMLQuantizationType.Q8_0
    llama_cpp.write_text(files / "m.gguf", {"model.layers.0.linear_attn.out_proj.weight": weight}, "qwen35")
    stored = torch.from_numpy(gguf.dequantize(gguf.quantize(llama_cpp.tiled(weight, 1).numpy(), kind), kind))
    (restored,) = dict(iter_dequantized(files / "m.gguf")).values()
    assert error(llama_cpp.tiled(restored.float(), 1), stored) < 5e-4


def test_gemma_4s_tokenizer_is_rebuilt(files):
    llama_cpp.write_text(files / "m.gguf", {"model.norm.weight": torch.ones(4)}, "gemma4")
    data = dict(iter_dequantized(files / "m.gguf"))["tokenizer_json"]
    rebuilt, text = comfy.text_encoders.gemma4._Gemma4Tokenizer(data), "<|turn>the fox turns  in the snow<eos>"
    ids = encoders.byte_pair_tokenizer().encode(text, add_special_tokens=False).ids
    assert rebuilt(text)["input_ids"] == ids and rebuilt.decode(ids) == text


def test_gemma_3s_table_without_the_rows_that_pad_it(files, monkeypatch):
    monkeypatch.setattr(encoders, "_SMALL", encoders._SMALL | {"vocab_size": 262208, "hidden_size": 32})
    tensors, twin = prepared("gemma3", files, monkeypatch)
    tensors["model.embed_tokens.weight"] = tensors["model.embed_tokens.weight"][:262144]
    assert error(run(load([llama_cpp.write_text(files / "m.gguf", tensors, "gemma3")], "lumina2")), run(twin)) < 1e-3
