// The two ways to colour a map. Each gives a layer's colour, and a legend.
import { make } from "./dom.js";

// Okabe and Ito's colours, which stay apart for colour-blind eyes, on light and on dark.
const PALETTE = ["#56b4e9", "#e69f00", "#009e73", "#cc79a7", "#f0e442", "#0072b2", "#d55e00"];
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

export function byMethod(layers) {
  const methods = counted(layers.map((layer) => layer.method).filter(Boolean));
  const colours = new Map(methods.map(([name], rank) => [name, PALETTE[rank] ?? `hsl(${rank * 47} 45% 60%)`]));
  return {
    colour: (layer) => colours.get(layer.method) ?? FLOAT,
    legend: [...methods.map(([name, count]) => entry(colours.get(name), `${count} ${name}`)), floatEntry(layers)],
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
