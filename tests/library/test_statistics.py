"""Statistics are shared, stored by halves and moved seldom, and are still those of the inputs."""

import pytest
import torch
from safetensors import safe_open
from torch import nn
from toy import DATA, error

from quant_core import calibrate, load_calibration
from quant_core.calibration import Recorder, moments, recorder
from quant_core.calibration.file import write_calibration
from quant_core.calibration.runs import _prepare


class Attention(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.q, self.k, self.v, self.again, self.later = (nn.Linear(width, 8) for _ in range(5))

    def forward(self, x, context=None, skip=False):
        x = x.clone()
        total = self.q(x).sum() + self.k(x if context is None else context).sum()
        total = total + (0 if skip else self.v(x).sum()) + self.again(x * 1).sum()
        x += 1
        return total + self.later(x).sum()


def with_inputs(model, batches, **options):
    """The calibration, and each layer's inputs as plain hooks see them."""
    seen, calibration = {}, calibrate(model, batches, probes=0, **options)
    for name, layer in model.named_children():
        layer.register_forward_pre_hook(lambda _, args, name=name: seen.setdefault(name, []).append(args[0].clone()))
    for batch in batches:
        model(**batch)
    return calibration, {name: torch.cat(inputs).double() for name, inputs in seen.items()}


def assert_exact(calibration, inputs):
    for name, x in inputs.items():
        got = calibration.layers[name].inputs
        wanted = torch.stack([part.t() @ part for part in x.split(got.side, dim=1)])
        assert got.samples == len(x) and error(got.covariance, wanted) < 1e-5, name


def owners(calibration):
    return len({id(record.inputs.stored) for record in calibration.layers.values()})


@pytest.mark.parametrize("width", [256, 6, 45])
@pytest.mark.parametrize("tokens", [1, 40, 700])
def test_equal_inputs_share_and_a_changed_tensor_does_not(width, tokens, tmp_path):
    calibration, inputs = with_inputs(Attention(width), [{"x": torch.randn(tokens, width)} for _ in range(9)])
    again = load_calibration(write_calibration(calibration, tmp_path / "a.safetensors"))
    for each in (calibration, again):
        assert_exact(each, inputs)
        assert owners(each) == 2
    halves = 2 * 4 * width * (width if width % 2 else (width + 1) / 2)
    assert calibration.nbytes == again.nbytes == halves + 5 * 96 * width


@pytest.mark.parametrize("odd", [{"context": torch.ones(30, 256)}, {"skip": True}])
@pytest.mark.parametrize("when", [0, 1, 3])
def test_layers_whose_inputs_part_keep_their_own(odd, when):
    batches = [{"x": torch.randn(200, 256), **(odd if index == when else {})} for index in range(4)]
    calibration, inputs = with_inputs(Attention(), batches)
    assert_exact(calibration, inputs)
    assert owners(calibration) in (3, 4)


def test_sharing_buys_wider_blocks_and_lasts_when_more_is_added():
    model, batches = Attention(), [{"x": torch.randn(300, 256)} for _ in range(4)]
    first = calibrate(model, batches[:2], memory=400_000)
    both = calibrate(model, batches[2:], add_to=first, memory=400_000)
    assert first.layers["q"].inputs.side == 256 and both.nbytes <= 400_000 < 5 * 2 * 256 * 256
    assert owners(both) == 2 and not both.warnings
    assert_exact(both, {"k": torch.cat([batch["x"] for batch in batches]).double()})
    assert "blocks" in calibrate(model, batches, add_to=first, memory=300_000).warnings[0]


def test_short_inputs_wait_and_long_ones_take_turns(monkeypatch):
    sums, products = [], moments._products
    monkeypatch.setattr(moments, "_products", lambda x, *rest: sums.append(len(x)) or products(x, *rest))
    monkeypatch.setattr(recorder, "_LARGE", 0)
    model = nn.Sequential(nn.Linear(256, 8))
    for tokens, steps, expected in ((4, 40, [160]), (400, 4, [400] * 4), (400, 40, [400] * 10)):
        sums.clear()
        blank, layers = _prepare(model, None, 1 << 30, probes=0)
        watching = Recorder(blank._blank, steps=steps)
        with watching.recording(layers), torch.no_grad():
            for step in range(steps):
                model(torch.eye(256)[step].expand(tokens, 256))
        taken = watching.result(1).layers["0"].inputs.covariance[0].diagonal().nonzero().flatten()
        assert sums in (expected, [*expected, tokens])
        assert taken.diff().max() <= 8 and taken[-1] >= steps - 8 and len(set((taken % 2).tolist())) == 2


def test_a_file_of_format_2():
    """Never change this file. It holds the statistics of the inputs that are made here."""
    path, x = DATA / "calibration_format_2.safetensors", torch.arange(48.0).view(8, 6).sin().double()
    with safe_open(path, "pt") as file:
        assert '"format_version": 2' in file.metadata()["quant_core_calibration"]
    assert_exact(load_calibration(path), {"q": x, "v": x, "later": x + 1})
