"""Text encoders as transformers publishes them, as llama.cpp's kin write them, and inside all-in-one checkpoints."""

import functools
import io
import json

import encoders
import host
import llama_cpp
import producers
import pytest
import torch
from published import write_folder

# isort: split
import comfy.supported_models
import gguf
import sentencepiece
import tokenizers
import transformers
from comfy.text_encoders import t5
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file, save_file
from torchao.quantization import Int8WeightOnlyConfig
from transformers.integrations.mistral import MistralConverter
from transformers.tokenization_utils_base import generate_merges

from quant_core import iter_dequantized
from quant_core.checkpoints.opening import open_checkpoint
from quant_core.cli import main
from quant_core.comfy_format.encoder_names import encoder_keys
from quant_core.errors import QuantError
from quant_core.sources.companions import tokenizer_beside

TEXT = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1}
TEXT |= {"num_attention_heads": 1, "num_key_value_heads": 1}
VISION = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
QWEN_VISION = {"depth": 1, "hidden_size": 32, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 64}
GEMMA_3 = ("Gemma3Config", {"text_config": TEXT, "vision_config": VISION | {"vision_use_head": False}})
QWEN_25 = ("Qwen2_5_VLConfig", {"text_config": TEXT, "vision_config": QWEN_VISION})
QWEN_3 = ("Qwen3VLConfig", {"text_config": TEXT, "vision_config": QWEN_VISION | {"deepstack_visual_indexes": [0]}})
GEMMA_4 = ("Gemma4Config", {"text_config": TEXT | {"vocab_size_per_layer_input": 64}, "vision_config": VISION})


def error(result, expected):
    return ((result - expected).norm() / expected.norm()).item()


def pieces():
    return encoders.spiece_model()["spiece_model"].numpy().tobytes()


