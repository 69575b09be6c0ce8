import { element, find, parse } from "./dom.js";
import { ReplyView } from "./reply-view.js";
import { SweepTable } from "./sweep-table.js";

/** Pass rates, above a few replies side by side or a table of many. */
export class SweepView {
  #rates;
  #cards;
  #table;

  /** @param {HTMLElement} root */
  constructor(root) {
    this.#rates = find(root, ".mlxn-rates");
    this.#cards = [...root.querySelectorAll(".mlxn-card")].map((card) => ({
      view: new ReplyView(/** @type {HTMLElement} */ (card)),
      note: card.appendChild(element("div")),
    }));
    this.#table = this.#cards.length ? null : new SweepTable(find(root, ".mlxn-rows > div"));
    if (this.#table) find(root, ".mlxn-rows").append(this.#table.root);
  }

  /**
   * @param {import("./protocol.js").SweepDelta} delta
   * @param {boolean} keyframe
   */
  apply({ rates, rows, texts = {}, cards = [], notes = [] }, keyframe) {
    if (rates !== undefined) this.#rates.replaceChildren(parse(rates));
    if (rows) this.#table?.add(rows, texts);
    cards.forEach((delta, at) => this.#cards[at].view.apply(delta, keyframe));
    for (const [at, note] of notes) this.#cards[at].note.replaceChildren(parse(note));
  }

  /**
   * Put the live table into the saved output, so that this page keeps every row, the sorting and the filter.
   *
   * @param {HTMLElement} saved
   */
  handOver(saved) {
    if (this.#table) saved.querySelector(".mlxn-rows")?.replaceChildren(this.#table.root);
  }
}
