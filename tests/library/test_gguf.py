"""Against the gguf package, as the oracle."""

import json

import gguf
import numpy as np
import producers
import pytest
import sentencepiece
import torch
from huggingface_hub import hf_hub_download
from torch import nn
from toy import error
from transformers import LlamaConfig, LlamaForCausalLM, T5Config, T5EncoderModel
from transformers.convert_slow_tokenizer import bytes_to_unicode
from transformers.integrations.mistral import MistralConverter

from quant_core import QuantError, iter_dequantized, load_prequantized
from quant_core.checkpoints.state import flatten, unflatten
from quant_core.sources import list_models

KINDS = [kind.name for kind in gguf.quants._type_traits if kind.name != "BF16"]
"""All that the package decodes."""


def write_blocks(path, kind, data):
    writer = gguf.GGUFWriter(path, "flux")
    writer.add_tensor("0.weight", data, raw_dtype=gguf.GGMLQuantizationType[kind])
    producers.finish_gguf(writer)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("seed", range(3))
def test_random_blocks_decode_exactly(kind, seed, tmp_path):
    generator = np.random.default_rng(seed)
    shape = (int(generator.integers(2, 20)), 256 * int(generator.integers(1, 4)))
    data, expected = producers.random_blocks(kind, shape, generator)
    write_blocks(tmp_path / "m.gguf", kind, data)
    assert torch.equal(dict(iter_dequantized(tmp_path / "m.gguf"))["0.weight"], expected)
    table = load_prequantized(nn.Sequential(nn.Embedding(*shape)), tmp_path / "m.gguf")
    assert table[0].weight._qdata.nbytes == data.nbytes
    assert torch.equal(table(torch.tensor([1, 0, 1])), expected[[1, 0, 1]])


def test_floats_original_shapes_and_tensors_that_are_no_matrix(tmp_path):
    shapes = {
        "a.weight": (64, 80),
        "b.weight": (8, 32),
        "c.weight": (8, 32),
        "conv.weight": (16, 16, 3, 3),
        "table": (2, 32),
    }
    tensors = {key: torch.randn(shape) for key, shape in shapes.items()}
    kinds = dict(zip(shapes, ["Q5_1", "F16", "BF16", "Q8_0", "Q4_0"], strict=True))
    expected = producers.write_gguf(tmp_path / "m.gguf", tensors, kinds)
    decoded = dict(iter_dequantized(tmp_path / "m.gguf"))
    assert decoded.keys() == expected.keys() and all(
        torch.equal(decoded[key].float(), expected[key]) for key in expected
    )


@pytest.mark.parametrize(
    ("kind", "fill", "message"),
    [("Q8_K", 0, "Q8_K.*Q8_0"), *((k, 255, "not finite") for k in ("Q4_K", "IQ1_M", "MXFP4"))],
)
def test_another_type_or_a_damaged_scale_is_refused(kind, fill, message, tmp_path):
    size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]][1]
    write_blocks(tmp_path / "m.gguf", kind, np.full((2, size), fill, dtype=np.uint8))
    with pytest.raises(QuantError, match=rf"m\.gguf.*layer 0.*{message}"):
        dict(iter_dequantized(tmp_path / "m.gguf"))


def test_a_split_file_opens_by_any_part_and_is_listed_once(tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "qwen3", split_max_tensors=2)
    blocks = {
        f"blk.{n}.ffn_up.weight": producers.random_blocks("Q4_K", (4, 256), np.random.default_rng(n)) for n in range(5)
    }
    for key, (data, _) in blocks.items():
        writer.add_tensor(key, data, raw_dtype=gguf.GGMLQuantizationType.Q4_K)
    producers.finish_gguf(writer)
    first, second, third = sorted(tmp_path.iterdir())
    assert list(list_models(tmp_path)) == [first]
    decoded = dict(iter_dequantized(second))
    assert all(
        torch.equal(decoded[f"model.layers.{n}.mlp.up_proj.weight"], blocks[f"blk.{n}.ffn_up.weight"][1])
        for n in range(5)
    )
    third.rename(tmp_path / "renamed.gguf")
    for path, cause in ((first, f"{third.name}.*missing"), (tmp_path / "renamed.gguf", "3 parts")):
        with pytest.raises(QuantError, match=cause):
            dict(iter_dequantized(path))


def test_the_scale_beside_nvfp4_is_applied_and_saved(tmp_path):
    data, expected = producers.random_blocks("NVFP4", (8, 128), np.random.default_rng(0))
    writer = gguf.GGUFWriter(tmp_path / "m.gguf", "flux")
    writer.add_tensor("0.weight", data, raw_dtype=gguf.GGMLQuantizationType.NVFP4)
    writer.add_tensor("0.scale", np.array([0.25], np.float32))
    writer.add_tensor("0.input_scale", np.array([3], np.float32))
    producers.finish_gguf(writer)
    model = load_prequantized(nn.Sequential(nn.Linear(128, 8, bias=False)), tmp_path / "m.gguf")
    assert torch.equal(unflatten(*flatten(model.state_dict()))["0.weight"].dequantize(), expected / 4)


def test_a_tokenizer_in_signed_bytes_and_blocks_that_run_across_rows(tmp_path):
    writer, values = gguf.GGUFWriter(tmp_path / "m.gguf", "pig"), torch.randn(8, 16, 3, 3).numpy()
    data = gguf.quantize(values.reshape(-1, 32), gguf.GGMLQuantizationType.Q8_0)
    writer.add_tensor("spiece_model", np.arange(256, dtype=np.uint8).view(np.int8))
    writer.add_tensor("conv.weight", data.view(np.int8), values.shape, gguf.GGMLQuantizationType.Q8_0)
    producers.finish_gguf(writer)
    decoded = dict(iter_dequantized(tmp_path / "m.gguf"))
    assert decoded["spiece_model"].tolist() == list(range(256))
    assert np.array_equal(decoded["conv.weight"].reshape(-1, 32), gguf.dequantize(data, gguf.GGMLQuantizationType.Q8_0))


