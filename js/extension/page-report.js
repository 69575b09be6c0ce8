import { codeCells, placesIn } from "./cell-outputs.js";

/** @typedef {import("@jupyterlab/notebook").NotebookPanel["context"]} Context */

const VERSION = 1;
const QUIET_MILLISECONDS = 150;

/** @type {WeakMap<object, string>} */
const visits = new WeakMap();

/**
 * The notebook as the kernel needs to know it. notebook/cells/page.py reads this.
 *
 * @param {Context} context
 */
export function describe({ model, path }) {
  const numbers = new Map([...model.cells].map((cell, index) => [cell.id, index + 1]));
  const cells = codeCells(model).map((cell) => {
    const source = cell.sharedModel.getSource();
    return {
      id: cell.id,
      number: numbers.get(cell.id) ?? 0,
      source: source.includes("%chat") ? source : "",
      outputs: placesIn(cell).filter((place) => place !== undefined),
    };
  });
  return { version: VERSION, document: path, visit: visits.get(model) ?? "", cells };
}

/**
 * The kernel reads only the metadata. An execute request keeps the report in order with the cells that run.
 *
 * @param {import("@jupyterlab/services").Kernel.IKernelConnection} kernel
 * @param {any} report
 */
export function send(kernel, report) {
  const request = { code: "pass", silent: true, store_history: false, stop_on_error: false, allow_stdin: false };
  return kernel.requestExecute(request, true, { mlx_notebook: report });
}

/** Tells one notebook's kernel the order of its cells: with each execution, and silently after each change. */
export class PageReporter {
  #context;
  #lastSent = "";
  #usesUs = false;
  #hasChats = false;
  /** @type {unknown} */
  #attachedTo;
  #isSending = false;
  /** @type {ReturnType<typeof setTimeout> | undefined} */
  #timer;

  /**
   * @param {Context} context
   * @param {import("@jupyterlab/services").Contents.IManager} files
   */
  constructor(context, files) {
    this.#context = context;
    visits.set(context.model, String(Math.random()));
    const session = context.sessionContext;
    session.kernelChanged.connect(() => this.#attach());
    // Messages that the kernel sent while the connection was down are lost. A report has it send them again.
    session.connectionStatusChanged.connect(() => this.#reportSoon(true));
    context.model.contentChanged.connect(() => {
      this.#attach();
      this.#reportSoon();
    });
    // A file that a prompt includes may have been edited, in this page or in another program.
    const lookAgain = () => this.#reportSoon(true);
    files.fileChanged.connect(lookAgain);
    window.addEventListener("focus", lookAgain);
    context.disposed.connect(() => {
      files.fileChanged.disconnect(lookAgain);
      window.removeEventListener("focus", lookAgain);
    });
    context.ready.then(() => this.#attach());
    this.#attach();
  }

  /** Only a notebook that mentions mlx_notebook or has had a chat is followed. Any other is left alone. */
  #isOurs() {
    this.#usesUs ||= codeCells(this.#context.model).some(
      (cell) => /%chat|mlx_notebook/.test(cell.sharedModel.getSource()) || placesIn(cell).some(Boolean),
    );
    return this.#usesUs;
  }

  /** JupyterLab has no hook that adds metadata to a cell's request, so this wraps the kernel's own method. */
  #attach() {
    const kernel = this.#context.sessionContext.session?.kernel;
    if (!kernel || kernel === this.#attachedTo || !this.#isOurs()) return;
    this.#attachedTo = kernel;
    const execute = kernel.requestExecute.bind(kernel);
    kernel.requestExecute = (content, disposeOnDone, metadata) => {
      if (!metadata?.cellId) return execute(content, disposeOnDone, metadata);
      // This cell may be the one that loads mlx_notebook, which has then heard no earlier report.
      this.#reportSoon(true);
      return execute(content, disposeOnDone, { ...metadata, mlx_notebook: describe(this.#context) });
    };
    this.#reportSoon(true);
  }

  #reportSoon(evenIfUnchanged = false) {
    if (evenIfUnchanged) this.#lastSent = "";
    clearTimeout(this.#timer);
    this.#timer = setTimeout(() => this.#report(), QUIET_MILLISECONDS);
  }

  async #report() {
    const kernel = this.#context.sessionContext.session?.kernel;
    if (!this.#usesUs || this.#isSending || !this.#context.isReady || kernel?.connectionStatus !== "connected") return;
    if ((await kernel.info).implementation !== "ipython" || this.#isSending || this.#context.isDisposed) return;
    const report = describe(this.#context);
    const text = JSON.stringify(report);
    // A notebook that has never had a chat is left alone.
    this.#hasChats ||= report.cells.some((cell) => cell.source || cell.outputs.length);
    if (!this.#hasChats || text === this.#lastSent) return;
    this.#lastSent = text;
    this.#isSending = true;
    let wasHeard = false;
    try {
      const reply = await send(kernel, report).done;
      // When a cell fails, the kernel aborts the requests that are queued behind it.
      wasHeard = reply.content.status === "ok" || reply.content.status === "error";
    } catch {
      // The kernel was restarted or shut down before it answered.
    }
    this.#isSending = false;
    this.#reportSoon(!wasHeard);
  }
}
