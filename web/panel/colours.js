// Colours the map by method or by error. Each scheme gives a layer's colour and a legend.
import { make } from "./dom.js";

// The usual formats get Okabe and Ito's colours, which colour-blind people can tell apart, on light and on dark.
// A layer has its method's id, or its format's name if it comes from another program's file.
const COLOURS = new Map([
  ["#56b4e9", "comfy_kitchen_int8_w8a8", "int8"],
  ["#0072b2", "comfy_kitchen_int6_w6a8", "W6A8"],
  ["#009e73", "comfy_kitchen_int5_w5a8", "W5A8"],
  ["#e69f00", "comfy_kitchen_int4_w4a8", "W4A8"],
  ["#d55e00", "comfy_kitchen_int3_w3a8", "W3A8"],
  ["#cc79a7", "fouroversix_nvfp4", "nvfp4"],
  ["#f0e442", "comfy_kitchen_fp8_w8a8", "fp8"],
].flatMap(([colour, ...names]) => names.map((name) => [name, colour])));
const GOLDEN_ANGLE = 137.5;
const FLOAT = "var(--qc-float)";

function counted(labels) {
  const counts = new Map();
  for (const label of labels) counts.set(label, (counts.get(label) ?? 0) + 1);
  return [...counts].sort((a, b) => b[1] - a[1]);
}

function entry(colour, text, title = "") {
  return make("span", { title }, make("i", { style: `background: ${colour}` }), text);
}

function floatEntry(layers) {
  const notes = layers.filter((layer) => !layer.method).map((layer) => layer.note || "stored in float");
  const reasons = counted(notes).map(([note, count]) => `${count}: ${note}`);
  return notes.length > 0 && entry(FLOAT, `${notes.length} in float`, reasons.join("\n"));
}

/** The colour depends only on the name, so it is the same in every report. */
function methodColour(name) {
  // The golden angle puts names that differ in one digit, such as Q4_K and Q5_K, far apart on the colour wheel.
  const sum = [...name].reduce((total, character) => total + character.codePointAt(0), 0);
  return COLOURS.get(name) ?? `hsl(${(sum * GOLDEN_ANGLE) % 360} 45% ${50 + 10 * (name.length % 3)}%)`;
}

export function byMethod(layers) {
  const methods = counted(layers.map((layer) => layer.method).filter(Boolean));
  return {
    colour: (layer) => (layer.method ? methodColour(layer.method) : FLOAT),
    legend: [...methods.map(([name, count]) => entry(methodColour(name), `${count} ${name}`)), floatEntry(layers)],
  };
}

function heat(share) {
  return `hsl(${50 - 55 * share} ${90 - 10 * share}% ${78 - 36 * share}%)`;
}

export function byError(layers) {
  const errors = layers.map((layer) => layer.error).filter((error) => error !== null);
  const [least, most] = [Math.min(...errors), Math.max(...errors)];
  // The scale spans at least a fifth of the worst error, so that layers that are alike also look alike.
  const span = Math.max(most - least, most / 5) || 1;
  const colourOf = (error) => heat((error - least) / span);
  const percent = (error) => `${(100 * error).toFixed(2)}%`;
  const ramp = `background: linear-gradient(90deg, ${colourOf(least)}, ${colourOf(most)}); width: 70px; margin: 0 4px`;
  return {
    colour: (layer) => (layer.error !== null ? colourOf(layer.error) : layer.method ? "var(--qc-line)" : FLOAT),
    legend: [make("span", {}, percent(least), make("i", { style: ramp }), percent(most)), floatEntry(layers)],
  };
}