def test_scales_that_a_converter_left_beside_blocks(tmp_path):
    producers.write_gguf(
        tmp_path / "m.gguf", {"a.weight": torch.randn(2, 32), "a.weight_scale": torch.ones(1)}, {"a.weight": "Q8_0"}
    )
    with pytest.raises(QuantError, match=r"layer a .*Q8_0.*quantized"):
        dict(iter_dequantized(tmp_path / "m.gguf"))


def renamed(model, architecture):
    """Under the names that llama.cpp's own table gives."""
    table = gguf.get_tensor_name_map(architecture, 2)
    return {
        table.get_name(key, (".weight", ".bias")): value
        for key, value in model.state_dict().items()
        if "encoder.embed_tokens" not in key
    }


@pytest.mark.parametrize("feed_forward", ["relu", "gated-gelu"])
def test_a_t5_under_llama_cpps_names(feed_forward, tmp_path):
    config = T5Config(
        vocab_size=64, d_model=64, d_kv=16, d_ff=128, num_layers=2, num_heads=4, feed_forward_proj=feed_forward
    )
    model, tokens = T5EncoderModel(config).eval(), torch.tensor([[5, 9, 1]])
    tensors = renamed(model, gguf.MODEL_ARCH.T5ENCODER)
    kinds = {key: "Q8_0" for key, value in tensors.items() if value.ndim == 2 and "rel_b" not in key}
    producers.write_gguf(tmp_path / "t5.gguf", tensors, kinds, "t5encoder")
    loaded = load_prequantized(T5EncoderModel(config).eval(), tmp_path / "t5.gguf")
    assert 0 < error(loaded(tokens)[0], model(tokens)[0]) < 0.02


def test_a_llama_with_llama_cpps_row_order(tmp_path):
    config = LlamaConfig(
        vocab_size=64,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
    )
    model = LlamaForCausalLM(config)
    tensors = renamed(model, gguf.MODEL_ARCH.LLAMA)
    for key, weight in tensors.items():
        if heads := {"attn_q": 4, "attn_k": 2}.get(key.split(".")[-2]):
            tensors[key] = weight.reshape(heads, 2, -1, 64).swapaxes(1, 2).reshape(weight.shape)

    def head_counts(writer):
        writer.add_head_count(4)
        writer.add_head_count_kv(2)

    kinds = {key: "Q8_0" for key, value in tensors.items() if value.ndim == 2}
    producers.write_gguf(tmp_path / "llama.gguf", tensors, kinds, "llama", head_counts)
    decoded = dict(iter_dequantized(tmp_path / "llama.gguf"))
    assert decoded.keys() == model.state_dict().keys()
    assert all(error(decoded[key], weight) < 0.01 for key, weight in model.state_dict().items())


def test_the_tokenizer_is_rebuilt_from_the_metadata(tmp_path):
    original = sentencepiece.SentencePieceProcessor(model_file=hf_hub_download("google-t5/t5-base", "spiece.model"))
    ids = range(original.vocab_size())

    def tokenizer(writer):
        writer.add_token_list([original.id_to_piece(i) for i in ids])
        writer.add_token_scores([original.get_score(i) for i in ids])
        writer.add_token_types([2 if original.is_unknown(i) else 3 if original.is_control(i) else 1 for i in ids])
        writer.add_add_space_prefix(True)
        writer.add_remove_extra_whitespaces(True)

    producers.write_gguf(tmp_path / "t5.gguf", {"enc.output_norm.weight": torch.ones(4)}, {}, "t5encoder", tokenizer)
    proto = dict(iter_dequantized(tmp_path / "t5.gguf"))["spiece_model"].numpy().tobytes()
    rebuilt, text = sentencepiece.SentencePieceProcessor(model_proto=proto), "A  red fox, über the 3 lighthouses 灯台."
    assert rebuilt.encode(text) == original.encode(text)
    assert (rebuilt.eos_id(), rebuilt.bos_id(), rebuilt.pad_id()) == (
        original.eos_id(),
        original.bos_id(),
        original.pad_id(),
    )


def test_mistrals_tokenizer_is_rebuilt_and_is_no_weight(tmp_path):
    special = ["<unk>", "<s>", "</s>", "[INST]"]
    tokens = [*special, *(bytes_to_unicode()[byte] for byte in range(256)), "Ġa", "Ã©"]

    def tokenizer(writer):
        writer.add_tokenizer_pre("tekken")
        writer.add_token_list(tokens)
        writer.add_token_types([3 if token in special else 1 for token in tokens])

    producers.write_gguf(tmp_path / "m.gguf", {"0.weight": torch.ones(2, 32)}, {}, "llama", tokenizer)
    model = json.loads(dict(iter_dequantized(tmp_path / "m.gguf"))["tekken_model"].numpy().tobytes())
    model["config"]["pattern"] = ".+"  # ComfyUI supplies its own.
    (tmp_path / "tekken.json").write_text(json.dumps(model))
    rebuilt = MistralConverter(str(tmp_path / "tekken.json")).converted()
    assert rebuilt.get_vocab() == {token: number for number, token in enumerate(tokens)}
    assert load_prequantized(nn.Sequential(nn.Linear(32, 2, bias=False)), tmp_path / "m.gguf")[0].weight.sum() == 64
