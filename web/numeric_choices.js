// Makes lists of numbers, such as group_size, work in both node renderers.
// The Vue renderer takes every list for a list of strings: it marks a number as invalid, and sends the chosen one as a
// string, which the server refuses. So such a widget holds strings, and they are numbers again when saved or sent.
import { app } from "../../scripts/app.js";
import { after, isOurs, onMethodChange } from "./panel/widget.js";

const numeric = new WeakSet();

function holdStrings(node) {
  for (const widget of node.widgets ?? []) {
    const values = widget.options?.values;
    if (Array.isArray(values) && values.length && values.every((value) => typeof value === "number")) {
      numeric.add(widget.options);
      widget.options.values = values.map(String);
      widget.serializeValue = () => Number(widget.value);
      after(widget, "callback", () => (widget.value = String(widget.value)));
    }
    if (numeric.has(widget.options)) widget.value = String(widget.value);
  }
}

app.registerExtension({
  name: "QuantCore.NumericChoices",
  nodeCreated(node) {
    if (!isOurs(node.comfyClass)) return;
    holdStrings(node);
    onMethodChange(node, () => holdStrings(node));
    after(node, "onSerialize", (saved) => {
      node.widgets?.forEach((widget, index) => {
        if (numeric.has(widget.options)) saved.widgets_values[index] = Number(widget.value);
      });
    });
  },
});
