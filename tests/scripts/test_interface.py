"""The real interface in Chromium, in both node renderers.

One module, because while Playwright runs, its event loop keeps other tests from starting one.
"""

import json
import os
import re
import shutil
import sys
import uuid
from pathlib import Path

import pytest
from devtools import REPOSITORY, DevError
from devtools.environment import Environment
from devtools.server import running_server
from interface import small_models
from interface.browser import NO_BROWSER, find_chromium, opened_interface
from interface.graphs import node, ours
from interface.stored import STORED
from interface.templates import TEMPLATES
from playwright.sync_api import expect

FOLDER = REPOSITORY / "example_workflows"
RENDERERS = {"classic": False, "vue": True}
ENCODER_LAYERS = small_models.ENCODER_LAYERS
MARKUP = "<img src=x onerror=window.injected=1>"
HOSTS_OWN = re.compile(
    r"404 .*(/user\.css|/api/userdata)"  # A new user has none of these files.
    r"|404 .*/templates/|Error loading (core workflow templates|fuse options)"  # The test host has no templates.
    r"|404 .*/en\.md"  # A help page is first looked for in the user's language.
    r"|^ComfyApp graph accessed before initialization .*/assets/"  # At every start, also without this pack.
)
USUAL = {"Save and reload, step 1", "Wan 2.2 video", "Compare with the original"}
SILENT = {"QuantCoreMixedQuantRules", "QuantCoreDequantizeOnce"}

if not find_chromium() and not os.environ.get("QUANT_CORE_REQUIRE_BROWSER"):
    pytest.skip(NO_BROWSER, allow_module_level=True)
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return tmp_path_factory.mktemp("interface")


@pytest.fixture(scope="module")
def opened(real_host, base):
    small_models.use_host(real_host)
    small_models.write_small_models(base / "models", blocks=2)
    small_models.write_flux(base / "models" / "diffusion_models" / "deep.safetensors", 80, 70, width=128)
    with running_server(Environment(Path(sys.executable), real_host, base), base, base / "log", cpu=True) as server:
        small_models.save_small_models(server, ENCODER_LAYERS)
        with opened_interface(server, {"width": 1300, "height": 1200}) as interface:
            yield interface


@pytest.fixture
def interface(opened):
    yield opened
    errors = [error for error in opened.errors if not HOSTS_OWN.search(error)]
    opened.errors.clear()
    opened.page.keyboard.press("Escape")
    opened.call("closeOthers")
    assert errors == []


@pytest.fixture(params=RENDERERS)
def either(request, interface):
    interface.set_renderer(RENDERERS[request.param])
    return interface


def quantizing(interface, **inputs):
    columns = [
        {"model": node("UNETLoader", unet_name=small_models.MODEL)},
        {"quantize": ours("QuantizeModel", model=["model", 0], **inputs)},
        {"text": node("PreviewAny", source=["quantize", 1])},
    ]
    return interface.call("build", columns)["quantize"]


def saved_values(exported, number):
    return next(each.get("widgets_values", []) for each in exported["workflow"]["nodes"] if each["id"] == number)


def overlaps(nodes):
    def meet(a, b):
        return all(a[axis] < b[axis] + b[axis + 2] and b[axis] < a[axis] + a[axis + 2] for axis in (0, 1))

    return [(a["type"], b["type"]) for a in nodes for b in nodes if a["id"] < b["id"] and meet(a["box"], b["box"])]


def test_the_gallery_lists_every_template_with_its_thumbnail_and_opens_one(interface):
    page = interface.page
    assert sorted(path.stem for path in FOLDER.glob("*.json")) == sorted(TEMPLATES)
    page.get_by_role("button", name="Templates").click()
    for name in TEMPLATES:
        card = page.get_by_test_id(f"template-workflow-{name}")
        card.scroll_into_view_if_needed()
        expect(card.locator("img").first).to_have_js_property("naturalWidth", 512)
    cards = page.locator('[data-testid^="template-workflow-"]').evaluate_all(
        "(all) => all.map((e) => e.dataset.testid)"
    )
    assert cards[0] == "template-workflow-Auto Quantize"
    page.get_by_test_id("template-workflow-Wan 2.2 video").click()
    page.wait_for_function("app.rootGraph.nodes.some((node) => node.type === 'QuantCoreAutoQuantize')")
    interface.call("settle")
    assert page.evaluate("[app.canvas.ds.scale >= 0.7, app.canvas.low_quality]") == [True, False]
    assert "quant_core_template" not in interface.call("exported")["workflow"]["extra"]


