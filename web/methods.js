// Says what a method is and how it runs on this machine: in the list of methods, and below the chosen one.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import { make } from "./panel/dom.js";
import { addDisplay, after, isOurs, onMethodChange } from "./panel/widget.js";

const HEIGHT = 62;
const STATES = { fast: "Fast here", emulated: "Emulated here", unavailable: "Unavailable here" };
const KEEP = "The layers stay in float: full size, and no loss.";

const refreshers = new WeakMap();
let known = {};
let asked;

function ask() {
  asked ??= api.fetchApi("/quant_core/methods")
    .then((response) => response.json())
    .then((answer) => (known = answer))
    .catch(() => (asked = undefined)); // The nodes work without it, and the next one asks again.
  return asked;
}

function bitsOf({ bits }) {
  return `${Number(bits.toFixed(2))} bits`;
}

function label(name) {
  const method = known[name];
  return method
    ? `${name} (${[bitsOf(method), STATES[method.state] && method.state].filter(Boolean).join(", ")})`
    : name;
}

function describe(name, isForText) {
  const method = known[name];
  if (!method) return make("p", { class: "qc-method" }, name === "keep" && KEEP);
  const inFloat = isForText && method.state !== "unavailable";
  const state = inFloat ? "emulated" : method.state;
  const advice = inFloat ? "It saves memory, but not time: text encoders are multiplied in float." : method.advice;
  const summary = `${bitsOf(method)} a weight${method.summary && ": "}${method.summary}.`;
  return make(
    "p",
    { class: "qc-method", "data-state": state, title: `${summary}\n${advice}` },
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
    if (!isForText) method.options.getOptionLabel = label;
    const element = addDisplay(node, "quant_core_method", { getMinHeight: () => HEIGHT, getMaxHeight: () => HEIGHT });
    element.style.minHeight = `${HEIGHT - 12}px`;
    node.setSize([Math.max(node.size[0], 480), node.computeSize()[1]]);
    const refresh = () => element.replaceChildren(describe(method.value, isForText));
    refreshers.set(node, refresh);
    onMethodChange(node, refresh);
    ask().then(refresh);
  },
});
