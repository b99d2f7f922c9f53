// Helpers that the extensions share: hooks into a node, and a widget that only displays something.
import { make } from "./dom.js";

document.head.append(make("link", { rel: "stylesheet", href: new URL("./panel.css", import.meta.url).href }));

export function isOurs(nodeId) {
  return Boolean(nodeId?.startsWith("QuantCore"));
}

/** Runs the action after whatever the hook already does. */
export function after(owner, hook, action) {
  const before = owner[hook];
  owner[hook] = function (...values) {
    const result = before?.apply(this, values);
    action.apply(this, values);
    return result;
  };
}

/** A new method, chosen by the user or loaded with a workflow, also brings new widgets for its options. */
export function onMethodChange(node, action) {
  const method = node.widgets?.find((widget) => widget.name === "method");
  if (method) after(method, "callback", action);
  after(node, "onConfigure", action);
}

/** Adds a display-only widget. It must come after the real widgets, whose values a workflow stores by position. */
export function addDisplay(node, name, options) {
  const element = make("div", { class: "quant-core", "data-display": name });
  // Both flags: one keeps it out of prompts, the other out of saved workflows.
  const widget = node.addDOMWidget(name, name, element, { serialize: false, hideInPanel: true, margin: 6, ...options });
  widget.serialize = false;
  return element;
}
