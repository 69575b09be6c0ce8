import { element } from "./dom.js";

const PAGE_ROWS = 200;
const REDRAW_MILLISECONDS = 200;
const FAILED = 0; // the rank of a row that failed, as in views/sweep_rows.py
const collator = new Intl.Collator("en", { numeric: true });

/** @typedef {import("./protocol.js").SweepCell} SweepCell */
/** @typedef {import("./protocol.js").SweepRow} SweepRow */

/**
 * The rows that have ended, sortable and filterable, with failures first until another order is chosen.
 * A row's first cell is its number, and its last two are its result and why.
 */
export class SweepTable {
  /** @type {Map<string, SweepRow & {node?: HTMLElement}>} */
  #rows = new Map();
  /** @type {Record<number, string>} The whole texts of the cells that open. */
  #texts = {};
  #resultColumn;
  #column;
  #direction = 1;
  #limit = PAGE_ROWS;
  #timer = 0;
  #headers;
  #body = element("tbody");
  #failuresOnly = element("input", { type: "checkbox" });
  #count = element("span");
  #more = element("button", { type: "button", class: "mlxn-button" }, "Show more");

  /** @param {string[]} columns */
  constructor(columns) {
    this.#column = this.#resultColumn = columns.length - 2;
    this.#headers = columns.map((name, column) => {
      const button = element("button", { type: "button" }, name);
      button.onclick = () => this.#sortBy(column);
      return element("th", { scope: "col", class: widthClass(name) }, button);
    });
    this.#failuresOnly.onchange = () => this.#draw();
    this.#more.onclick = () => {
      this.#limit += PAGE_ROWS;
      this.#draw();
    };
    const table = element("table", {}, element("thead", {}, element("tr", {}, ...this.#headers)), this.#body);
    const filter = element("label", {}, this.#failuresOnly, " Failures only");
    this.root = element(
      "div",
      { class: "mlxn-table mlxn-unexplained" },
      element("div", { class: "mlxn-scroll", tabindex: "0", role: "region", "aria-label": "Rows" }, table),
      element("div", { class: "mlxn-controls" }, filter, this.#count, this.#more),
    );
    this.#draw();
  }

  /**
   * @param {SweepRow[]} rows
   * @param {Record<number, string>} texts
   */
  add(rows, texts) {
    Object.assign(this.#texts, texts);
    for (const row of rows) {
      const number = preview(row.cells[0]);
      if (!this.#rows.has(number)) this.#rows.set(number, { ...row });
      if (row.cells.at(-1)) this.root.classList.remove("mlxn-unexplained");
    }
    this.#timer ||= setTimeout(() => this.#draw(), REDRAW_MILLISECONDS);
  }

  /** @param {number} column */
  #sortBy(column) {
    this.#direction = column === this.#column ? -this.#direction : 1;
    this.#column = column;
    this.#draw();
  }

  #draw() {
    clearTimeout(this.#timer);
    this.#timer = 0;
    const order = this.#direction > 0 ? "ascending" : "descending";
    this.#headers.forEach((header, at) => header.setAttribute("aria-sort", at === this.#column ? order : "none"));
    const rows = [...this.#rows.values()]
      .filter(({ rank }) => !this.#failuresOnly.checked || rank === FAILED)
      .sort((a, b) => this.#direction * this.#order(a, b) || Number(a.cells[0]) - Number(b.cells[0]));
    const shown = rows.slice(0, this.#limit).map((row) => (row.node ??= this.#drawRow(row)));
    // Rows that are in place stay untouched, and keep any selection.
    shown.forEach((node, at) => {
      if (this.#body.children[at] !== node) this.#body.insertBefore(node, this.#body.children[at] ?? null);
    });
    while (this.#body.children.length > shown.length) this.#body.lastChild?.remove();
    this.#count.textContent = `Showing ${shown.length} of ${this.#rows.size}`;
    this.#more.hidden = shown.length === rows.length;
  }

  /**
   * @param {SweepRow} a
   * @param {SweepRow} b
   */
  #order(a, b) {
    if (this.#column === this.#resultColumn) return a.rank - b.rank;
    return compare(preview(a.cells[this.#column]), preview(b.cells[this.#column]));
  }

  /** @param {SweepRow} row */
  #drawRow({ rank, cells }) {
    return element("tr", rank === FAILED ? { class: "mlxn-failure" } : {}, ...cells.map((cell) => this.#drawCell(cell)));
  }

  /** @param {SweepCell} cell */
  #drawCell(cell) {
    if (typeof cell === "string") return element("td", { class: widthClass(cell) }, cell);
    if (typeof cell[1] !== "number") {
      return element("td", {}, ...cell[1].map((src) => element("img", { src, alt: cell[0], title: cell[0] })));
    }
    const [start, whole] = [cell[0], this.#texts[cell[1]]];
    const details = element("details", { class: "mlxn-cell" }, element("summary", {}, start), element("div", {}, whole));
    return element("td", { class: `mlxn-wide ${widthClass(whole)}` }, details);
  }
}

/** @param {SweepCell} cell */
function preview(cell) {
  return typeof cell === "string" ? cell : cell[0];
}

/**
 * Only a text with a very long word, such as a URL, may break within words, or narrow columns would too.
 *
 * @param {string} text
 */
function widthClass(text) {
  return /\S{25}/.test(text) ? "mlxn-wide mlxn-breakable" : text.length > 40 ? "mlxn-wide" : "";
}

/**
 * @param {string} a
 * @param {string} b
 */
function compare(a, b) {
  const difference = a && b ? Number(a) - Number(b) : NaN;
  return Number.isNaN(difference) ? collator.compare(a, b) : difference;
}
