// Draws Compare Models' slider: the reference's picture left of a movable line, and the model's right of it.
import { api } from "../../../scripts/api.js";
import { make } from "./dom.js";

const WIDTH = 450;
const TALLEST = 450;
const BAR_HEIGHT = 27;
const BUTTONS_IN_A_ROW = 6;

/** The address at which ComfyUI serves a file of its output or temp folder. */
export function addressOf({ filename, subfolder, type }) {
  return api.apiURL(`/view?${new URLSearchParams({ filename, subfolder, type })}`);
}

export function sliderParts(pairs) {
  const [reference, model] = ["reference", "model"].map((name) => make("img", { alt: `The ${name}'s picture` }));
  // The real control lies unseen over the pictures, so that dragging, touch and the arrow keys are the browser's own.
  const range = make("input", {
    type: "range",
    value: 50,
    "aria-label": "How much of the reference's picture shows",
    oninput: () => frame.style.setProperty("--split", `${range.value}%`),
  });
  const labels = ["Reference", "Model"].map((text) => make("span", {}, text));
  const { aspect } = pairs[0].reference;
  const frame = make("div", { style: `--aspect: ${aspect}` }, model, reference, make("i"), ...labels, range);
  const tabs = pairs.map(({ label }, index) => make("button", { type: "button", onclick: () => open(index) }, label));

  function open(chosen) {
    tabs.forEach((tab, index) => tab.setAttribute("aria-pressed", index === chosen));
    reference.src = addressOf(pairs[chosen].reference);
    model.src = addressOf(pairs[chosen].model);
  }

  open(0);
  const height = Math.min(WIDTH / aspect, TALLEST);
  const slider = make("div", { class: "qc-slider", style: `flex-basis: ${height}px` }, frame);
  if (pairs.length === 1) return { parts: [slider], height: height + 6 };
  return {
    parts: [make("div", { class: "qc-bar qc-seeds" }, ...tabs), slider],
    height: height + 6 + BAR_HEIGHT * Math.ceil(pairs.length / BUTTONS_IN_A_ROW),
  };
}
