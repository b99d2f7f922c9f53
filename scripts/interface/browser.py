"""Drives ComfyUI's interface in Chromium, on a server from `devtools.server`."""

import contextlib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from devtools import DevError
from devtools.server import Server
from playwright.sync_api import ConsoleMessage, Locator, Page, sync_playwright

NO_BROWSER = "This needs Chromium or Chrome. Install one, or set QUANT_CORE_CHROMIUM to its program."
TIMEOUT_MS = 120_000
_LONGEST_RUN_MS = 600_000
_SETTINGS = {"Comfy.TutorialCompleted": True, "Comfy.Minimap.Visible": False, "Comfy.Graph.CanvasInfo": False}
_ONLY_THE_GRAPH = ".p-toast, .z-999, .selection-toolbox, .node-tooltip { opacity: 0 }"


def find_chromium() -> str | None:
    names = (os.environ.get("QUANT_CORE_CHROMIUM", ""), "chromium", "chromium-browser", "google-chrome", "chrome")
    return next(filter(None, map(shutil.which, names)), None)


@dataclass
class Interface:
    page: Page
    server: Server
    errors: list[str] = field(default_factory=list)
    """What the console showed as an error, each with the address that it came from."""

    def call(self, function: str, *arguments: Any) -> Any:
        """Call a function of `page.js`."""
        return self.page.evaluate("([name, values]) => driver[name](...values)", [function, list(arguments)])

    def set_renderer(self, vue: bool) -> None:
        self.call("configure", {"Comfy.VueNodes.Enabled": vue})

    def set_theme(self, theme: str) -> None:
        self.call("configure", {"Comfy.ColorPalette": theme})

    def run(self) -> None:
        """Press Run, and wait. Raises unless every output of the workflow was made."""
        self.call("watchRun")
        with self.page.expect_response(lambda response: response.url.endswith("/prompt")) as queued:
            self.page.get_by_test_id("queue-button").click()
        answer = queued.value.json()
        if "error" in answer or answer["node_errors"]:
            raise DevError(f"ComfyUI refused the workflow: {answer}")
        if failure := self.call("finishRun", _LONGEST_RUN_MS):
            raise DevError(failure)

    def choose(self, node: int, widget: str, value: str) -> None:
        """Pick the entry whose label has this value as a word from one of a node's lists, with the mouse."""
        label = re.compile(rf"\b{re.escape(value)}\b")
        box = self.call("frame", [node])
        if self.page.evaluate("LiteGraph.vueNodesMode"):
            shown = widget.rpartition(".")[2]
            self.page.locator(f'[data-node-id="{node}"]').get_by_label(shown, exact=True).first.click()
            self.page.get_by_role("option", name=label).click()
        else:
            self.page.mouse.click(box["x"] + box["width"] / 2, box["y"] + self.call("widgetTop", node, widget) + 10)
            self.page.locator(".litecontextmenu").get_by_text(label).click()

    def panel(self, node: int) -> Locator:
        """The report on the node with this id, which is brought into view."""
        self.call("frame", [node])
        return self.page.locator(f'[data-display="quant_core_report"][data-test-node="{node}"]')

    def picture(self, nodes: list[int] | None = None) -> bytes:
        """A PNG of these nodes or of all, without the interface's own bars and messages."""
        box = self.call("frame", nodes)
        self.page.wait_for_function("[...document.querySelectorAll('.quant-core img')].every((img) => img.complete)")
        top = 30 if nodes else 100  # Long wires run above the nodes.
        clip: Any = {"x": box["x"] - 20, "y": box["y"] - top, "width": box["width"] + 40}
        clip["height"] = box["height"] + top + 20
        return self.page.screenshot(clip=clip, style=_ONLY_THE_GRAPH)

    def _note(self, message: ConsoleMessage) -> None:
        if message.type == "error":
            self.errors.append(f"{message.text} ({message.location['url']})")


@contextlib.contextmanager
def opened_interface(server: Server, size: Mapping[str, int] | None = None) -> Iterator[Interface]:
    chromium = find_chromium()
    if chromium is None:
        raise DevError(NO_BROWSER)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=["--disable-gpu", "--no-proxy-server"])
        try:
            viewport: Any = size or {"width": 1600, "height": 1100}
            context = browser.new_context(viewport=viewport, permissions=["clipboard-read", "clipboard-write"])
            context.set_default_timeout(TIMEOUT_MS)
            context.request.post(f"{server.url}/api/settings", data=_SETTINGS)
            interface = Interface(context.new_page(), server)
            interface.page.on("console", interface._note)
            interface.page.on("pageerror", lambda error: interface.errors.append(error.stack or error.message))
            interface.page.add_init_script(path=Path(__file__).with_name("page.js"))
            interface.page.goto(server.url)
            interface.page.wait_for_function("window.app?.extensionManager?.workflow.activeWorkflow")
            interface.page.locator("#splash-loader").wait_for(state="hidden")
            yield interface
        finally:
            browser.close()
