// Works the buttons on a reply's code blocks. The listener belongs to the page and not to an output, so it serves
// untrusted notebooks too, which lose their inline handlers.
import { INotebookTracker } from "@jupyterlab/notebook";
import { codeOf, copyCode } from "../src/clipboard.js";

const SHOW_BUTTONS = ".mlxn .mlxn-copy, .jp-NotebookPanel .mlxn .mlxn-insert { display: inline-block !important }";

/** @type {WeakMap<object, object>} For each inserted cell, the cell whose reply it came from. */
const origins = new WeakMap();

/**
 * Adds the button's code as a cell below its reply, after those already taken from that reply. Nothing is run.
 * @param {import("@jupyterlab/notebook").Notebook} notebook
 * @param {Element} button
 */
function insertBelow(notebook, button) {
  const origin = notebook.widgets.find((cell) => cell.node.contains(button));
  if (!origin || !notebook.model) return;
  let at = notebook.widgets.indexOf(origin) + 1;
  while (origins.get(notebook.widgets[at]) === origin) at++;
  // A cell with no output is trusted, as is any new one. Otherwise it would make the saved notebook untrusted.
  notebook.model.sharedModel.insertCell(at, { cell_type: "code", source: codeOf(button), metadata: { trusted: true } });
  origins.set(notebook.widgets[at], origin);
  notebook.deselectAll();
  notebook.activeCellIndex = at;
  void notebook.scrollToItem(at);
}

/** @type {import("@jupyterlab/application").JupyterFrontEndPlugin<void>} */
export const codeButtons = {
  id: "mlx-notebook:code-buttons",
  description: "Copies a reply's code block, or inserts it as a cell.",
  autoStart: true,
  requires: [INotebookTracker],
  activate(_app, /** @type {INotebookTracker} */ notebooks) {
    document.head.append(Object.assign(document.createElement("style"), { textContent: SHOW_BUTTONS }));
    document.addEventListener("click", ({ target }) => {
      if (!(target instanceof Element)) return;
      if (target.matches(".mlxn-copy:not([onclick])")) void copyCode(target);
      const panel = target.matches(".mlxn-insert") && notebooks.find(({ node }) => node.contains(target));
      if (panel) insertBelow(panel.content, target);
    });
  },
};