@pytest.mark.parametrize(
    ("name", "config", "own"),
    [
        ("Gemma3ForConditionalGeneration", GEMMA_3, "gemma3"),
        ("Gemma3Model", GEMMA_3, "gemma3"),
        ("Gemma3TextModel", ("Gemma3TextConfig", TEXT), "gemma3"),
        ("Gemma4ForConditionalGeneration", GEMMA_4, "gemma4"),
        ("Qwen2_5_VLForConditionalGeneration", QWEN_25, "qwen25_vl"),
        ("Qwen2_5_VLModel", QWEN_25, "qwen25_vl"),
        ("Qwen2_5_VLTextModel", ("Qwen2_5_VLTextConfig", TEXT), "qwen25_vl"),
        ("Qwen3VLModel", QWEN_3, "qwen3_vl"),
        ("Qwen3Model", ("Qwen3Config", TEXT), "qwen3"),
        ("CLIPTextModel", ("CLIPTextConfig", VISION | {"vocab_size": 64}), "clip_l"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_the_names_of_transformers_classes_become_comfyuis(name, config, own, folder, monkeypatch):
    model = getattr(transformers, name)(getattr(transformers, config[0])(**config[1]))
    model.save_pretrained(folder / "saved")
    known = {"lm_head.weight", *encoders.ENCODERS[own].build(monkeypatch).state_dict()}
    for keys in (load_file(folder / "saved" / "model.safetensors"), model.state_dict()):
        ours = encoder_keys(keys).values()
        assert set(ours) <= known and len(set(ours)) == len(keys)


@pytest.mark.parametrize(
    ("own", "renames"),
    [
        ("gemma3", {"model.": "language_model.model.", "vision_model.": "vision_tower.vision_model."}),
        ("qwen25_vl", {"model.": "model.language_model.", "visual.": "model.visual."}),
        ("qwen3_vl", {"model.lm_head.": "lm_head.", "model.": "language_model."}),
    ],
)
def test_a_published_folder_reads_text_and_pictures(own, renames, folder, monkeypatch):
    encoder = encoders.ENCODERS[own]
    tensors = encoder.tensors(monkeypatch)
    names = {
        key: next((new + key[len(old) :] for old, new in renames.items() if key.startswith(old)), key)
        for key in tensors
    }
    name, decoded = write_folder(
        folder / "clip" / "published",
        {names[key]: value for key, value in tensors.items()},
        name="model.safetensors",
        quantized=lambda key: "language_model" in key and "_proj" in key,
    )
    (folder / "clip" / "published" / "tokenizer.model").write_bytes(pieces())
    twin = encoder.write({key: decoded[names[key]] for key in tensors}, folder / "clip" / "twin.safetensors")
    expected = encoders.run(encoders.load_stock([twin], encoder.type), encoders.picture(0))
    assert error(encoders.run(encoders.load([name], encoder.type), encoders.picture(0)), expected) < 0.02


def test_gemma_as_transformers_saves_it_with_torchao(folder):
    """The header names the layers as the model does, and the keys as older releases did."""
    cls = transformers.Gemma3ForConditionalGeneration
    cls(transformers.Gemma3Config(**GEMMA_3[1])).save_pretrained(folder / "float")
    method = transformers.TorchAoConfig(Int8WeightOnlyConfig(version=2))
    cls.from_pretrained(folder / "float", quantization_config=method).save_pretrained(folder / "int8")
    expected, opened = load_file(folder / "float" / "model.safetensors"), open_checkpoint(folder / "int8")
    decoded = dict(iter_dequantized(folder / "int8"))
    assert opened.dialects and all(error(decoded[key], expected[key]) < 0.02 for key in opened.dialects)


@pytest.fixture
def umt5(folder, monkeypatch):
    """ACE-Step's, which is the smallest that ComfyUI knows, in a pipeline's folder with no tokenizer yet."""
    sizes = {"vocab_size": 64, "d_model": 64, "d_kv": 32, "d_ff": 64, "num_heads": 2, "num_layers": 2}
    original = t5.T5.__init__
    monkeypatch.setattr(t5.T5, "__init__", lambda self, config, *rest: original(self, config | sizes, *rest))
    model = transformers.UMT5EncoderModel(transformers.UMT5Config(**sizes)).eval()
    model.save_pretrained(folder / "clip" / "pipeline" / "text_encoder")
    return model


UMT5 = "pipeline/text_encoder/model.safetensors"


@pytest.mark.parametrize("place", ["text_encoder", "tokenizer"])
def test_umt5_finds_its_tokenizer_and_keeps_it_in_saved_files(umt5, place, folder):
    with pytest.raises(QuantError, match=r"no tokenizer.*spiece\.model"):
        encoders.load([UMT5], "ace")
    fingerprint = functools.partial(host.pack_module("host.files.model_files").fingerprint, "text_encoders", UMT5)
    before, file = fingerprint(), folder / "clip" / "pipeline" / place / "spiece.model"
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(pieces()[:-40])
    with pytest.raises(QuantError, match=r"tokenizer.*cut off"):
        encoders.load([UMT5], "ace")
    file.write_bytes(pieces())
    assert fingerprint() != before

    clip, text = encoders.load([UMT5], "ace"), encoders.TEXT[0]
    tokens = [*sentencepiece.SentencePieceProcessor(model_proto=pieces()).encode(text, add_eos=True)]
    assert [token for token, _ in clip.tokenize(text)["umt5base"][0]][: len(tokens)] == tokens
    assert main(["quantize", str(folder / "clip" / UMT5), str(folder / "small.safetensors"), "--method", "fp8"]) == 0
    assert dict(iter_dequantized(folder / "small.safetensors"))["spiece_model"].numpy().tobytes() == pieces()


def test_a_tokenizer_among_several_models_belongs_to_none(umt5, folder):
    for name in ("a", "b"):
        save_file(load_file(folder / "clip" / UMT5), folder / "clip" / f"{name}.safetensors")
    (folder / "clip" / "spiece.model").write_bytes(pieces())
    with pytest.raises(QuantError, match="no tokenizer"):
        encoders.load(["a.safetensors"], "ace")


def rebuilt(folder):
    """From a folder that has only tokenizer.json, as transformers 5 saves it."""
    assert not list(folder.glob("*.model"))
    return sentencepiece.SentencePieceProcessor(model_proto=tokenizer_beside(folder, "spiece_model").numpy().tobytes())


def test_t5s_tokenizer_is_rebuilt_from_its_json(folder):
    original = sentencepiece.SentencePieceProcessor(model_file=hf_hub_download("google-t5/t5-base", "spiece.model"))
    transformers.AutoTokenizer.from_pretrained("google-t5/t5-base").save_pretrained(folder / "t5")
    text = " A  red ﬁsh, über the 3 lighthouses 灯台."
    assert rebuilt(folder / "t5").encode(text, add_eos=True) == original.encode(text, add_eos=True)


@functools.cache
def gemma_pieces():
    """A small tokenizer with the settings and the special tokens of Gemma's."""
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(encoders.TEXT),
        model_writer=model,
        **{"model_type": "bpe", "vocab_size": 340, "byte_fallback": True, "minloglevel": 2},
        **{"normalization_rule_name": "identity", "add_dummy_prefix": False, "remove_extra_whitespaces": False},
        **{"pad_id": 0, "eos_id": 1, "bos_id": 2, "unk_id": 3, "bos_piece": "<bos>", "eos_piece": "<eos>"},
        user_defined_symbols=["<mask>", "<start_of_turn>"],
    )
    return model.getvalue()


def test_gemmas_tokenizer_is_rebuilt_from_its_json_and_from_gguf(folder):
    original = sentencepiece.SentencePieceProcessor(model_proto=gemma_pieces())
    ids = range(original.vocab_size())
    vocabulary = {original.id_to_piece(i): i for i in ids}
    merges = generate_merges(vocabulary, {original.id_to_piece(i): original.get_score(i) for i in ids})
    saved = transformers.GemmaTokenizer(vocab=vocabulary, merges=merges, extra_special_tokens=["<start_of_turn>"])
    saved.save_pretrained(folder / "new")

    def describe(writer):
        """llama.cpp's converter calls every special token a control token."""
        writer.add_token_list([original.id_to_piece(i) for i in ids])
        writer.add_token_scores([original.get_score(i) for i in ids])
        writer.add_token_types([3 if i < 6 else 6 if original.is_byte(i) else 1 for i in ids])

    producers.write_gguf(folder / "g.gguf", {"output_norm.weight": torch.ones(4)}, {}, "gemma3", describe)
    proto = dict(iter_dequantized(folder / "g.gguf"))["spiece_model"].numpy().tobytes()
    text = "<start_of_turn>the  fox sleeps under the lighthouse, 灯台"
    for tokenizer in (rebuilt(folder / "new"), sentencepiece.SentencePieceProcessor(model_proto=proto)):
        assert tokenizer.encode(text, add_bos=True) == original.encode(text, add_bos=True)


def test_mistrals_tokenizer_is_rebuilt_from_its_json(folder):

    original = tokenizers.Tokenizer(tokenizers.models.BPE())
    original.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    options = {"special_tokens": ["<unk>", "<s>"], "initial_alphabet": tokenizers.pre_tokenizers.ByteLevel.alphabet()}
    original.train_from_iterator(encoders.TEXT, tokenizers.trainers.BpeTrainer(vocab_size=280, **options))
    original.save(str(folder / "clip" / "tokenizer.json"))
    tekken = json.loads(tokenizer_beside(folder / "clip", "tekken_model").numpy().tobytes())
    tekken["config"]["pattern"] = r" ?\p{L}+| ?[^\s\p{L}]+"
    (folder / "tekken.json").write_text(json.dumps(tekken))
    assert MistralConverter(str(folder / "tekken.json")).converted().get_vocab() == original.get_vocab()
    with pytest.raises(QuantError, match="kind of tokenizer"):
        tokenizer_beside(folder / "clip", "spiece_model")


def relabelled(path, architecture):
    """A copy of a GGUF file's tensors, with no metadata but the architecture."""
    tensors = gguf.GGUFReader(path).tensors
    writer = gguf.GGUFWriter(path.with_stem("relabelled"), architecture or "")
    if architecture is None:
        writer.kv_data[0].clear()
    for tensor in tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    producers.finish_gguf(writer)
    return dict(iter_dequantized(path.with_stem("relabelled")))


@pytest.mark.parametrize(
    ("own", "architecture", "label"),
    [("gemma3", "gemma3", "pig"), ("qwen3", "qwen3", "llama"), ("qwen25", "qwen2", None), ("gemma3", "gemma3", "t5")],
)
def test_llama_cpps_names_are_told_by_the_keys(own, architecture, label, folder, monkeypatch):
    tensors = llama_cpp.rounded(encoders.ENCODERS[own].tensors(monkeypatch))
    llama_cpp.write_text(folder / "m.gguf", tensors, architecture)
    found = relabelled(folder / "m.gguf", label)
    assert all(error(found[key], value) < 1e-3 for key, value in tensors.items() if key.startswith("model.layers."))


@pytest.mark.parametrize(("own", "architecture"), [("gemma2", "gemma2"), ("llama3", "llama")])
def test_a_gguf_with_comfyuis_names_is_not_corrected(own, architecture, folder, monkeypatch):
    tensors = encoders.ENCODERS[own].tensors(monkeypatch)
    producers.write_gguf(folder / "m.gguf", tensors, {}, architecture, lambda writer: writer.add_head_count(1))
    assert all(torch.equal(value, tensors[key].float()) for key, value in iter_dequantized(folder / "m.gguf"))


def test_another_of_llama_cpps_architectures_is_not_taken_for_llama(folder, monkeypatch):
    llama_cpp.write_text(folder / "clip" / "m.gguf", encoders.ENCODERS["llama3"].tensors(monkeypatch), "granite")
    with pytest.raises(QuantError, match=r"llama\.cpp's names"):
        encoders.load(["m.gguf"], "hidream")
    with pytest.raises(QuantError, match="attention heads"):
        relabelled(folder / "clip" / "m.gguf", "cow")


@pytest.fixture
def clips(monkeypatch):
    """A narrow CLIP-L and CLIP-G, under the names that they have in ComfyUI's CLIP object."""
    original = comfy.clip_model.CLIPTextModel.__init__
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2}
    monkeypatch.setattr(
        comfy.clip_model.CLIPTextModel, "__init__", lambda self, c, *rest: original(self, c | sizes, *rest)
    )
    tensors = encoders.families.random_weights(comfy.sdxl_clip.SDXLClipModel("meta", torch.bfloat16), torch.float16)
    return {key: value for key, value in tensors.items() if ".transformer." in key}


def with_prefixes(tensors, clip_l, clip_g):
    return {key.replace("clip_l.", clip_l).replace("clip_g.", clip_g): value for key, value in tensors.items()}


@pytest.mark.parametrize(
    "stored",
    [
        lambda tensors: comfy.supported_models.SDXL.process_clip_state_dict_for_saving(None, tensors),
        lambda tensors: with_prefixes(tensors, "cond_stage_model.", "cond_stage_model.1."),
        lambda tensors: with_prefixes(tensors, "text_encoders.clip_l.", "text_encoders.clip_g."),
        lambda tensors: (
            with_prefixes(tensors, "cond_stage_model.a.", "cond_stage_model.b.")
            | {"cond_stage_model.a.logit_scale": torch.ones(())}
        ),
    ],
    ids=["original", "stable-diffusion.cpp", "comfyui", "named"],
)
def test_an_all_in_one_sdxl_gives_both_encoders(clips, stored, folder):
    tensors = stored(dict(clips)) | {"model.diffusion_model.time_embed.0.weight": torch.ones(8, 8)}
    save_file({key: value.contiguous() for key, value in tensors.items()}, folder / "checkpoints" / "xl.safetensors")
    loaded = encoders.load(["checkpoints/xl.safetensors"], "sdxl").cond_stage_model.state_dict()
    wanted = (key for key in clips if not key.startswith("clip_l.transformer.text_projection"))
    assert all(torch.equal(loaded[key].half(), clips[key]) for key in wanted)


def test_an_all_in_one_ltx_2_gives_gemma_and_its_projection(folder, monkeypatch):
    gemma = encoders.ENCODERS["gemma3_12b"].tensors(monkeypatch)
    tensors = {f"gemma3_12b.transformer.{key}": value for key, value in gemma.items()} | encoders.spiece_model()
    tensors |= {"gemma3_12b.logit_scale": torch.ones(()), "text_embedding_projection.weight": torch.ones(2, 2)}
    opened = open_checkpoint({f"text_encoders.{key}": value for key, value in tensors.items()})
    first, second = host.pack_module("host.files.encoder_files").encoders_in(folder, opened)
    assert first.tensors.keys() == {*gemma, "spiece_model"} and list(second.tensors) == [
        "text_embedding_projection.weight"
    ]


def test_an_encoder_that_the_type_needs_is_not_left_at_zero(clips, folder):
    for letter in "lg":
        prefix = f"clip_{letter}.transformer."
        own = {key.removeprefix(prefix): value for key, value in clips.items() if key.startswith(prefix)}
        del own["text_projection.weight"]
        save_file(own, folder / "clip" / f"{letter}.safetensors")
    with pytest.raises(QuantError, match=r"needs .*clip_g"):
        encoders.load(["l.safetensors", "l.safetensors"], "sdxl")
    with pytest.raises(QuantError, match="text_projection"):
        encoders.load(["l.safetensors", "g.safetensors"], "sdxl")
