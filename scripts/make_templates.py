"""Make the templates with their thumbnails, and store a workflow for each node that has none yet."""

import argparse
import io
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

from devtools import REPOSITORY, say
from devtools.environment import Environment, state_folder
from devtools.server import running_server
from interface.browser import Interface, opened_interface
from interface.small_models import (
    ENCODER_LAYERS,
    point_at_small_models,
    save_small_models,
    use_host,
    write_small_models,
)
from interface.stored import store_new_nodes
from interface.templates import PUBLISH, TEMPLATES
from PIL import Image, ImageOps

FOLDER = REPOSITORY / "example_workflows"
API_WORKFLOW = FOLDER / "api" / "publish.json"
"""It has a folder of its own, or ComfyUI would list it as a template."""
THUMBNAIL = (512, 512)


def write_template(interface: Interface, name: str) -> None:
    interface.call("build", TEMPLATES[name])
    workflow = interface.call("exported")["workflow"]
    del workflow["id"]  # Random, and the interface gives an opened template a new one.
    workflow["extra"] |= {"ds": {"scale": 0.7, "offset": [130, 200]}, "quant_core_template": True}
    (FOLDER / f"{name}.json").write_text(json.dumps(workflow, indent=1) + "\n", encoding="utf-8")
    if name == PUBLISH:
        API_WORKFLOW.parent.mkdir(exist_ok=True)
        API_WORKFLOW.write_text(json.dumps(interface.call("exported")["prompt"], indent=1) + "\n", encoding="utf-8")

    ours = [node["id"] for node in interface.call("nodes") if node["type"].startswith("QuantCore")]
    point_at_small_models(interface, ENCODER_LAYERS)
    interface.run()
    with Image.open(io.BytesIO(interface.picture(ours))) as picture:
        background: Any = picture.convert("RGB").getpixel((0, picture.height - 1))  # Wires cross the top.
        thumbnail = ImageOps.pad(picture.convert("RGB"), THUMBNAIL, Image.Resampling.LANCZOS, color=background)
    thumbnail.save(FOLDER / f"{name}.jpg", quality=85)
    interface.call("closeOthers")
    say(f"Wrote {name}")


def main() -> None:
    parser = argparse.ArgumentParser(prog="dev.py templates", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="TEMPLATE", help="the templates to make; all by default")
    names = parser.parse_args().names or list(TEMPLATES)
    if unknown := [name for name in names if name not in TEMPLATES]:
        parser.error(f"there is no template {unknown[0]!r}. They are: {'; '.join(TEMPLATES)}")
    environment = Environment(Path(sys.executable), Path(os.environ["COMFYUI_ROOT"]), state_folder())
    use_host(environment.host)
    FOLDER.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory() as temporary:
        base = Path(temporary)
        write_small_models(base / "models", blocks=4)
        with running_server(environment, base, base / "server.log", cpu=True) as server:
            save_small_models(server, ENCODER_LAYERS)
            with opened_interface(server, {"width": 2200, "height": 1400}) as interface:
                store_new_nodes(interface)
                for name in names:
                    write_template(interface, name)


if __name__ == "__main__":
    main()