@pytest.mark.parametrize("name", TEMPLATES)
def test_no_wire_of_a_template_has_a_node_in_its_way(name):
    workflow = json.loads((FOLDER / f"{name}.json").read_text("utf-8"))
    lefts = {each["id"]: each["pos"][0] for each in workflow["nodes"]}
    columns, rerouted = sorted(set(lefts.values())), {e["id"] for e in workflow["extra"].get("linkExtensions", ())}
    for number, source, _, target, *_ in workflow["links"]:
        steps = columns.index(lefts[target]) - columns.index(lefts[source])
        assert steps == 1 or (steps > 1 and number in rerouted)


@pytest.mark.quick("classic")
def test_auto_quantize_names_its_stages_and_ends_with_a_summary_and_no_preview(either):
    template = json.loads((FOLDER / "Auto Quantize.json").read_text("utf-8"))
    either.call("open", template, f"auto {either.page.evaluate('LiteGraph.vueNodesMode')}")
    small_models.point_at_small_models(either)
    (number,) = (each["id"] for each in either.call("nodes") if each["type"] == "QuantCoreAutoQuantize")
    either.call("setValues", number, {"recalibrate": True, "cfg": 1 + either.page.evaluate("LiteGraph.vueNodesMode")})
    before = either.call("exported")
    either.page.evaluate("said = []; app.api.addEventListener('progress_text', (e) => said.push(e.detail.text))")
    either.page.evaluate("previews = 0; app.api.addEventListener('b_preview', () => previews++)")
    either.run()
    assert any(text.startswith("Calibrating: run 2 of 3") for text in either.page.evaluate("said"))
    panel, after = either.panel(number), either.call("exported")
    expect(panel.locator(".qc-summary dt")).to_have_text(["Result", "Quality", "Speed", "File"])
    expect(panel.locator(".qc-summary")).to_contain_text("Output error")
    assert either.page.evaluate("previews") > 0
    either.page.wait_for_function("(id) => !app.rootGraph.getNodeById(id).imgs", arg=number)
    expect(either.page.locator(f'[data-node-id="{number}"] img[src^="blob:"]')).to_have_count(0)
    assert after["prompt"] == before["prompt"] and saved_values(after, number) == saved_values(before, number)


@pytest.mark.parametrize(
    "name", [name if name in USUAL else pytest.param(name, marks=pytest.mark.slow) for name in TEMPLATES]
)
@pytest.mark.quick("^(?!Wan)")
def test_a_template_runs_reports_and_offers_its_files(interface, name):
    # In one test, so that the second renderer is served from ComfyUI's cache.
    for vue in RENDERERS.values():
        interface.set_renderer(vue)
        interface.call("open", json.loads((FOLDER / f"{name}.json").read_text("utf-8")), f"{name} {vue}")
        small_models.point_at_small_models(interface, ENCODER_LAYERS)
        interface.run()
        nodes = interface.call("nodes")
        reporting = [each for each in nodes if each["type"].startswith("QuantCore") and each["type"] not in SILENT]
        assert reporting and overlaps(nodes) == []
        for each in reporting:
            panel = interface.panel(each["id"])
            expect(panel.locator(".qc-summary, .qc-tiles, .qc-text").first).to_be_visible()
            if each["links"].get("compare_with"):
                expect(panel).to_contain_text("the model in compare_with")
            if each["type"] == "QuantCorePublish":
                with interface.page.expect_download() as download:
                    panel.get_by_role("link", name="README.md").click()
                assert "base_model_relation: quantized" in download.value.path().read_text("utf-8")
            if "Save" in each["type"]:
                with interface.page.expect_download() as download:
                    panel.get_by_role("link").click()
                folder = Path(each["values"]["filename_prefix"]).parent
                saved = interface.server.base / "output" / folder / download.value.suggested_filename
                assert download.value.path().read_bytes() == saved.read_bytes()


