// Run stale cells. The kernel says which cell is next and whether it can run: see notebook/cells/stale_cells.py.
import { ICommandPalette, Notification } from "@jupyterlab/apputils";
import { INotebookTracker, NotebookActions } from "@jupyterlab/notebook";
import { describe, send } from "./page-report.js";

/** @typedef {import("@jupyterlab/notebook").NotebookPanel} Panel */

const COMMAND = "mlx-notebook:run-stale-cells";
const SHOW_BUTTONS = ".jp-NotebookPanel .mlxn-run-stale { display: inline-block !important }";
const NOT_LOADED = "This kernel has not loaded mlx_notebook. Run the cell with %load_ext mlx_notebook first.";

/** @type {WeakSet<Panel>} */
const running = new WeakSet();

/**
 * @param {Panel} panel
 * @param {number} after The number of the last cell that was run.
 * @returns {Promise<{cell?: string, obstacle?: string}>}
 */
async function nextStale(panel, after) {
  let answer = { obstacle: NOT_LOADED };
  const kernel = panel.sessionContext.session?.kernel;
  if (!kernel) return answer;
  // JupyterLab gives an update of a display only to this signal, and not to the request that caused it.
  const listen = (/** @type {unknown} */ _, /** @type {any} */ { content }) => {
    answer = content.transient?.mlx_notebook?.next_stale ?? answer;
  };
  kernel.iopubMessage.connect(listen);
  const report = { ...describe(panel.context), stale_after: after };
  await send(kernel, report).done.finally(() => kernel.iopubMessage.disconnect(listen));
  return answer;
}

/** @param {Panel} panel */
async function runStale(panel) {
  const notebook = panel.content;
  for (let after = 0; ; ) {
    const { cell: id, obstacle } = await nextStale(panel, after);
    const at = notebook.widgets.findIndex((cell) => cell.model.id === id);
    if (obstacle) return void Notification.warning(obstacle, { autoClose: false });
    if (at < 0) return void (after || Notification.info("No cell is stale.", { autoClose: 3000 }));
    if (!(await NotebookActions.runCells(notebook, [notebook.widgets[at]], panel.sessionContext))) return;
    after = at + 1;
  }
}

/** @type {import("@jupyterlab/application").JupyterFrontEndPlugin<void>} */
export const staleCells = {
  id: "mlx-notebook:stale-cells",
  description: "Runs the chat cells whose replies are stale, from the top.",
  autoStart: true,
  requires: [INotebookTracker],
  optional: [ICommandPalette],
  activate(app, /** @type {INotebookTracker} */ notebooks, /** @type {ICommandPalette | null} */ palette) {
    /** @param {Panel | null | undefined} panel */
    const run = async (panel) => {
      if (!panel || running.has(panel)) return;
      running.add(panel);
      await runStale(panel).finally(() => running.delete(panel));
    };
    app.commands.addCommand(COMMAND, {
      label: "Run Stale Cells",
      isEnabled: () => notebooks.currentWidget !== null,
      execute: () => run(notebooks.currentWidget),
    });
    palette?.addItem({ command: COMMAND, category: "Notebook Cell Operations" });
    document.head.append(Object.assign(document.createElement("style"), { textContent: SHOW_BUTTONS }));
    document.addEventListener("click", ({ target }) => {
      if (target instanceof Element && target.matches(".mlxn-run-stale")) {
        void run(notebooks.find(({ node }) => node.contains(target)));
      }
    });
  },
};
