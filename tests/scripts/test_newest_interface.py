"""One pass through the interface, for `dev.py drift` to run on its newest release."""

import sys
from pathlib import Path

import pytest
from devtools.environment import Environment
from devtools.server import running_server
from interface import small_models
from interface.browser import NO_BROWSER, find_chromium, opened_interface
from interface.graphs import node, ours
from playwright.sync_api import expect


def quantizing(method):
    return [
        {"model": node("UNETLoader", unet_name=small_models.MODEL)},
        {"quantize": ours("QuantizeModel", model=["model", 0], method=method)},
        {"text": node("PreviewAny", source=["quantize", 1])},
    ]


@pytest.mark.slow
@pytest.mark.skipif(not find_chromium(), reason=NO_BROWSER)
def test_a_node_runs_and_shows_its_report_in_both_renderers(real_host, tmp_path):
    small_models.use_host(real_host)
    small_models.write_flux(tmp_path / "models" / "diffusion_models" / small_models.MODEL, 1, 1)
    environment = Environment(Path(sys.executable), real_host, tmp_path)
    with running_server(environment, tmp_path, tmp_path / "log", cpu=True) as server, opened_interface(server) as page:
        for vue, method in ((False, "comfy_kitchen_fp8_w8a8"), (True, "comfy_kitchen_int8_w8a8")):
            page.set_renderer(vue)
            number = page.call("build", quantizing(method))["quantize"]
            page.run()
            expect(page.panel(number).locator(".qc-legend")).to_contain_text(method, timeout=30_000)
            page.call("closeOthers")
    # An interface that is newer than its server has complaints of its own.
    assert not [error for error in page.errors if "/extensions/" in error]