def test_the_slider_follows_the_pointer_and_the_keys_over_each_seeds_pictures(either):
    page = either.page
    either.call("open", json.loads((FOLDER / "Compare with the original.json").read_text("utf-8")), str(uuid.uuid4()))
    small_models.point_at_small_models(either)
    either.run()
    before = next(each for each in either.call("nodes") if each["type"] == "QuantCoreCompareModels")
    panel = either.panel(before["id"])
    slider, reference = panel.get_by_role("slider"), panel.get_by_alt_text("The reference's picture")
    expect(reference).to_have_js_property("naturalWidth", 64)
    expect(panel.get_by_alt_text("The model's picture")).to_have_js_property("naturalWidth", 64)
    box = slider.bounding_box()
    assert box["width"] == pytest.approx(box["height"], abs=2) and box["width"] > 300

    page.mouse.move(box["x"] + box["width"] / 2, box["y"] + 100)
    page.mouse.down()
    page.mouse.move(box["x"] + box["width"] / 4, box["y"] + 120, steps=3)
    page.mouse.up()
    expect(reference).to_have_css("clip-path", "inset(0px 75% 0px 0px)")
    page.keyboard.press("ArrowRight")
    expect(reference).to_have_css("clip-path", "inset(0px 74% 0px 0px)")
    first = reference.get_attribute("src")
    panel.get_by_role("button", name="Seed 2").click()
    expect(reference).not_to_have_attribute("src", first)
    after = next(each for each in either.call("nodes") if each["id"] == before["id"])
    assert after["box"][:2] == before["box"][:2]  # Dragging the slider does not drag the node.


def test_a_map_of_a_thousand_layers_explains_each_and_copies_names_for_rules(either):
    page = either.page
    deep = ours("LoadAndQuantize", model_name="deep.safetensors", exclude_modules="double_blocks.3")
    number = either.call("build", [{"deep": deep}, {"text": node("PreviewAny", source=["deep", 1])}])["deep"]
    either.run()
    panel = either.panel(number)
    cells, details = panel.locator("[data-layer]"), panel.locator(".qc-details")
    assert cells.count() > 1000
    expect(panel.locator(".qc-summary")).to_contain_text("Load Diffusion Model")
    expect(panel.locator(".qc-facts")).to_be_hidden()
    panel.get_by_text("Details", exact=True).click()
    expect(panel.locator(".qc-facts").get_by_text("Kernel")).to_be_visible()
    assert panel.locator(".qc-map").evaluate("(map) => map.scrollWidth <= map.clientWidth")

    cells.nth(3).hover()
    expect(details).to_contain_text("double_blocks.3.img_mod.lin")
    expect(details).to_contain_text("float: excluded by exclude_modules")
    cells.nth(3).click()
    page.keyboard.press("ArrowRight")
    page.keyboard.press("ArrowDown")
    for button, wanted in {"name": "4.img_attn.qkv", "row": "*.img_attn.qkv", "block": "4"}.items():
        details.get_by_role("button", name=f"Copy {button}").click()
        assert page.evaluate("navigator.clipboard.readText()") == f"double_blocks.{wanted}"

    def colours():
        return cells.evaluate_all("(all) => new Set(all.map((cell) => getComputedStyle(cell).backgroundColor)).size")

    assert colours() == 2
    panel.get_by_role("button", name="Error").click()
    assert colours() > 10
    panel.get_by_role("searchbox").fill("excluded")
    expect(panel.locator("[data-layer]:not(.qc-dimmed)")).to_have_count(10)
    panel.get_by_role("button", name="Text").click()
    expect(panel.locator(".qc-text")).to_contain_text("single_blocks.69.linear2")


def test_the_panel_survives_a_tab_switch_follows_the_theme_and_is_not_saved(either):
    number = quantizing(either)
    before = either.call("exported")
    either.run()
    after = either.call("exported")
    assert after["prompt"] == before["prompt"] and "double_blocks" not in json.dumps(after["workflow"])
    assert saved_values(after, number) == saved_values(before, number)

    either.call("closeOthers")
    assert quantizing(either, method="comfy_kitchen_fp8_w8a8") == number
    expect(either.panel(number)).to_have_count(0)
    either.run()
    colours = set()
    for tab, method in enumerate(["comfy_kitchen_int8_w8a8", "comfy_kitchen_fp8_w8a8"]):
        either.page.locator(".workflow-tab .workflow-label").nth(tab).click()
        expect(either.page.locator(".qc-legend:visible")).to_contain_text(method)
        colours.add(either.page.locator(".qc-legend:visible i").first.get_attribute("style"))
    assert len(colours) == 2  # A colour belongs to a method, not to its rank in the report.

    def brightness(of):
        colour = either.panel(number).locator(".qc-panel").evaluate("(e, of) => getComputedStyle(e)[of]", of)
        return int(colour.partition("(")[2].partition(",")[0])

    either.set_theme("light")
    assert brightness("backgroundColor") > 180 and brightness("color") < 80
    either.set_theme("dark")
    assert brightness("backgroundColor") < 80 and brightness("color") > 180


