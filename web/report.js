// Puts a panel on each of the pack's nodes that reports something. ComfyUI draws text output only for its own nodes.
import { app } from "../../scripts/app.js";
import { drawPanel } from "./panel/panel.js";
import { addDisplay, after, isOurs } from "./panel/widget.js";

const WIDTH = 480;
const panels = new WeakMap();

function show(node, output) {
  if (!output?.text && !output?.files) return;
  if (!panels.has(node)) {
    const panel = { height: 0 };
    panel.element = addDisplay(node, "quant_core_report", { getMinHeight: () => panel.height });
    panels.set(node, panel);
  }
  const stage = node.widgets.find(({ name }) => name === "$$node-text-preview"); // ComfyUI's label of the progress.
  if (stage) node.removeWidget(stage);
  const panel = panels.get(node);
  // ComfyUI sends a cached node's output again with every run. Drawing it again would lose the user's selection.
  const content = JSON.stringify(output);
  if (content === panel.content) return;
  panel.content = content;
  panel.height = drawPanel(panel.element, output);
  node.setSize([Math.max(node.size[0], WIDTH), Math.max(node.size[1], node.computeSize()[1])]);
  node.setDirtyCanvas(true, true);
}

/** ComfyUI keys an output by the node's id, with the subgraph's id in front for a node inside one. */
function locate(key) {
  const [id, subgraph] = key.split(":").reverse();
  return (subgraph ? app.rootGraph.subgraphs.get(subgraph) : app.rootGraph)?.getNodeById(id);
}

app.registerExtension({
  name: "QuantCore.Report",
  beforeRegisterNodeDef(nodeType, nodeData) {
    if (!isOurs(nodeData.name)) return;
    after(nodeType.prototype, "onExecuted", function (output) {
      show(this, output);
    });
  },
  // After a tab switch or an undo the nodes are new objects, and this brings their outputs back.
  onNodeOutputsUpdated(outputs) {
    for (const [key, output] of Object.entries(outputs)) {
      const node = locate(key);
      if (isOurs(node?.comfyClass)) show(node, output);
    }
  },
});
