// Puts a panel on each of the pack's nodes that reports something. ComfyUI draws text output only for its own nodes.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { drawPanel, drawState } from "./panel/panel.js";
import {
  gaveOutputIn,
  hasChangedSince,
  isOutdated,
  keyOf,
  noteOutput,
  ourNodes,
  runs,
  wasIn,
  whenNoted,
} from "./panel/runs.js";
import { addDisplay, after, isOurs } from "./panel/widget.js";

const WIDTH = 480;
const CHANGED = "This report is out of date: the settings have changed. Run again to update it.";
const UNFINISHED = "This report is out of date: the last run stopped before this node finished.";
const panels = new WeakMap();

function panelOf(node) {
  if (!panels.has(node)) {
    const panel = { ownHeight: node.heightBeforeRun ?? node.size[1], height: 0, content: "" };
    panel.element = addDisplay(node, "quant_core_report", { getMinHeight: () => panel.height + 12 });
    panel.reportHeight = drawPanel(panel.element);
    panels.set(node, panel);
  }
  return panels.get(node);
}

/** ComfyUI leaves a sampler's last preview on its node. Ours are from calibrating or measuring, and are no result. */
function removePreview(node) {
  if (!app.nodePreviewImages?.[keyOf(node)] && !node.preview) return;
  // The Vue renderer watches a store that has no public interface. Without the store, its preview merely stays.
  app.extensionManager._p?._s?.get("nodeOutput")?.revokePreviewsByLocatorId?.(keyOf(node));
  delete app.nodePreviewImages[keyOf(node)];
  node.preview = node.imgs = undefined;
  const picture = node.widgets.find(({ name }) => name === "$$canvas-image-preview");
  if (picture) node.removeWidget(picture);
  node.setSize([node.size[0], Math.max(node.heightBeforeRun ?? 0, node.computeSize()[1])]);
  node.setDirtyCanvas(true, true);
}

function refresh(node, panel) {
  if (!panel.stage) removePreview(node);
  const { failure, content } = panel;
  const error = failure && !hasChangedSince(failure.run, node) ? failure.error : "";
  const old = content && (isOutdated(node, content) ? CHANGED : failure && UNFINISHED);
  const height = panel.reportHeight +
    drawState(panel.element, panel.stage || error || old || "", Boolean(error) && !panel.stage);
  if (height === panel.height) return;
  panel.height = height;
  panel.element.style.minHeight = `${height}px`; // The Vue renderer sizes a node by its content.
  node.setSize([Math.max(node.size[0], WIDTH), Math.max(node.size[1], node.computeSize()[1])]);
  node.setDirtyCanvas(true, true);
}

/** ComfyUI's own label for a stage gets no room beside a report, so the panel shows the stage in its place. */
function showStage(node, text) {
  const label = node.widgets?.find(({ name }) => name === "$$node-text-preview");
  if (label) node.removeWidget(label);
  if (!text && !panels.has(node)) return;
  panelOf(node).stage = text;
  refresh(node, panelOf(node));
}

function show(node, output, isNew) {
  if (!output?.text && !output?.files) return;
  const [panel, content] = [panelOf(node), JSON.stringify(output)];
  if (isNew) {
    showStage(node, "");
    noteOutput(node, content);
    panel.failure = undefined;
  }
  // ComfyUI sends a cached node's output again with every run. Drawing it again would lose the user's selection.
  if (content !== panel.content) [panel.content, panel.reportHeight] = [content, drawPanel(panel.element, output)];
  refresh(node, panel);
}

/** A run has stopped early. Newer interfaces hide an error's text behind a button, so ours goes on its node. */
function stopped(run, causes) {
  for (const node of ourNodes().filter((node) => wasIn(run, node))) {
    const isOwn = ({ id, type }) => node.comfyClass === type && String(id).split(":").at(-1) === String(node.id);
    const error = causes.find(isOwn)?.message?.trim();
    if (error) panelOf(node).failure = { run, error };
    else if (panels.has(node) && !gaveOutputIn(run, node, panels.get(node).content)) panels.get(node).failure = { run };
  }
}

function ended({ prompt_id: run, node_id: id, node_type: type, exception_message: message }, hasSucceeded) {
  for (const node of ourNodes().filter((node) => panels.has(node) && wasIn(run, node))) {
    if (panels.get(node).failure?.run !== run) panels.get(node).failure = undefined;
  }
  if (!hasSucceeded) stopped(run, [{ id, type, message }]);
  tick();
}

function refusal({ type, message, details, extra_info: input }) {
  if (type !== "value_not_in_list") return `${message}: ${details}`;
  return `${input.input_name}: ${input.received_value} is not in the list. Press R to refresh it, and choose again.`;
}

function refused({ detail: { run, errors } }) {
  const cause = ([id, node]) => ({ id, type: node.class_type, message: refusal(node.errors[0]) });
  stopped(run, Object.entries(errors).map(cause));
}

function tick() {
  for (const node of ourNodes()) if (panels.has(node)) refresh(node, panels.get(node));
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
      show(this, output, true);
    });
    // The panel is not saved, so neither is the height that it added.
    after(nodeType.prototype, "onSerialize", function (saved) {
      const height = panels.get(this)?.ownHeight;
      if (height) saved.size = [saved.size[0], Math.min(saved.size[1], height)];
    });
  },
  setup() {
    api.addEventListener("execution_start", () => ourNodes().forEach((node) => (node.heightBeforeRun = node.size[1])));
    for (const ending of ["execution_success", "execution_error", "execution_interrupted"]) {
      api.addEventListener(ending, ({ detail }) => {
        ourNodes().forEach((node) => showStage(node, ""));
        whenNoted(() => ended(detail, ending === "execution_success"));
      });
    }
    api.addEventListener("progress_text", ({ detail: { nodeId, text } }) => {
      const node = ourNodes().find(({ id }) => String(id) === String(nodeId).split(":").at(-1));
      if (node) queueMicrotask(() => showStage(node, text)); // After ComfyUI has added its label.
    });
    runs.addEventListener("refused", refused);
    setInterval(tick, 400); // Polled, because some changes to the nodes that feed ours send no event.
  },
  // After a tab switch or an undo the nodes are new objects, and this brings their outputs back.
  onNodeOutputsUpdated(outputs) {
    for (const [key, output] of Object.entries(outputs)) {
      const node = locate(key);
      if (isOurs(node?.comfyClass)) show(node, output);
    }
  },
});
