// Draws a node's report: a summary with details and a map, a comparison with a slider, or plain text with files.
import { byError, byMethod } from "./colours.js";
import { copyButton, make } from "./dom.js";
import { LayerMap } from "./map.js";
import { addressOf, sliderParts } from "./slider.js";

const LINE_HEIGHT = 15;
const LINE_LENGTH = 75;
const FIXED_LINE_LENGTH = 60;
const TALLEST_MAP = 280;
const TALLEST_TEXT = 360;
const BELOW_SLIDER = 190;

function heightOf(lines, length = LINE_LENGTH) {
  return LINE_HEIGHT * lines.reduce((sum, line) => sum + Math.max(1, Math.ceil(line.length / length)), 0);
}

function tile({ title, value, detail, meaning }) {
  return make("div", { title: meaning }, make("small", {}, title), make("b", {}, value), make("small", {}, detail));
}

function textView(text, style = "") {
  return make("pre", { class: `qc-text ${style}`, tabindex: 0, "aria-label": "Report" }, text);
}

function downloadLink(file) {
  const { filename } = file;
  return make("a", { href: addressOf(file), download: filename, title: filename }, `Download ${filename}`);
}

function mapViews(report, text) {
  const map = new LayerMap(report);
  const legend = make("div", { class: "qc-legend" });
  const search = make("input", {
    type: "search",
    class: "qc-fill",
    placeholder: "Find a layer, method or reason",
    "aria-label": "Find a layer, method or reason",
    oninput: () => map.filter(search.value),
  });
  const [plain, copy] = [textView(text), copyButton("Copy report", text, "The whole text")];
  const hasErrors = report.layers.some((layer) => layer.error !== null);
  const views = Object.entries({ Method: byMethod, ...(hasErrors && { Error: byError }), Text: null });
  const tabs = views.map(([name], index) => make("button", { type: "button", onclick: () => open(index) }, name));

  function open(chosen) {
    const scheme = views[chosen][1]?.(report.layers);
    tabs.forEach((tab, index) => tab.setAttribute("aria-pressed", index === chosen));
    for (const part of [search, legend, map.element, map.details]) part.hidden = !scheme;
    plain.hidden = copy.hidden = Boolean(scheme);
    if (!scheme) return;
    map.paint(scheme.colour);
    legend.replaceChildren(...scheme.legend.filter(Boolean));
  }

  open(0);
  const bar = make("div", { class: "qc-bar" }, ...tabs, search, copy);
  return { parts: [bar, legend, map.element, plain, map.details], height: 140 + Math.min(map.height, TALLEST_MAP) };
}

function comparisonParts({ tiles, pairs }, text) {
  const [slider, { parts, height }] = [sliderParts(pairs), textParts(text, [])];
  return {
    parts: [make("div", { class: "qc-tiles" }, ...tiles.map(tile)), ...slider.parts, ...parts],
    height: 65 + slider.height + Math.min(height, BELOW_SLIDER),
  };
}

function summaryRow({ topic, verdict, explanation }) {
  return [make("dt", {}, topic), make("dd", {}, make("b", {}, verdict), ` ${explanation}`)];
}

function reportParts(report, text) {
  if (report.pairs) return comparisonParts(report, text);
  if (!report.layers.length) return textParts(text, []);
  const summary = make("dl", { class: "qc-summary" }, ...report.summary.flatMap(summaryRow));
  const notes = [
    ...report.remarks.map((remark) => make("li", {}, remark)),
    ...report.warnings.map((warning) => make("li", { class: "qc-warning" }, `Warning: ${warning}`)),
  ];
  const facts = make("ul", { class: "qc-facts" }, ...report.facts.map((fact) => make("li", {}, fact)));
  const { parts, height } = mapViews(report, text);
  const summaryHeight = heightOf(report.summary.map(({ verdict, explanation }) => `${verdict} ${explanation}`));
  const notesHeight = Math.min(heightOf(notes.map((note) => note.textContent)), 8 * LINE_HEIGHT);
  return {
    parts: [
      summary,
      notes.length > 0 && make("ul", { class: "qc-notes" }, ...notes),
      make("details", {}, make("summary", {}, "Details"), facts),
      ...parts,
    ],
    height: 65 + summaryHeight + notesHeight + height,
  };
}

function textParts(text, files) {
  // Text with runs of spaces is a table, and gets a fixed-width font.
  const [lines, wraps] = [text.split("\n"), !/\S {2,}\S/.test(text)];
  const height = heightOf(lines, wraps ? LINE_LENGTH : FIXED_LINE_LENGTH);
  return {
    parts: [textView(text, wraps ? "qc-wraps" : "qc-columns"), ...files.map(downloadLink)],
    height: 25 + Math.min(height, TALLEST_TEXT) + 30 * files.length,
  };
}

/** Fills the element from a node's output, if it has one, and returns the height that this takes. */
export function drawPanel(element, output) {
  const [text, report] = [(output?.text ?? []).join("\n"), output?.quant_core_report?.at(-1)];
  const drawn = report ? reportParts(JSON.parse(report), text) : output && textParts(text, output.files ?? []);
  const state = make("div", { class: "qc-state", hidden: "" });
  // The Vue renderer lets an element keep the wheel only while it has the focus.
  const attributes = { class: "qc-panel", "data-capture-wheel": true, tabindex: -1 };
  element.replaceChildren(make("div", attributes, state, ...(drawn?.parts ?? [])));
  return drawn?.height ?? 16;
}

/** Shows a status line above the report and dims the report. Empty text removes it. Returns its height. */
export function drawState(element, text, isError) {
  const state = element.querySelector(".qc-state");
  if (state.textContent !== text) state.textContent = text;
  state.hidden = !text;
  state.role = isError ? "alert" : "status";
  return text ? 14 + Math.min(heightOf(text.split("\n")), 7 * LINE_HEIGHT) : 0;
}
