import { find } from "./dom.js";
import { StreamedHtml } from "./streamed-html.js";

/** One reply's reasoning and answer. */
export class ReplyView {
  #panel;
  #thinking;
  #answer;

  /** @param {HTMLElement} root */
  constructor(root) {
    this.#panel = /** @type {HTMLDetailsElement} */ (find(root, ".mlxn-thinking"));
    this.#thinking = find(this.#panel, "div");
    this.#answer = new StreamedHtml(find(root, ".mlxn-answer"));
  }

  /**
   * @param {import("./protocol.js").TextDelta} delta
   * @param {boolean} keyframe
   */
  apply({ thinking, answer }, keyframe) {
    if (thinking) {
      this.#panel.parentElement?.removeAttribute("hidden");
      this.#thinking.append(keyframe ? thinking.slice(this.#thinking.textContent?.length) : thinking);
    }
    if (keyframe) this.#answer.rewind();
    if (answer) this.#answer.apply(answer);
  }

  /** The saved output has all that this view had. Only an opened panel carries over.
   * @param {HTMLElement} saved
   */
  handOver(saved) {
    saved.querySelector(".mlxn-thinking")?.toggleAttribute("open", this.#panel.open);
  }
}
