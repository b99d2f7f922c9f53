import json
import math

import numpy as np
import torch
from demo_pack import codec, drawings, sheet
from devtools import demo_options
from devtools.demo_scene import run_tool
from PIL import Image
from safetensors.torch import load_file


def test_the_command_line_knows_the_subjects():
    assert tuple(drawings.SUBJECTS) == demo_options.SUBJECTS


def test_the_latent_fits_flux_and_keeps_the_pictures():
    pictures = drawings.draw_all()
    latent = codec.encode(pictures)
    assert latent.shape == (len(drawings.SUBJECTS), 16, 16, 16)
    assert sheet.psnr(pictures.numpy() * 255, codec.decode(latent).numpy() * 255) > 25


def test_a_subject_has_the_same_prompt_in_any_company():
    together, alone = codec.embed([0, 1, 2], 64, 32), codec.embed([2], 64, 32)
    for many, one in zip(together, alone, strict=True):
        assert torch.equal(many[2], one[0])
        assert not torch.equal(many[1], one[0])


def test_training_reaches_every_weight(environment, random_flux, tmp_path):
    run_tool(environment, "train", tmp_path / "trained.safetensors", "--steps", "2")
    before, after = load_file(random_flux), load_file(tmp_path / "trained.safetensors")
    assert [key for key in before if torch.equal(before[key], after[key]) or not after[key].isfinite().all()] == []


def test_the_sheet_scores_pictures_and_notices_one_changed_value(environment, tmp_path):
    grey = np.full((8, 8, 3), 100, np.uint8)
    speck = grey.copy()
    speck[3, 3, 1] += 1
    for name, pixels in {"grey": grey, "darker": grey - 10, "speck": speck}.items():
        Image.fromarray(pixels).save(tmp_path / f"{name}.png")

    def column(picture, *reloaded):
        paths = [str(tmp_path / f"{name}.png") for name in (picture, *reloaded)]
        return {"title": picture, "notes": [], "pictures": paths[:1], "reloaded": paths[1:]}

    columns = [column("grey"), column("darker", "darker"), column("grey", "speck")]
    scores = json.loads(run_tool(environment, "sheet", tmp_path / "sheet.png", given=json.dumps(columns)))

    assert [score["reload_equal"] for score in scores] == [None, True, False]
    assert math.isclose(scores[1]["psnr"], 20 * math.log10(255 / 10))
    assert scores[2]["psnr"] == math.inf
