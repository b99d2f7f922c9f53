import copy
import io
import subprocess
import sys
from dataclasses import dataclass

import pytest
import torch
from torch import nn
from toy import DATA, Toy, error

import quant_core
from quant_core import MixedQuantizeConfig, QuantError, QuantizeConfig, QuantLinear, estimate_size
from quant_core.backends import PackedBackend

INT8, NF4 = "comfy_kitchen_int8_w8a8", "bitsandbytes_nf4"


def packed(model):
    return [name for name, module in model.named_modules() if isinstance(module, QuantLinear)]


def test_the_library_needs_neither_comfyui_nor_the_optional_libraries():
    code = "import sys, quant_core; assert not {'comfy', 'bitsandbytes', 'torchao'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=DATA.parent.parent, check=True)


def test_names_match_a_dotted_tail():
    config = QuantizeConfig(INT8, target_modules=["up", "1.down"], exclude_modules=["blocks.0.up"])
    assert packed(config.quantize_model(Toy())) == ["blocks.1.up", "blocks.1.down"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"method": "nf4"}, "comfy_kitchen_int8_w8a8"),
        ({"mode": "static"}, "dynamic, dequant_once"),
        ({"target_modules": "up"}, "list"),
        ({"exclude_modules": ("up",)}, "list"),
        ({"target_modules": ["own"]}, r"nearest.* blocks\.0\.down"),
        ({"target_modules": ["blocks.0"]}, "no layer"),
        ({"target_modules": []}, "No layer"),
        ({"exclude_modules": ["up", "down"]}, "No layer"),
        ({"backend_config_kwargs": {"block": 64}}, "blocksize, compress_statistics"),
        ({"backend_config_kwargs": {"blocksize": 63}}, "32, 64"),
        ({"backend_config_kwargs": {"compress_statistics": "no"}}, "True or False"),
    ],
)
def test_bad_input_leaves_the_model_alone(arguments, message):
    model = Toy()
    with pytest.raises(QuantError, match=message):
        QuantizeConfig(**{"method": NF4, **arguments}).quantize_model(model)
    assert not packed(model)


def test_a_damaged_last_layer_or_a_missing_device_leaves_the_model_alone():
    model = Toy()
    with pytest.raises(QuantError, match="cannot"):
        QuantizeConfig(INT8).quantize_model(model, compute_device="cuda:99")
    model.blocks[1].down.weight.data[0, 0] = float("nan")
    with pytest.raises(QuantError, match=r"blocks\.1\.down .*NaN"):
        QuantizeConfig(INT8).quantize_model(model)
    assert not packed(model)


def test_calls_that_do_nothing():
    model = Toy()
    assert not packed(QuantizeConfig(INT8, load_prequantized=True).quantize_model(model))
    layer = QuantizeConfig(INT8).quantize_model(model).blocks[0].up
    QuantizeConfig(INT8).dequantize_model(model)
    QuantizeConfig(NF4).quantize_model(model)
    assert model.blocks[0].up is layer


def test_a_shared_layer_stays_shared():
    layer = nn.Linear(64, 64)
    model = nn.Sequential(layer, nn.ReLU(), layer)
    assert estimate_size(model, QuantizeConfig(INT8)) == 64 * 64 + 2 * 64 * 4
    QuantizeConfig(INT8).quantize_model(model)
    assert model[0] is model[2] and packed(model) == ["0"]


def test_a_layer_whose_weight_is_read_directly_still_works():
    attention, x = nn.MultiheadAttention(64, 2), torch.randn(5, 64)
    expected = attention(x, x, x)[0]
    assert 0 < error(QuantizeConfig(INT8).quantize_model(attention)(x, x, x)[0], expected) < 0.02


def test_an_empty_shell_says_what_to_do():
    shell = QuantizeConfig(INT8).prepare_for_prequantized_load(Toy(), torch.float32)
    with pytest.raises(QuantError, match="load_state_dict"):
        shell(torch.randn(1, 256))
    with pytest.raises(QuantError, match="unflatten_state_dict"):
        shell.load_state_dict(Toy().state_dict(), assign=True)


def test_a_state_dict_can_be_copied_and_pickled():
    model, x, file = QuantizeConfig(NF4).quantize_model(Toy()), torch.randn(2, 256), io.BytesIO()
    torch.save(copy.deepcopy(model.state_dict()), file)
    other = QuantizeConfig(NF4).quantize_model(Toy())
    other.load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    assert torch.equal(other(x), model(x))


def mixed(mode="dynamic", **arguments):
    methods = {"0.up": NF4, "1.up": "torchao_int8_w8a16", "down": INT8}
    return MixedQuantizeConfig([QuantizeConfig(m, mode, [name]) for name, m in methods.items()], **arguments)


