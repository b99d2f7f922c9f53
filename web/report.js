// Shows a node's report on the node. ComfyUI draws text output only for its own nodes.
import { app } from "../../scripts/app.js";

const REPORTING = /^QuantCore(Quantize|Load|Save)/;

function show(node, output) {
  if (!output?.text) return;
  if (!node.quantCoreReport) {
    const element = document.createElement("textarea");
    element.readOnly = true;
    element.wrap = "off";
    element.className = "comfy-multiline-input";
    element.setAttribute("aria-label", "Report");
    element.style.cssText = "min-height: 140px; width: 100%; font-family: monospace";
    // Both flags: one keeps the report out of prompts, the other out of saved workflows.
    const widget = node.addDOMWidget("report", "quant_core_report", element, {
      serialize: false,
      getMinHeight: () => 160,
    });
    widget.serialize = false;
    node.quantCoreReport = element;
    node.setSize([Math.max(node.size[0], 460), Math.max(node.size[1], node.computeSize()[1])]);
  }
  node.quantCoreReport.value = output.text.join("\n");
}

app.registerExtension({
  name: "QuantCore.Report",
  beforeRegisterNodeDef(nodeType, nodeData) {
    if (!REPORTING.test(nodeData.name)) return;
    const onExecuted = nodeType.prototype.onExecuted;
    nodeType.prototype.onExecuted = function (output) {
      onExecuted?.apply(this, arguments);
      show(this, output);
    };
  },
  onNodeOutputsUpdated(outputs) {
    for (const [id, output] of Object.entries(outputs)) {
      const node = app.graph.getNodeById(id);
      if (node && REPORTING.test(node.comfyClass)) show(node, output);
    }
  },
});
