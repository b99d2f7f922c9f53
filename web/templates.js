// Lists the most useful templates first, and opens each at a readable zoom.
// By itself, ComfyUI lists them in the order of the disk, and zooms out until the whole template shows.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";

const FIRST = ["Auto Quantize", "Wan 2.2 video", "SDXL checkpoint", "Check this machine"];
const READABLE = 0.7;
const MARGIN = 110;

const listTemplates = api.getWorkflowTemplates.bind(api);
api.getWorkflowTemplates = async () => {
  const packs = await listTemplates();
  const own = Object.values(packs).find((names) => FIRST.every((name) => names.includes(name)));
  own?.splice(0, own.length, ...FIRST, ...own.filter((name) => !FIRST.includes(name)).sort());
  return packs;
};

app.registerExtension({
  name: "QuantCore.Templates",
  afterConfigureGraph() {
    const { extra, nodes } = app.rootGraph;
    if (!extra?.quant_core_template) return;
    delete extra.quant_core_template; // From here on it is the user's workflow, and keeps the user's view.
    const { ds } = app.canvas;
    if (ds.scale >= READABLE) return;
    ds.scale = READABLE;
    ds.offset = [0, 1].map((axis) => MARGIN / READABLE - Math.min(...nodes.map((node) => node.getBounding()[axis])));
    app.canvas.setDirty(true, true);
  },
});