def test_mixed_configs_save_and_load():
    with torch.device("meta"):
        estimate, shell = (
            estimate_size(Toy(), mixed()),
            mixed(load_prequantized=True).prepare_for_prequantized_load(Toy(), torch.float32),
        )
    model, x = mixed().quantize_model(Toy()), torch.randn(3, 256)
    assert estimate == sum(tensor.nbytes for tensor in model.state_dict().values())
    assert mixed().is_quantized_linear(model.blocks[1].up)
    assert not QuantizeConfig(NF4).is_quantized_linear(model.blocks[1].up)
    tensors, metadata = mixed().flatten_state_dict(model.state_dict())
    assert {"blocks.0.up.weight.absmax", "blocks.1.up._weight_qdata", "blocks.0.down.comfy_quant"} <= tensors.keys()
    shell.load_state_dict(mixed().unflatten_state_dict(tensors, metadata), assign=True)
    assert torch.equal(shell(x), model(x))
    assert not packed(mixed("dequant_once").dequantize_model(model))
    assert model.blocks[0].up.weight.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("configs", "message"),
    [
        ([], "at least one"),
        ([QuantizeConfig(INT8), QuantizeConfig(NF4, "dequant_once")], "mode"),
        ([QuantizeConfig(INT8, load_prequantized=True)], "load_prequantized"),
        ([QuantizeConfig(INT8), QuantizeConfig(NF4, target_modules=["1.down"])], r"overlap.*blocks\.1\.down"),
    ],
)
def test_bad_mixes_leave_the_model_alone(configs, message):
    model = Toy()
    with pytest.raises(QuantError, match=message):
        MixedQuantizeConfig(configs).quantize_model(model)
    assert not packed(model)


def test_describe(capsys):
    quant_core.describe_quant_method(NF4)
    text = capsys.readouterr().out
    assert "backend: bitsandbytes" in text and "blocksize = 64" in text and "compress_statistics = True" in text


def test_a_backend_from_outside(capsys, registry):
    @dataclass
    class Options(quant_core.BackendConfig):
        step: float = 0.01

    class Rounded(nn.Linear):
        pass

    @quant_core.register_quant_backend("grid")
    class Grid(quant_core.QuantBackend):
        def create_quantized_linear(self, linear, compute_device=None, model_device=None):
            layer = Rounded(linear.in_features, linear.out_features, bias=False)
            layer.weight.data = (linear.weight / self.config.step).round() * self.config.step
            return layer

        def quantized_linear_classes(self):
            return (Rounded,)

    quant_core.register_quant_method("grid", "grid", Options.from_kwargs, label="a grid")
    config = QuantizeConfig("grid", backend_config_kwargs={"step": 0.0625})
    model = config.quantize_model(Toy())
    assert Grid.name == "grid" and config.is_quantized_linear(model.blocks[0].up)
    assert model.blocks[0].up.weight.unique().tolist() == [-0.0625, 0, 0.0625]
    quant_core.describe_quant_method("grid")
    assert "step = 0.01" in capsys.readouterr().out


def test_the_report_is_logged_for_debugging(caplog):
    with caplog.at_level("DEBUG", "quant_core"):
        QuantizeConfig(NF4, target_modules=["up"]).quantize_model(Toy())
    assert f"Layers: 2 {NF4}, 0 in float" in caplog.text and "Weight error: " in caplog.text


def test_a_long_list_of_names_selects_as_a_short_one_does():
    model = nn.Sequential(*(nn.Linear(16, 16) for _ in range(40)))
    names = [str(index) for index in range(0, 40, 2)]
    assert packed(QuantizeConfig(INT8, target_modules=[*names, "re:39"]).quantize_model(model)) == [*names, "39"]
    with pytest.raises(QuantError, match="'40'"):
        QuantizeConfig(INT8, target_modules=[*names, "40"]).quantize_model(model)


def test_layers_that_are_not_selected_may_be_of_any_kind(caplog):
    class Stateful(nn.Linear):
        def get_extra_state(self):
            return {"a": 1}

    model = nn.Sequential(nn.Linear(16, 16), nn.LazyLinear(4), Stateful(4, 4), nn.Linear(4, 4))
    del model[3].weight
    with caplog.at_level("DEBUG", "quant_core"):
        assert packed(QuantizeConfig(INT8, target_modules=["0"]).quantize_model(model)) == ["0"]


def test_a_packed_backend_from_outside_keeps_its_hooks(registry):
    @quant_core.register_quant_backend("marked")
    class Marking(PackedBackend):
        def create_quantized_linear(self, *arguments):
            layer = super().create_quantized_linear(*arguments)
            layer.is_marked = True
            return layer

    class Picky(type(QuantizeConfig(INT8).backend.config)):
        def missing_support(self, device):
            return "another card"

    quant_core.register_quant_method("marked", "marked", quant_core.QUANT_METHODS[INT8].config_factory)
    quant_core.register_quant_method("picky", "marked", Picky.from_kwargs)
    assert QuantizeConfig("marked").quantize_model(Toy()).blocks[0].up.is_marked
    with pytest.raises(QuantError, match="another card"):
        QuantizeConfig("picky").quantize_model(Toy())
