import { request } from "./control.js";
import { element, find, parse } from "./dom.js";

const PAGE_ROWS = 50; // as in views/sweep_pages.py
/** @type {Record<string, number>} As in sweeps/rows/ledger.py. */
const RANKS = { error: 0, fail: 0, "cut short": 1, pass: 2, done: 2, "not run": 3, stopped: 3 };
const ONLY_THESE = "Only these rows are saved here. The rest need a kernel that has loaded mlx_notebook, and the kept run.";
const collator = new Intl.Collator("en", { numeric: true });
const STYLE = `
.mlxn-table th { position: sticky; top: 0; background: var(--jp-layout-color1, #fff) }
.mlxn-table th button { all: unset; cursor: pointer }
.mlxn-table th button:focus-visible { outline: 2px solid var(--jp-brand-color1, #1976d2) }
.mlxn-table [aria-sort="ascending"] button::after { content: "\u00a0▲" / "" }
.mlxn-table [aria-sort="descending"] button::after { content: "\u00a0▼" / "" }
.mlxn-table[aria-busy="true"] table { opacity: 0.6 }
.mlxn-table tr[hidden] { display: none }
.mlxn-pager { display: flex; flex-wrap: wrap; align-items: center; gap: 2px 10px; margin-top: 4px; font-size: 12px }
.mlxn-pager { color: var(--jp-ui-font-color2, #616161); font-variant-numeric: tabular-nums }
.mlxn-pager button { padding: 1px 10px; border: 1px solid #8888; border-radius: 3px; background: none; font: inherit }
.mlxn-pager button { color: var(--jp-ui-font-color1, #212121); cursor: pointer }
.mlxn-pager button:disabled { opacity: 0.4; cursor: default }
.mlxn-pager button[hidden] { display: none }`;

/**
 * Adds sorting, a filter and pages to the table that sweeps/results/table.py writes. The kernel gives the rows in view.
 * With no kernel to ask, it sorts and filters those that it has.
 */
export class SweepTable {
  #root;
  #kernel;
  #token;
  #query = { sort: "result", descending: false, failures: false, start: 0 };
  #ended; // how many rows the sweep has so far
  #total; // how many of them match the filter
  #isSaved = true; // the table is a saved output's choice of rows, and not a page
  #hasAll = false; // the table has every row, whatever the filter hides
  #isAsking = false;
  #isOutdated = false;
  #failuresOnly = element("input", { type: "checkbox" });
  #previous = element("button", { type: "button" }, "Previous");
  #next = element("button", { type: "button" });
  #count = element("span");
  #note = element("span", { role: "status" });

