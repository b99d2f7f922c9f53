import json

import pytest
import torch
from safetensors.torch import load_file
from toy import DATA, METHODS, Toy, error

from quant_core import QuantError, QuantizeConfig
from quant_core.files import read_file
from quant_core.kernels import linear
from quant_core.state import flatten, unflatten

FORMATS = sorted(path.name for path in (DATA / "formats").iterdir() if path.is_dir())


@pytest.mark.parametrize("name", FORMATS)
def test_a_librarys_own_file_decodes_as_that_library_decodes_it(name):
    state = unflatten(*read_file(DATA / "formats" / name / "model.safetensors"))
    expected = load_file(DATA / "formats" / name / "expected.safetensors")
    assert state.keys() == expected.keys() | {"blocks.0.attn.qkv.bias", "norm.weight"}
    # ComfyUI rounds its scales to bfloat16 first, and LLM.int8 multiplies in another order.
    tolerance = 6e-3 if name.startswith("comfy") else 2e-7 if name == "bnb_int8" else 0
    for key, wanted in expected.items():
        assert error(state[key].to(wanted.dtype).dequantize(), wanted) <= tolerance
        x = torch.randn(4, wanted.shape[1])
        assert error(linear(x, state[key]), x @ wanted.float().T) < 0.2


@pytest.mark.parametrize("name", [n for n in FORMATS if "legacy" not in n and "header" not in n and "storage" not in n])
def test_writing_gives_the_librarys_own_keys_and_bytes(name):
    tensors, metadata = read_file(DATA / "formats" / name / "model.safetensors")
    written, _ = flatten(unflatten(tensors, metadata))
    assert written.keys() == tensors.keys()
    for key, wanted in tensors.items():
        if key.endswith(("comfy_quant", "__nf4", "__fp4")):
            assert json.loads(bytes(written[key].tolist())) == json.loads(bytes(wanted.tolist()))
        elif name == "fouroversix_mxfp4":  # That library leaves arbitrary values in its padding.
            assert (written[key].dtype, written[key].shape) == (wanted.dtype, wanted.shape)
        else:
            assert written[key].shape == wanted.shape
            assert torch.equal(written[key].flatten().view(torch.uint8), wanted.flatten().view(torch.uint8))


@pytest.mark.parametrize("method", METHODS)
def test_a_missing_or_cut_tensor_is_refused_by_layer(method):
    config = QuantizeConfig(method, target_modules=["blocks.1.down"])
    tensors, metadata = config.flatten_state_dict(config.quantize_model(Toy()).state_dict())
    large = [key for key in tensors if key.startswith("blocks.1.down") and tensors[key].numel() > 256]
    assert large
    for key in [key for key in large if not key.endswith(".zeros")]:
        for damaged in ({k: v for k, v in tensors.items() if k != key}, tensors | {key: tensors[key][:-3]}):
            with pytest.raises(QuantError, match=r"blocks\.1\.down"):
                unflatten(damaged, metadata)


def test_a_file_from_a_later_release_asks_for_an_update():
    with pytest.raises(QuantError, match=r"format version 2.*Update"):
        unflatten({}, {"quant_core": json.dumps({"format_version": 2})})


@pytest.mark.parametrize("header", ["", "[]", '{"format_version": "1"}', '{"format_version": 1, "layers": 3}'])
def test_a_damaged_header_is_refused(header):
    with pytest.raises(QuantError, match="damaged"):
        unflatten({}, {"quant_core": header})
