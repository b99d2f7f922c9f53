// Shows each method's size and speed on this machine: in the list of methods, and in a box below the chosen one.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { make } from "./panel/dom.js";
import { addDisplay, after, isOurs, onMethodChange } from "./panel/widget.js";

const HEIGHT = 62;
const STATES = { fast: "Fast here", emulated: "Saves memory only", unavailable: "Cannot run here" };
// By size and speed alone, these would look like the best choices.
const CAUTIONS = {
  comfy_kitchen_int3_w3a8: "calibrate it",
  comfy_kitchen_int4_w4a4: "low quality",
  low_rank: "only for timestep layers",
};
const KEEP = "The layers are left in float, at full size and quality.";

const refreshers = new WeakMap();
let known = {};
let asked;

function ask() {
  asked ??= api.fetchApi("/quant_core/methods")
    .then((response) => response.json())
    .then((answer) => (known = answer))
    .catch(() => (asked = undefined)); // The nodes work without the labels. The next new node asks again.
  return asked;
}

/** Text encoders are always multiplied in float, so no method makes them faster. */
function stateOf({ state }, isForText) {
  return isForText && state !== "unavailable" ? "emulated" : state;
}

/** Only the label changes. Workflows and prompts hold the method's id, which the label always contains. */
function label(name, isForText) {
  const method = known[name];
  if (!method) return name === "keep" ? "keep: leave in float" : name;
  const size = method.bits === 8 ? "half the size" : `${Math.round(100 * method.bits / 16)}% of the size`;
  const words = [size, STATES[stateOf(method, isForText)]?.toLowerCase(), CAUTIONS[name]].filter(Boolean).join(", ");
  return method.is_recommended ? `★ ${method.format_name}: ${words} (${name})` : `${name}: ${words}`;
}

function describe(name, isForText) {
  const method = known[name];
  if (!method) return make("p", { class: "qc-method" }, name === "keep" && KEEP);
  const state = stateOf(method, isForText);
  const advice = isForText && state !== "unavailable" ? "Text encoders are always multiplied in float." : method.advice;
  const summary = `${Number(method.bits.toFixed(2))} bits per weight${method.summary && ": "}${method.summary}.`;
  return make(
    "p",
    { class: "qc-method", "data-state": state, title: `${name}\n${summary}\n${advice}` },
    STATES[state] && make("b", {}, `${STATES[state]}. `),
    `${advice} `,
    state !== "unavailable" && make("span", {}, summary),
  );
}

app.registerExtension({
  name: "QuantCore.Methods",
  beforeRegisterNodeDef(nodeType, nodeData) {
    if (nodeData.name !== "QuantCoreCheckMachine") return;
    after(nodeType.prototype, "onExecuted", () => {
      asked = undefined;
      ask().then(() => app.graph.nodes.forEach((node) => refreshers.get(node)?.()));
    });
  },
  nodeCreated(node) {
    const method = isOurs(node.comfyClass) && node.widgets?.find((widget) => widget.name === "method");
    if (!method) return;
    const isForText = node.outputs.some((output) => output.type === "CLIP");
    method.options.getOptionLabel = (name) => label(name, isForText);
    const element = addDisplay(node, "quant_core_method", { getMinHeight: () => HEIGHT, getMaxHeight: () => HEIGHT });
    element.style.minHeight = `${HEIGHT - 12}px`;
    node.setSize([Math.max(node.size[0], 480), node.computeSize()[1]]);
    const refresh = () => element.replaceChildren(describe(method.value, isForText));
    refreshers.set(node, refresh);
    onMethodChange(node, refresh);
    ask().then(refresh);
  },
});
