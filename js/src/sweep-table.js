import { element } from "./dom.js";

const PAGE_ROWS = 200;
const REDRAW_MILLISECONDS = 200;
const collator = new Intl.Collator("en", { numeric: true });

/** Finished rows, sortable and filterable. A row's first cell is its number, and its last its result. */
export class SweepTable {
  /** @type {Map<string, {cells: string[], node?: HTMLElement}>} */
  #rows = new Map();
  #column = 0;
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
    this.#headers = columns.map((name, column) => {
      const button = element("button", { type: "button" }, name);
      button.onclick = () => this.#sortBy(column);
      return element("th", { scope: "col" }, button);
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
      { class: "mlxn-table" },
      element("div", { class: "mlxn-scroll", tabindex: "0", role: "region", "aria-label": "Rows" }, table),
      element("div", { class: "mlxn-controls" }, filter, this.#count, this.#more),
    );
    this.#draw();
  }

  /** @param {string[][]} rows */
  add(rows) {
    for (const cells of rows) if (!this.#rows.has(cells[0])) this.#rows.set(cells[0], { cells });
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
      .filter(({ cells }) => !this.#failuresOnly.checked || /^(fail|error)$/.test(cells[cells.length - 1]))
      .sort((a, b) => this.#direction * compare(a.cells[this.#column], b.cells[this.#column]));
    const shown = rows.slice(0, this.#limit).map((row) => (row.node ??= draw(row.cells)));
    // Rows that are in place stay untouched, and keep any selection.
    shown.forEach((node, at) => {
      if (this.#body.children[at] !== node) this.#body.insertBefore(node, this.#body.children[at] ?? null);
    });
    while (this.#body.children.length > shown.length) this.#body.lastChild?.remove();
    this.#count.textContent = `Showing ${shown.length} of ${this.#rows.size}`;
    this.#more.hidden = shown.length === rows.length;
  }
}

/**
 * @param {string} a
 * @param {string} b
 */
function compare(a, b) {
  const difference = a && b ? Number(a) - Number(b) : NaN;
  return Number.isNaN(difference) ? collator.compare(a, b) : difference;
}

/** @param {string[]} cells */
function draw(cells) {
  return element("tr", { "data-result": cells[cells.length - 1] }, ...cells.map((cell) => element("td", {}, cell)));
}
