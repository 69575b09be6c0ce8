import { element } from "./dom.js";

const BUSY = "The kernel is busy with a cell. Interrupt it (■ in the toolbar) to stop.";
const STOP_PATIENCE_MILLISECONDS = 2000;

/** What the reply is waiting for, how fast it goes, and Stop. */
export class StatusBar {
  #label = element("span", { class: "mlxn-label" }, "Starting");
  #bar = element("progress", { max: "1", "aria-label": "Progress" });
  #advice = element("div", { class: "mlxn-advice", role: "status" });
  #notice = element("div", { class: "mlxn-advice" });
  #phase = "";
  /** Screen readers hear each new phase, and not each token. */
  announcer = element("span", { class: "mlxn-unseen", role: "status" });

  /**
   * @param {import("./protocol.js").Setup} setup
   * @param {() => void} stop
   */
  constructor({ hint }, stop) {
    const button = element("button", { type: "button", class: "mlxn-button mlxn-stop" }, "Stop");
    button.onclick = () => {
      stop();
      setTimeout(() => (this.#advice.textContent = BUSY), STOP_PATIENCE_MILLISECONDS);
    };
    this.root = element(
      "div",
      { class: "mlxn-status" },
      element("div", { class: "mlxn-controls" }, button, this.#bar, this.#label),
      element("div", { class: "mlxn-advice mlxn-hint" }, hint),
      this.#notice,
      this.#advice,
    );
  }

  /** @param {import("./protocol.js").Status} status */
  apply({ phase, label, share, notice }) {
    this.#label.textContent = label;
    this.#notice.textContent = notice ?? "";
    this.#bar.hidden = phase === "writing" && share === undefined;
    if (share === undefined) this.#bar.removeAttribute("value");
    else this.#bar.value = share;
    if (phase !== this.#phase) this.announcer.textContent = phase === "writing" ? "Writing" : label;
    this.#phase = phase;
  }
}
