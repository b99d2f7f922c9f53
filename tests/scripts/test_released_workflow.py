import json
import shutil

import pytest
from devtools import DevError
from devtools.server import running_server
from safetensors import safe_open
from toy import DATA


def test_the_workflow_of_format_version_1_runs_on_the_real_server(environment, tmp_path):
    base, workflow = tmp_path / "base", json.loads((DATA / "format_1" / "workflow_api.json").read_text())
    (base / "models" / "diffusion_models").mkdir(parents=True)
    shutil.copy(DATA / "format_1" / "model.safetensors", base / "models" / "diffusion_models")
    with running_server(environment, base, tmp_path / "server.log", cpu=True) as server:
        outputs = server.run(workflow)
        assert "rule 1" in outputs["quantize"]["text"][0]
        with safe_open(server.path_of(outputs["save"]["files"][0]), "pt") as file:
            layers = json.loads(file.metadata()["quant_core"])["layers"]
        options = [layers[f"double_blocks.0.{name}"]["options"] for name in ("img_mlp.0", "txt_mlp.2")]
        unnamed = {"scale_search": False}  # An option that the workflow lacks must be off.
        assert options == [
            {"scale_rule": "mae", **unnamed},
            {"blocksize": 128, "compress_statistics": False, **unnamed},
        ]

        saved = server.path_of(outputs["save"]["files"][0])
        server.run(workflow)
        assert list(saved.parent.iterdir()) == [saved]
        saved.unlink()
        assert server.path_of(server.run(workflow)["save"]["files"][0]).exists()

        workflow["quantize"]["inputs"]["method.blocksze"] = 128
        with pytest.raises(DevError, match="'blocksze'"):
            server.run(workflow)
        workflow["quantize"]["inputs"]["method"] = "int9"
        with pytest.raises(DevError, match="'int9'"):
            server.run(workflow)
