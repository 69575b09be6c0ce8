import { find, parse } from "./dom.js";
import { StreamedHtml } from "./streamed-html.js";

/** One reply's reasoning, tool calls and answer. */
export class ReplyView {
  #panel;
  #thinking;
  #calls;
  #answer;

  /** @param {HTMLElement} root */
  constructor(root) {
    this.#panel = /** @type {HTMLDetailsElement} */ (find(root, ".mlxn-thinking"));
    this.#thinking = find(this.#panel, "div");
    this.#calls = find(root, ".mlxn-calls");
    this.#answer = new StreamedHtml(find(root, ".mlxn-answer"));
  }

  /**
   * @param {import("./protocol.js").TextDelta} delta
   * @param {boolean} keyframe
   */
  apply({ thinking, calls, answer }, keyframe) {
    if (thinking) {
      this.#panel.parentElement?.removeAttribute("hidden");
      this.#thinking.append(keyframe ? thinking.slice(this.#thinking.textContent?.length) : thinking);
    }
    if (calls) {
      const before = this.#calls.querySelectorAll(".mlxn-call");
      this.#calls.replaceChildren(parse(calls));
      keepOpen(before, this.#calls);
    }
    if (keyframe || calls) this.#answer.rewind();
    if (answer) this.#answer.apply(answer);
  }

  /** The saved output has all that this view had. Only opened panels carry over.
   * @param {HTMLElement} saved
   */
  handOver(saved) {
    saved.querySelector(".mlxn-thinking")?.toggleAttribute("open", this.#panel.open);
    keepOpen(this.#calls.querySelectorAll(".mlxn-call"), saved);
  }
}

/** Open each call in `root` that was open before it was drawn again.
 * @param {NodeListOf<Element>} before
 * @param {HTMLElement} root
 */
function keepOpen(before, root) {
  root.querySelectorAll(".mlxn-call").forEach((call, at) => call.toggleAttribute("open", before[at]?.hasAttribute("open") ?? false));
}
