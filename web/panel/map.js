// Draws the map: a column for each block, a row for each kind of layer, and the details of the layer under the pointer.
import { copyButton, make } from "./dom.js";

const ROW_HEIGHT = 13;
const MOST_NUMBERS = 16;
const MOVES = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };

export class LayerMap {
  /** For each layer, by its index in the report: its cell, and its kind and block if it has them. */
  #places = [];
  /** The layers' indices as they are drawn, with null for a gap. */
  #rows = [];
  #layers;
  #chosen;

  constructor({ layers, grids, others }) {
    this.#layers = layers;
    this.details = make("div", { class: "qc-details", "aria-live": "polite" });
    this.element = make(
      "div",
      {
        class: "qc-map",
        tabindex: 0,
        role: "group",
        "aria-label": "Layers. The arrow keys move between them.",
        onpointerover: (event) => this.#describe(this.#indexAt(event) ?? this.#chosen),
        onpointerleave: () => this.#describe(this.#chosen),
        onclick: (event) => this.#choose(this.#indexAt(event)),
        onkeydown: (event) => this.#move(event),
      },
      ...grids.map((grid) => this.#grid(grid)),
      others.length > 0 && this.#others(others),
    );
    this.height = ROW_HEIGHT * (this.#rows.length + 2.6 * grids.length + 1.6);
    const errors = layers.map((layer) => layer.error ?? -1);
    this.#choose(errors.indexOf(Math.max(...errors)));
  }

  paint(colour) {
    this.#layers.forEach((layer, index) => (this.#places[index].cell.style.background = colour(layer)));
  }

  /** Dims the layers whose name, method and reason all lack the text. */
  filter(text) {
    const wanted = text.trim().toLowerCase();
    this.#layers.forEach((layer, index) => {
      const found = `${layer.name} ${layer.outcome}`.toLowerCase().includes(wanted);
      this.#places[index].cell.classList.toggle("qc-dimmed", !found);
    });
  }

  #cell(index, kind, block) {
    if (index === null) return make("span");
    const cell = make("i", { "data-layer": index });
    this.#places[index] = { cell, kind, block, row: this.#rows.length - 1 };
    return cell;
  }

  #grid({ name, blocks, kinds }) {
    const cells = kinds.flatMap((kind) => {
      this.#rows.push(kind.layers);
      const label = make("span", { class: "qc-kind", title: kind.name }, kind.name);
      return [label, ...kind.layers.map((index, column) => this.#cell(index, kind, blocks[column]))];
    });
    const every = [1, 2, 5, 10, 20, 50].find((step) => blocks.length / step <= MOST_NUMBERS) ?? 100;
    const numbers = blocks.map(({ name }, column) => {
      return make("span", { class: "qc-number", title: name }, column % every === 0 && name.match(/\d+/)[0]);
    });
    const count = blocks.length === 1 ? "1 block" : `${blocks.length} blocks`;
    return make(
      "section",
      {},
      make("h4", {}, `${name}: ${count}`),
      make("div", { class: "qc-grid", style: `--blocks: ${blocks.length}` }, make("span"), ...numbers, ...cells),
    );
  }

  #others(indices) {
    this.#rows.push(indices);
    const cells = make("div", { class: "qc-others" }, ...indices.map((index) => this.#cell(index)));
    return make("section", {}, make("h4", {}, "Outside the blocks"), cells);
  }

  #indexAt(event) {
    const index = event.target.dataset?.layer;
    return index === undefined ? undefined : Number(index);
  }

  #choose(index) {
    if (!this.#places[index]) return;
    this.#places[this.#chosen]?.cell.classList.remove("qc-chosen");
    this.#places[index].cell.classList.add("qc-chosen");
    this.#chosen = index;
    this.#describe(index);
  }

  #move(event) {
    if (!MOVES[event.key]) return;
    event.preventDefault();
    event.stopPropagation();
    const [down, right] = MOVES[event.key];
    let { row } = this.#places[this.#chosen];
    let column = this.#rows[row].indexOf(this.#chosen);
    let index;
    do {
      [row, column] = [row + down, column + right];
      const cells = this.#rows[row] ?? [];
      index = cells[down ? Math.min(column, cells.length - 1) : column];
    } while (index === null);
    this.#choose(index);
    this.#reveal(this.#places[this.#chosen].cell);
  }

  /** scrollIntoView would also scroll ComfyUI's own containers. */
  #reveal(cell) {
    const map = this.element;
    const within = (now, start, size, room) => Math.min(start, Math.max(now, start + size - room));
    map.scrollTop = within(map.scrollTop, cell.offsetTop, cell.offsetHeight, map.clientHeight);
    map.scrollLeft = within(map.scrollLeft, cell.offsetLeft, cell.offsetWidth, map.clientWidth);
  }

  #describe(index) {
    const [layer, { kind, block }] = [this.#layers[index], this.#places[index]];
    const buttons = index !== this.#chosen ? ["Click it to copy its name for a rule."] : [
      copyButton("Copy name", layer.rule),
      kind && copyButton("Copy row", kind.rule),
      block && copyButton("Copy block", block.rule),
    ];
    this.details.replaceChildren(
      make("strong", { title: layer.name }, layer.name),
      make("p", { title: layer.outcome }, layer.outcome),
      make("div", { class: "qc-bar" }, make("span", { class: "qc-fill" }, layer.size), ...buttons),
    );
  }
}