  /**
   * @param {HTMLElement} root The element of class mlxn-table, whose other classes name its run and its size.
   * @param {() => any} kernel
   */
  constructor(root, kernel) {
    this.#root = Object.assign(root, { hasControls: true });
    this.#kernel = kernel;
    this.#token = root.className.match(/mlxn-run-(\w+)/)?.[1];
    this.#total = this.#ended = Number(root.className.match(/mlxn-ended-(\d+)/)?.[1] ?? 0);
    if (!document.getElementById("mlxn-table-style")) {
      document.head.append(element("style", { id: "mlxn-table-style" }, STYLE));
    }
    this.#failuresOnly.onchange = () => this.#change({ failures: this.#failuresOnly.checked, start: 0 });
    this.#previous.onclick = () => this.#change({ start: this.#query.start - PAGE_ROWS });
    this.#next.onclick = () => this.#change({ start: this.#isSaved ? 0 : this.#query.start + PAGE_ROWS });
    const filter = element("label", {}, this.#failuresOnly, " Failures only");
    root.querySelector(".mlxn-pager")?.remove(); // A view that was saved when its kernel died has one.
    root.append(element("div", { class: "mlxn-pager" }, filter, this.#previous, this.#next, this.#count, this.#note));
    this.#hasAll = this.#rows().length >= this.#ended;
    this.#sortHere();
  }

  /**
   * Take what a running sweep sends: its first page, in the order that the table starts with.
   *
   * @param {string | undefined} table
   * @param {number | undefined} ended
   */
  update(table, ended) {
    if (table === undefined && ended === undefined) return;
    this.#ended = ended ?? this.#ended;
    const { sort, descending, failures, start } = this.#query;
    const isFirstPage = sort === "result" && !descending && !failures && !start;
    if (isFirstPage || this.#ended <= PAGE_ROWS) {
      if (table !== undefined) this.#take(table);
      this.#total = this.#ended;
      this.#hasAll = this.#ended <= PAGE_ROWS;
      this.#sortHere();
    } else {
      this.#hasAll = false;
      void this.#ask(true);
    }
  }

  /** @param {object} change */
  #change(change) {
    Object.assign(this.#query, change);
    if (this.#hasAll) this.#sortHere();
    else void this.#ask(false);
  }

  /** @param {boolean} isRefresh Whether it only follows a running sweep. */
  async #ask(isRefresh) {
    this.#isOutdated = true;
    if (!isRefresh) this.#root.setAttribute("aria-busy", "true");
    if (this.#isAsking) return;
    this.#isAsking = true;
    while (this.#isOutdated) {
      const query = JSON.stringify(this.#query);
      const began = performance.now();
      this.#isOutdated = false;
      const page = this.#token ? await request(this.#kernel(), { rows_of: this.#token, query: this.#query }) : {};
      if (query !== JSON.stringify(this.#query)) continue;
      this.#root.removeAttribute("aria-busy");
      this.#note.textContent = page.table ? "" : (page.problem ?? ONLY_THESE);
      if (page.table) {
        this.#take(page.table);
        this.#total = page.total;
        this.#draw();
      } else {
        this.#query.start = 0;
        this.#sortHere();
      }
      // Sorting a large sweep takes the kernel a while, so following one must leave it time for the rows.
      const until = performance.now() + Math.max(500, 10 * (performance.now() - began));
      while (performance.now() < until && query === JSON.stringify(this.#query)) await pause(50);
    }
    this.#isAsking = false;
  }

  /** Rows that are unchanged stay as they are, with any cell that is open. @param {string} html */
  #take(html) {
    const [shown, table] = [find(this.#root, "table"), find(parse(html), "table")];
    const kept = new Map(this.#rows().map((row) => [row.textContent, row]));
    const rows = [...find(table, "tbody").children].map((row) => kept.get(row.textContent) ?? row);
    if (find(shown, "thead").textContent !== find(table, "thead").textContent) {
      find(shown, "thead").replaceWith(find(table, "thead"));
    }
    this.#place(rows);
    this.#isSaved = false;
  }

  /** @param {Element[]} rows */
  #place(rows) {
    const body = find(this.#root, "tbody");
    rows.forEach((row, at) => {
      row.removeAttribute("hidden");
      if (body.children[at] !== row) body.insertBefore(row, body.children[at] ?? null);
    });
    while (body.children.length > rows.length) body.lastElementChild?.remove();
  }

  #sortHere() {
    const { sort, descending, failures } = this.#query;
    const names = [...this.#root.querySelectorAll("th")].map((header) => header.textContent);
    const text = (/** @type {Element} */ row, /** @type {string} */ name) => sortKey(row.children[names.indexOf(name)]);
    const rank = (/** @type {Element} */ row) => RANKS[text(row, "result")];
    /** @type {(a: Element, b: Element) => number} */
    const order = (a, b) => (sort === "result" ? rank(a) - rank(b) : compare(text(a, sort), text(b, sort)));
    const rows = this.#rows().sort((a, b) => (descending ? -1 : 1) * order(a, b) || compare(text(a, "row"), text(b, "row")));
    this.#place(rows);
    for (const row of rows) row.toggleAttribute("hidden", failures && rank(row) !== 0);
    if (this.#hasAll) this.#total = rows.filter((row) => !row.hasAttribute("hidden")).length;
    this.#draw();
  }

  #draw() {
    const { sort, descending, start } = this.#query;
    for (const header of this.#root.querySelectorAll("th")) {
      const name = header.textContent ?? "";
      header.setAttribute("aria-sort", name !== sort ? "none" : descending ? "descending" : "ascending");
      if (!header.querySelector("button")) header.append(element("button", { type: "button" }, ...header.childNodes));
      find(header, "button").onclick = () => {
        this.#change({ sort: name, descending: name === this.#query.sort && !this.#query.descending, start: 0 });
      };
    }
    const shown = this.#rows().filter((row) => !row.hasAttribute("hidden")).length;
    const isPage = !(this.#isSaved || this.#hasAll);
    const [first, last, total] = [start + 1, start + shown, this.#total].map((number) => number.toLocaleString("en"));
    this.#count.textContent = isPage && shown ? `Rows ${first} to ${last} of ${total}` : `Showing ${shown} of ${total}`;
    this.#previous.hidden = !isPage;
    this.#previous.disabled = !start;
    this.#next.hidden = this.#hasAll;
    this.#next.disabled = isPage && start + PAGE_ROWS >= this.#total;
    this.#next.textContent = isPage ? "Next" : "Show all rows";
  }

  #rows() {
    return [...find(this.#root, "tbody").children];
  }
}

/** @param {number} milliseconds */
function pause(milliseconds) {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

/** @param {Element | undefined} cell */
function sortKey(cell) {
  return cell?.querySelector("img")?.alt ?? (cell?.querySelector("summary") ?? cell)?.textContent ?? "";
}

/**
 * @param {string} a
 * @param {string} b
 */
function compare(a, b) {
  const difference = a && b ? Number(a) - Number(b) : NaN;
  return Number.isNaN(difference) ? collator.compare(a, b) : difference;
}
