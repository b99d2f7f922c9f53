"""Recording while the caller's own pipeline runs the model."""

import diffusers
import pytest
import torch
from torch import nn

import quant_core


@pytest.fixture
def model():
    return nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64))


def test_it_records_what_calibrate_does_and_changes_no_output(model):
    batches = [torch.randn(40, 64) for _ in range(5)]
    with torch.inference_mode(), quant_core.calibrating(model, probes=2) as recording:
        outputs = [model(batch) for batch in batches]
    calibration = recording.result()
    assert all(torch.equal(output, model(batch)) for output, batch in zip(outputs, batches, strict=True))
    assert calibration.runs == 5 and all(r.probes == 2 and r.sensitivity > 0 for r in calibration.layers.values())
    # The two probe different batches, so only the Hessians over the inputs are the same.
    for name, record in quant_core.calibrate(model, batches).layers.items():
        assert torch.equal(calibration.layers[name].inputs.covariance, record.inputs.covariance)
    x = torch.cat(batches)
    torch.testing.assert_close(calibration.layers["0"].inputs.covariance[0], x.T @ x, atol=1e-3, rtol=1e-4)


def test_an_error_leaves_no_hook(model):
    with pytest.raises(KeyboardInterrupt), quant_core.calibrating(model):
        raise KeyboardInterrupt
    assert not any(module._forward_pre_hooks for module in model.modules())


def test_a_layer_that_never_ran_is_named(model):
    with quant_core.calibrating(model) as recording:
        model[0](torch.randn(8, 64))
    (warning,) = recording.result().warnings
    assert "no input" in warning and warning.endswith(" 2.")


def test_a_diffusers_pipeline():
    blocks = {"down_block_types": ["AttnDownBlock2D"], "up_block_types": ["AttnUpBlock2D"], "block_out_channels": [64]}
    unet = diffusers.UNet2DModel(sample_size=8, layers_per_block=1, **blocks)
    pipeline = diffusers.DDIMPipeline(unet, diffusers.DDIMScheduler())
    with quant_core.calibrating(unet, probes=2) as recording:
        pipeline(num_inference_steps=4)
    calibration = recording.result()
    assert not calibration.warnings and all(record.probes == 2 for record in calibration.layers.values())
    assert calibration.layers["mid_block.attentions.0.to_q"].inputs.samples == 4 * 8 * 8
