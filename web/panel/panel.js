// A node's report: the figures, the map and the text, or just its text and its files.
import { api } from "../../../scripts/api.js";
import { byError, byMethod } from "./colours.js";
import { copyButton, make } from "./dom.js";
import { LayerMap } from "./map.js";

const LINE_HEIGHT = 15;
const LINE_LENGTH = 75;
const TALLEST_MAP = 280;
const TALLEST_TEXT = 360;

function heightOf(lines) {
  return LINE_HEIGHT * lines.reduce((sum, line) => sum + Math.max(1, Math.ceil(line.length / LINE_LENGTH)), 0);
}

function tile({ title, value, detail, meaning }) {
  return make("div", { title: meaning }, make("small", {}, title), make("b", {}, value), make("small", {}, detail));
}

function textView(text, wraps) {
  return make("pre", { class: wraps ? "qc-text qc-wraps" : "qc-text", tabindex: 0, "aria-label": "Report" }, text);
}

function downloadLink({ filename, subfolder, type }) {
  const href = api.apiURL(`/view?${new URLSearchParams({ filename, subfolder, type })}`);
  return make("a", { href, download: filename, title: filename }, `Download ${filename}`);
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
  const [plain, copy] = [textView(text, false), copyButton("Copy report", text, "The whole text")];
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

function reportParts(report, text) {
  const tiles = make("div", { class: "qc-tiles" }, ...report.tiles.map(tile));
  if (!report.layers?.length) {
    const { parts, height } = textParts(text, []);
    return { parts: [tiles, ...parts], height: 65 + height };
  }
  const notes = [
    ...report.warnings.map((warning) => make("li", { class: "qc-warning" }, `Warning: ${warning}`)),
    ...report.facts.map((fact) => make("li", {}, fact)),
  ];
  const notesHeight = Math.min(heightOf(notes.map((note) => note.textContent)), 8 * LINE_HEIGHT);
  const { parts, height } = mapViews(report, text);
  const headline = report.headline ?? [];
  return {
    parts: [
      ...headline.map((line) => make("p", { class: "qc-headline" }, line)),
      tiles,
      make("ul", { class: "qc-notes" }, ...notes),
      ...parts,
    ],
    height: 75 + heightOf(headline) + 8 * headline.length + notesHeight + height,
  };
}

function textParts(text, files) {
  // Sentences wrap. A table, known by its runs of spaces, keeps its columns.
  const [lines, wraps] = [text.split("\n"), !/\S {2,}\S/.test(text)];
  const height = wraps ? heightOf(lines) : LINE_HEIGHT * (lines.length + 1);
  return {
    parts: [textView(text, wraps), ...files.map(downloadLink)],
    height: 25 + Math.min(height, TALLEST_TEXT) + 30 * files.length,
  };
}

/** Fills the element from a node's output, and returns the least height that it needs on the node. */
export function drawPanel(element, output) {
  const [text, report] = [(output.text ?? []).join("\n"), output.quant_core_report?.at(-1)];
  const { parts, height } = report ? reportParts(JSON.parse(report), text) : textParts(text, output.files ?? []);
  // The Vue renderer sizes a node by its content, and lets an element keep the wheel only while it has the focus.
  element.style.minHeight = `${height}px`;
  element.replaceChildren(make("div", { class: "qc-panel", "data-capture-wheel": true, tabindex: -1 }, ...parts));
  return height + 12;
}
