"""Rules of a real card that a CPU never shows: TF32, and the alignment of attention masks."""

import pytest
import torch
from torch import nn
from toy import error

from quant_core import QUANT_METHODS, calibrate
from quant_core.layouts import decode
from quant_core.solvers.hessians import Hessian

DEVICE = torch.device("cuda", 0)


@pytest.fixture
def tf32_left_on():
    torch.backends.cuda.matmul.allow_tf32 = True
    yield
    torch.backends.cuda.matmul.allow_tf32 = False


def with_outliers(tokens):
    x = torch.randn(tokens, 512)
    x[:, :3] *= 300
    return x


def test_recording_is_exact_with_tf32_left_on(tf32_left_on):
    x = with_outliers(8192)
    exact, on_card = x.double().t() @ x.double(), x.to(DEVICE)
    if torch.cuda.get_device_capability() >= (8, 0):
        assert error((on_card.t() @ on_card).cpu()[3:], exact[3:]) > 5e-5
    calibration = calibrate(nn.Sequential(nn.Linear(512, 16)).to(DEVICE), [on_card], probes=0)
    assert error(calibration.layers["0"].inputs.copy_on(torch.device("cpu"))[0, 3:], exact[3:]) < 1e-5
    assert torch.backends.cuda.matmul.allow_tf32


def test_solving_gives_the_same_weight_with_tf32_left_on(tf32_left_on):
    x, weight = with_outliers(4096), torch.randn(16, 512)
    method, inputs = QUANT_METHODS["comfy_kitchen_int8_w8a8"].config_factory({}), Hessian((x.t() @ x)[None], len(x))
    packed, note = method.pack_calibrated(weight.to(DEVICE), torch.float32, inputs)
    assert note == "calibrated" and torch.backends.cuda.matmul.allow_tf32
    torch.backends.cuda.matmul.allow_tf32 = False
    assert torch.equal(decode(packed), decode(method.pack_calibrated(weight.to(DEVICE), torch.float32, inputs)[0]))


class MaskedAttention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.out = nn.Linear(64, 192), nn.Linear(64, 64)

    def forward(self, x):
        tokens = x.shape[1]
        mask = x.new_full((tokens, tokens), -1e4).triu(1).expand(1, 1, -1, -1)
        query, key, value = self.qkv(x).unflatten(2, (3, 2, 32)).permute(2, 0, 3, 1, 4)
        return self.out(nn.functional.scaled_dot_product_attention(query, key, value, mask).transpose(1, 2).flatten(2))


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.outside, self.blocks = MaskedAttention(), nn.ModuleList([MaskedAttention()])

    def forward(self, x):
        return self.blocks[0](self.outside(x))


@pytest.mark.parametrize("tokens", [21, 24])
def test_the_backward_pass_takes_a_mask_of_any_length(tokens):
    model, x = Encoder(), torch.randn(1, tokens, 64)
    expected = calibrate(model, [x], probes=1)
    got = calibrate(model.to(DEVICE), [x.to(DEVICE)], probes=1)
    assert not got.warnings
    for name, record in expected.layers.items():
        assert got.layers[name].sensitivity == pytest.approx(record.sensitivity, rel=0.01)