WATCH_STAGES = """() => {
  window.stages = [];
  const shown = () => [...document.querySelectorAll(".qc-state")].filter((line) => line.offsetHeight);
  const note = () => stages.push(...shown().map((line) => line.textContent));
  new MutationObserver(note).observe(document.body, { subtree: true, childList: true });
}"""


@pytest.mark.slow
def test_both_auto_nodes_run_and_show_their_stage_on_every_run(interface):
    rest = ours("MixedQuantRules", method="keep", exclude_modules=ENCODER_LAYERS)
    links = {"model": ["model", 0], "clip": ["encoder", 0], "latent_image": ["latent", 0]}
    columns = [
        {
            "model": node("UNETLoader", unet_name=small_models.MODEL),
            "clip": node("CLIPLoader", clip_name=small_models.ENCODER, type="stable_diffusion"),
            "latent": node("EmptySD3LatentImage", width=64, height=64),
            "rest": rest,
        },
        {"encoder": ours("AutoQuantizeTextEncoder", clip=["clip", 0], prompts="a boat", rules=["rest", 0])},
        {"auto": ours("AutoQuantize", **links, steps=2, effort="quick")},
        {"text": node("PreviewAny", source=["auto", 1]), "cache": ours("DiskCache")},
    ]
    numbers, page = interface.call("build", columns), interface.page
    for vue, steps in ((False, 2), (True, 3)):
        interface.set_renderer(vue)
        interface.call("setValues", numbers["auto"], {"recalibrate": True, "steps": steps})
        interface.call("frame", [numbers["auto"]])
        page.evaluate(WATCH_STAGES)
        interface.run()
        stages = page.evaluate("window.stages")
        assert any("Calibrating: run" in text and "Time left" in text for text in stages), stages
        expect(interface.panel(numbers["auto"]).locator(".qc-state")).to_be_hidden()
        expect(interface.panel(numbers["auto"])).to_contain_text("another seed")
        expect(interface.panel(numbers["encoder"])).to_contain_text("Output error")
    expect(interface.panel(numbers["cache"])).to_contain_text("last used")


def test_old_figures_are_marked_and_an_error_is_shown_on_its_node(either):
    number = quantizing(either)
    height = next(each["size"][1] for each in either.call("exported")["workflow"]["nodes"] if each["id"] == number)
    either.run()
    state = either.panel(number).locator(".qc-state")
    expect(either.panel(number).locator(".qc-number").nth(1)).to_have_text("1")
    expect(state).to_be_hidden()
    saved = next(each for each in either.call("exported")["workflow"]["nodes"] if each["id"] == number)
    assert saved["size"][1] <= height + (60 if either.page.evaluate("LiteGraph.vueNodesMode") else 0)

    either.call("setValues", number, {"target_modules": "double_block.0"})
    expect(state).to_contain_text("the settings have changed")
    with pytest.raises(DevError, match="matches no layer"):
        either.run()
    expect(state).to_contain_text("The nearest names are: double_blocks.0")
    either.page.keyboard.press("Escape")
    either.call("setValues", number, {"target_modules": "double_blocks.0"})
    expect(state).to_contain_text("out of date")
    either.run()
    expect(state).to_be_hidden()
    assert not any(widget["name"].startswith("$$") for widget in either.call("widgets", number))

    # An undo makes the nodes anew, and brings back the output of the later settings.
    either.call("checkpoint")
    either.call("setValues", number, {"protect_sensitive": False})
    either.call("checkpoint")
    either.run()
    either.page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.undo()")
    expect(either.panel(number).locator(".qc-state")).to_contain_text("the settings have changed")


def test_a_file_that_has_gone_is_named_on_its_loader(interface, base):
    saved = next(base.glob("output/diffusion_models/quantized_*"))
    gone = shutil.copyfile(saved, base / "models" / "diffusion_models" / "gone.safetensors")
    interface.page.evaluate("app.refreshComboInNodes()")
    columns = [
        {"model": ours("LoadPrequantized", model_name=gone.name)},
        {"text": node("PreviewAny", source=["model", 1])},
    ]
    number = interface.call("build", columns)["model"]
    interface.run()
    gone.unlink()
    with pytest.raises(DevError, match="refused"):
        interface.run()
    expect(interface.panel(number).locator(".qc-state")).to_contain_text("gone.safetensors is not in the list")
    interface.errors[:] = [error for error in interface.errors if not re.search("400|Prompt", error)]


