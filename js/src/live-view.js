import { element, find, parse } from "./dom.js";
import { whenReplaced } from "./replacement.js";
import { ReplyView } from "./reply-view.js";
import { StatusBar } from "./status-bar.js";
import { SweepView } from "./sweep-view.js";

const NOT_SAVED = "This output is not in the notebook, as the page was reloaded. Run the cell again to keep it.";
const KERNEL_GONE = "The kernel has gone, so this stopped here and is not in the history. Run the cell again.";
const REPLACEMENT_PATIENCE_MILLISECONDS = 2000;

/** A reply or a sweep, from its first message until the saved output takes its place. */
export class LiveView {
  root = element("div", { class: "mlxn-live jp-RenderedHTMLCommon" });
  #send;
  #gone;
  #frame;
  #body;
  #status;
  #number = 0;
  #behind = true;
  #listening = new AbortController();
  /** @type {HTMLElement | undefined} */
  #footer;
  /** @type {HTMLElement | undefined} */
  #saved;

  /**
   * @param {import("./protocol.js").Setup} setup
   * @param {(type: string) => void} send
   * @param {() => any} kernel
   */
  constructor(setup, send, kernel) {
    this.#gone = setup.gone ?? KERNEL_GONE;
    this.#send = send;
    this.root.append(parse(setup.html));
    this.#frame = find(this.root, ".mlxn");
    this.#body = setup.kind === "sweep" ? new SweepView(this.#frame, kernel) : new ReplyView(this.#frame);
    this.#status = new StatusBar(setup, () => send("stop"));
    this.#frame.setAttribute("role", "group");
    this.#frame.setAttribute("aria-label", find(this.#frame, ".mlxn-heading").textContent ?? "");
    this.#frame.append(this.#status.root, this.#status.announcer);
    // The JupyterLab extension also knows of a kernel that died, and can put what is shown into the notebook.
    const keep = (/** @type {any} */ event) => {
      this.kernelGone();
      event.detail({ "text/html": this.#frame.outerHTML, "text/plain": this.#frame.innerText });
    };
    document.addEventListener(`mlxn-kernel-gone-${setup.id}`, keep, { once: true, signal: this.#listening.signal });
    send("catch_up");
  }

  get hasEnded() {
    return this.#footer !== undefined;
  }

  /** Keep the text so far, and stop saying that more is coming. */
  kernelGone() {
    if (this.#footer) return;
    this.#footer = element("div", { class: "mlxn-note", role: "status", style: "font-size:13px" }, this.#gone);
    this.#status.root.replaceWith(this.#footer);
    this.#status.announcer.remove();
  }

  /** @param {HTMLElement} host */
  mount(host) {
    if (this.root.isConnected) {
      host.append("This is streaming in its cell, and will appear here when it ends.");
      return;
    }
    host.append(this.root);
    whenReplaced(this.root, (saved) => {
      this.#saved = saved;
      this.#handOver();
    });
  }

  /** @param {import("./protocol.js").Message} message */
  receive(message) {
    const follows = message.number === this.#number + 1;
    if (follows || message.keyframe) {
      this.#number = message.number;
      this.#behind = false;
      this.#body.apply(message, message.keyframe ?? false);
    } else if (!this.#behind) {
      this.#behind = true;
      this.#send("catch_up");
    }
    if (message.status) this.#status.apply(message.status);
    if (message.ending && !this.#footer) this.#end(message.ending);
  }

  /** @param {import("./protocol.js").Ending} ending */
  #end({ note, footer }) {
    this.#listening.abort();
    const shown = parse(note);
    this.#status.announcer.textContent = shown.textContent?.trim() || "Finished";
    this.#footer = element("div", { class: "mlxn-footer" }, parse(footer));
    this.#status.root.replaceWith(shown, this.#footer);
    this.#handOver();
    setTimeout(() => {
      if (!this.#saved && this.root.isConnected) this.#frame.append(element("div", { class: "mlxn-advice" }, NOT_SAVED));
    }, REPLACEMENT_PATIENCE_MILLISECONDS);
  }

  /** The ending and the saved output come by different routes, in either order. */
  #handOver() {
    if (!this.#saved || !this.#footer || !this.#listening.signal.aborted) return;
    if (!this.#behind) this.#body.handOver(this.#saved);
    this.#saved.append(this.#footer, this.#status.announcer);
    this.#send("replaced");
  }
}
