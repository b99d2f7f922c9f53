// Lets filename_prefix name another node's value, as in %Quantize Model.method%. ComfyUI does so only for its own nodes.
import { app } from "../../scripts/app.js";
import { isOurs } from "./panel/widget.js";

app.registerExtension({
  name: "QuantCore.Prefix",
  nodeCreated(node) {
    const prefix = isOurs(node.comfyClass) && node.widgets?.find((widget) => widget.name === "filename_prefix");
    const replace = globalThis.comfyAPI?.utils?.applyTextReplacements;
    // Dates are left to the server, so that a run with no other change saves no second copy.
    const filled = (part) => (part.startsWith("%date:") ? part : replace(app, part));
    if (prefix && replace) prefix.serializeValue = () => prefix.value.replace(/%[^%]+%/g, filled);
  },
});