def test_a_prefix_takes_another_nodes_value_and_its_file_downloads(interface):
    columns = [
        {"model": node("UNETLoader", unet_name=small_models.MODEL)},
        {"quantize": ours("QuantizeModel", model=["model", 0])},
        {"save": ours("SaveQuantized", model=["quantize", 0], filename_prefix="a..%Quantize Model.compute_device%")},
    ]
    number = interface.call("build", columns)["save"]
    interface.run()
    with interface.page.expect_download() as download:
        interface.panel(number).get_by_role("link").click()
    assert download.value.suggested_filename.startswith("a.auto_") and download.value.path().stat().st_size > 10**6


def test_names_are_shown_as_text(either):
    number = quantizing(either, exclude_modules=MARKUP.replace(" ", "/"))
    either.run()
    panel = either.panel(number)
    expect(panel.locator(".qc-warning")).to_contain_text(MARKUP.replace(" ", "/"))
    # No model of ComfyUI's has such names, so they are put into the real output, which the node then receives again.
    either.page.evaluate(
        """([id, markup]) => {
          const output = JSON.stringify(app.nodeOutputs[id]).replace(/img_mlp|double_blocks|Flux|int8/g, markup);
          app.rootGraph.getNodeById(id).onExecuted(JSON.parse(output));
        }""",
        [number, MARKUP],
    )
    for part in (".qc-facts", ".qc-legend", ".qc-map", ".qc-details", ".qc-text"):
        expect(panel.locator(part)).to_contain_text(MARKUP)
    assert panel.locator("img").count() == 0
    saved = {"text": [MARKUP], "files": [{"filename": f"{MARKUP}&type=input", "subfolder": "", "type": "output"}]}
    either.page.evaluate("([id, output]) => app.rootGraph.getNodeById(id).onExecuted(output)", [number, saved])
    expect(panel.get_by_role("link")).to_contain_text(MARKUP)
    assert panel.get_by_role("link").get_attribute("href").count("&") == 2
    assert panel.locator("img").count() == 0 and not either.page.evaluate("window.injected")


def test_a_method_is_explained_as_it_is_chosen_and_a_number_stays_a_number(either):
    page, number = either.page, quantizing(either)
    advice = page.locator(".qc-method:visible")
    expect(advice).to_contain_text("8 bits")
    either.choose(number, "method", "torchao_nvfp4_w4a4")
    expect(advice).to_contain_text("The nearest method that runs here is torchao_nvfp4_w4a16")
    either.choose(number, "method", "compressed_tensors_int4")
    expect(advice).to_have_attribute("data-state", "emulated")
    assert page.locator('[aria-invalid="true"]').count() == 0
    either.choose(number, "method.group_size", "32")
    exported = either.call("exported")
    assert exported["prompt"][str(number)]["inputs"]["method.group_size"] == 32
    assert saved_values(exported, number)[4:6] == ["compressed_tensors_int4", 32]
    either.run()
    expect(either.panel(number).locator(".qc-summary")).to_contain_text("Needs Quant Core")


def test_an_alias_finds_the_node_and_its_help_page_opens(interface):
    page = interface.page
    interface.set_renderer(False)
    interface.call("open")
    page.mouse.dblclick(600, 500)
    page.get_by_role("dialog").get_by_role("combobox").fill("fit my card")
    expect(page.get_by_test_id("result-item").first).to_contain_text("Auto Quantize")
    page.keyboard.press("Escape")
    number = quantizing(interface)
    box = interface.call("frame", [number])
    page.mouse.click(box["x"] + 200, box["y"] + 15)
    page.get_by_test_id("info-button").click()
    expect(page.locator(".node-help-content")).to_contain_text("Reading the report")
    page.get_by_role("button", name="Toggle properties panel").last.click()


def test_each_nodes_stored_workflow_and_prompt_load_with_the_same_values(interface):
    """Never change these files. A widget that was added since may only come after the stored ones."""
    interface.set_renderer(False)
    for path in sorted(STORED.glob("*.json")):
        stored = json.loads(path.read_text("utf-8"))
        (wanted,), values = stored["prompt"].values(), stored["workflow"]["nodes"][0].get("widgets_values", [])
        for function, content in (("openPrompt", stored["prompt"]), ("open", stored["workflow"])):
            interface.call(function, content, f"{path.stem} {function}")
            exported = interface.call("exported")
            (got,) = exported["prompt"].values()
            assert {name: got["inputs"].get(name) for name in wanted["inputs"]} == wanted["inputs"], path.stem
        assert exported["workflow"]["nodes"][0].get("widgets_values", [])[: len(values)] == values
        interface.call("closeOthers")
