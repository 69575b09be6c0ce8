import { element, find, parse } from "./dom.js";

const PAGE_ROWS = 200;
const REDRAW_MILLISECONDS = 200;
const FAILED = 0; // the rank of a row that failed, as in views/sweep_rows.py
const collator = new Intl.Collator("en", { numeric: true });

/** @typedef {{rank: number, node: HTMLElement, keys: string[]}} Row `keys` are what its cells are sorted by. */

/**
 * Adds sorting and a filter to the table that sweeps/results/table.py writes, with failures first at the start.
 * A row's first cell is its number, and its last two are its result and why.
 */
export class SweepTable {
  /** @type {Map<string, Row>} */
  #rows = new Map();
  /** @type {Record<string, string>} The whole texts of the cells that open. Each is sent once. */
  #texts = {};
  #resultColumn;
  #column;
  #direction = 1;
  #limit = PAGE_ROWS;
  #timer = 0;
  #headers;
  #body;
  #failuresOnly = element("input", { type: "checkbox" });
  #count = element("span");
  #more = element("button", { type: "button", class: "mlxn-button" }, "Show more");

  /** @param {HTMLElement} table The element around a table that has only its header. */
  constructor(table) {
    this.#body = find(table, "tbody");
    this.#headers = [...table.querySelectorAll("th")];
    this.#column = this.#resultColumn = this.#headers.length - 2;
    this.#headers.forEach((header, column) => {
      const button = element("button", { type: "button" }, ...header.childNodes);
      button.onclick = () => this.#sortBy(column);
      header.append(button);
    });
    this.#failuresOnly.onchange = () => this.#draw();
    this.#more.onclick = () => {
      this.#limit += PAGE_ROWS;
      this.#draw();
    };
    const filter = element("label", {}, this.#failuresOnly, " Failures only");
    const controls = element("div", { class: "mlxn-controls" }, filter, this.#count, this.#more);
    this.root = element("div", { class: "mlxn-table mlxn-unexplained" }, table, controls);
    this.#draw();
  }

  /**
   * @param {import("./protocol.js").SweepRow[]} rows
   * @param {Record<string, string>} texts
   */
  add(rows, texts) {
    Object.assign(this.#texts, texts);
    for (const { rank, html } of rows) {
      const node = find(parse(html), "tr");
      const keys = [...node.children].map(sortKey);
      if (!this.#rows.has(keys[0])) this.#rows.set(keys[0], { rank, node, keys });
      if (keys.at(-1)) this.root.classList.remove("mlxn-unexplained");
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
      .sort((a, b) => this.#direction * this.#order(a, b) || Number(a.keys[0]) - Number(b.keys[0]));
    const shown = rows.slice(0, this.#limit);
    // Rows that are in place stay untouched, and keep any selection.
    shown.forEach(({ node }, at) => {
      for (const box of node.querySelectorAll("[data-text]:empty")) {
        box.textContent = this.#texts[box.getAttribute("data-text") ?? ""];
      }
      if (this.#body.children[at] !== node) this.#body.insertBefore(node, this.#body.children[at] ?? null);
    });
    while (this.#body.children.length > shown.length) this.#body.lastElementChild?.remove();
    this.#count.textContent = `Showing ${shown.length} of ${this.#rows.size}`;
    this.#more.hidden = shown.length === rows.length;
  }

  /**
   * @param {Row} a
   * @param {Row} b
   */
  #order(a, b) {
    return this.#column === this.#resultColumn ? a.rank - b.rank : compare(a.keys[this.#column], b.keys[this.#column]);
  }
}

/** @param {Element} cell */
function sortKey(cell) {
  return cell.querySelector("img")?.alt ?? (cell.querySelector("summary") ?? cell).textContent ?? "";
}

/**
 * @param {string} a
 * @param {string} b
 */
function compare(a, b) {
  const difference = a && b ? Number(a) - Number(b) : NaN;
  return Number.isNaN(difference) ? collator.compare(a, b) : difference;
}
