import { element, find, parse } from "./dom.js";
import { ReplyView } from "./reply-view.js";
import { SweepTable } from "./sweep-table.js";

/** Pass rates, above a few replies side by side or a table of many. */
export class SweepView {
  #rates;
  #cards;
  #rows;
  #table;

  /**
   * @param {HTMLElement} root
   * @param {() => any} kernel
   */
  constructor(root, kernel) {
    this.#rates = find(root, ".mlxn-rates");
    this.#cards = [...root.querySelectorAll(".mlxn-card")].map((card) => ({
      view: new ReplyView(/** @type {HTMLElement} */ (card)),
      note: card.appendChild(element("div")),
    }));
    this.#rows = find(root, ".mlxn-rows");
    this.#table = this.#cards.length ? null : new SweepTable(this.#rows, kernel);
  }

  /**
   * @param {import("./protocol.js").SweepDelta} delta
   * @param {boolean} keyframe
   */
  apply({ rates, table, ended, cards = [], notes = [] }, keyframe) {
    if (rates !== undefined) this.#rates.replaceChildren(parse(rates));
    this.#table?.update(table, ended);
    // If the kernel dies, this is what the notebook keeps, and its size must be right.
    if (ended) this.#rows.className = this.#rows.className.replace(/mlxn-ended-\d+/, `mlxn-ended-${ended}`);
    cards.forEach((delta, at) => this.#cards[at].view.apply(delta, keyframe));
    notes.forEach((note, at) => this.#cards[at].note.replaceChildren(parse(note)));
  }

  /**
   * Put the live table into the saved output, so that it stays on its page and in its order.
   *
   * @param {HTMLElement} saved
   */
  handOver(saved) {
    if (this.#table) saved.querySelector(".mlxn-rows")?.replaceWith(this.#rows);
  }
}
